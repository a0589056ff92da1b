import pytest

from modelgym_cli.cli import reporters
from tests.support import graphs


@pytest.fixture(autouse=True)
def every_step_is_printed(monkeypatch):
    monkeypatch.setattr(reporters, "_SECONDS_BETWEEN_LINES", -1)


@pytest.mark.parametrize(("flags", "total"), [([], 21), (["--samples", 5], 5)])
def test_verify_counts_real_samples_towards_a_total(mgym, flags, total):
    data = graphs.write_samples("d.npz", graphs.mlp("m.onnx"), count=21)
    lines = mgym("verify", "m.onnx", "--no-engine", "--data", data, *flags).stderr.splitlines()
    assert lines[-1] == f"Comparing outputs: {total} of {total}"


def test_verify_counts_generated_samples_and_says_whose_errors_it_shows(mgym):
    verified = mgym("verify", graphs.mlp("m.onnx"), "--no-engine")
    total = verified.stderr.split()[-1]
    assert f"{total} generated samples" in verified.stdout
    assert "the worst sample's" in verified.stdout


def test_locate_prints_each_step_once_and_counts_its_trials(mgym):
    graphs.encoder("m.onnx", layers=2, gains={1: 5e4})
    lines = mgym("verify", "m.onnx", "--no-engine", "--batch-size=2", "--seq-len=8", "--locate", code=1).stderr
    assert lines.count("Converting the graph to fp16") == 1
    assert "Locating the fault: 2 so far" in lines
