"""The scripts in examples/benchmarks still run, on tiny models. No timing is judged."""

import importlib
import os
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import verify
from tests.support import ROOT, answering, graphs

BENCHMARKS = ROOT / "examples" / "benchmarks"


@pytest.fixture(autouse=True)
def as_a_user_has_it(monkeypatch):
    """Let the scripts import each other, and find the programs of this environment."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def run_script(monkeypatch, capsys):
    """Run a script in this process, which saves importing everything again, and return the lines that it prints."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(BENCHMARKS / script), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def row_names(lines):
    """Return the first column of a table, whose columns are two or more spaces apart."""
    return [line.split("  ")[0] for line in lines]


@pytest.mark.parametrize("options", [(), ("fp8",), ("int8", "table")], ids=["int8", "fp8", "table"])
def test_accuracy(run_script, options):
    model = graphs.mlp("mlp.onnx")
    calibration = graphs.write_samples("calibration.npz", model)
    test = graphs.write_samples("test.npz", model, count=16, seed=1)
    (line,) = run_script("accuracy.py", model, calibration, test, *options)
    figures = re.fullmatch(r"16 samples, (?P<share>\S+)% in 8 bits: mean cosine (?P<cosine>\S+), top-1 \S+%", line)
    assert figures, line
    assert float(figures["share"]) > 0
    assert 0.99 < float(figures["cosine"]) <= 1


@pytest.mark.parametrize(
    ("precision", "names", "tolerance"),
    [("fp16", ["mgym"], 0.01), pytest.param("int8", ["mgym", "mgym, 320 samples"], 0.1, marks=pytest.mark.slow)],
)
def test_conversion_with_no_peer(run_script, precision, names, tolerance):
    _, *rows = run_script("conversion.py", graphs.encoder("encoder.onnx"), "--precision", precision)
    assert row_names(rows) == names
    for row in rows:
        assert 0 < float(row.split()[-1]) < tolerance


def test_answers(run_script, monkeypatch, capsys):
    class Peer:
        """Stands in for sentence-transformers, which takes far longer to import than the rest takes to run."""

        def __init__(self, folder, device):
            pass

        def encode(self, texts, batch_size):
            return np.array(answering.each_alone(texts, limit=self.max_seq_length))

    monkeypatch.setitem(sys.modules, "sentence_transformers", types.SimpleNamespace(SentenceTransformer=Peer))
    texts = answering.write_lines("t.txt", answering.sentences(40))
    with pytest.raises(SystemExit, match="0"):
        run_script("answers.py", ".", answering.encoder(), texts, "--no-engine", "--seq-len", 16)
    printed = capsys.readouterr().out
    assert re.search(r"^\| 10 \|.*\n\| 100 \|", printed, re.MULTILINE)
    assert re.search(r"^\| mgym, ONNX Runtime .* 1\.00000 \|$", printed, re.MULTILINE)


def test_cranfields_queries_go_by_position_and_no_judged_abstract_calibrates():
    Path("cran.all.1400.xml").write_text("<text>lift</text><text>drag\n at speed</text><text>heat</text>")
    Path("cran.qry.xml").write_text("<num>1</num><title>why lift</title><num>4</num><title>why heat</title>")
    Path("cranqrel.trec.txt").write_text("2 0 3 1\n76 0 1 1\n")
    importlib.import_module("samples").write_cranfield(Path(), Path("out"))
    assert Path("out/cranfield/queries.jsonl").read_text() == '{"_id": "2", "text": "why heat"}\n'
    assert Path("out/cranfield/corpus.jsonl").read_text() == '{"_id": "3", "text": "heat"}\n'
    assert Path("out/cranfield/qrels/test.tsv").read_text().splitlines()[1:] == ["2\t3\t1"]
    assert Path("out/other-abstracts-64.txt").read_text() == "lift\ndrag at speed\n"


def test_scale_inspect(run_script):
    assert row_names(run_script("scale.py", "inspect", graphs.mlp("mlp.onnx"), "--runs", 1)) == ["mgym", "Polygraphy"]


def test_scale_depth(monkeypatch, capsys):
    # Saving and exporting a BERT starts PyTorch twice, and test_scale_large covers both steps.
    scale = importlib.import_module("scale")
    monkeypatch.setattr(scale, "save_bert", lambda folder, layers, width: folder.mkdir())
    monkeypatch.setattr(scale, "measure", lambda command: graphs.encoder(command[-1]))
    monkeypatch.setattr(sys, "argv", ["scale.py", "depth", ".", "--layers", "1"])
    scale.main()
    assert re.fullmatch(r" +1 layers +\S+ CPU s\n", capsys.readouterr().out)


@pytest.mark.slow
def test_scale_large(run_script):
    lines = run_script("scale.py", "large", ".", "--layers", 1, "--width", 64, "--no-engine")
    assert row_names(lines) == ["export", "inspect", "passes alone", "build", "verify"]


def test_speed_exports_and_builds_each_route():
    routes = importlib.import_module("speed").routes
    work = Path()
    for kind in ("mgym", "fp16"):
        routes.export(work, "tiny", kind)
    for route in routes.MODELS["tiny"].routes:
        routes.build(work, "tiny", route)
    built = sorted(path.stem.removeprefix("tiny-") for path in work.glob("*.engine") if path.stat().st_size)
    assert built == ["mgym-fp16", "mgym-int8", "mgym-pin", "stock-fixed-1", "stock-fp16"]
    assert verify("tiny-mgym.onnx", "tiny-mgym-int8.engine", data=[routes.make_feed("tiny", 8)], no_engine=True).passed


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_speed():
    command = [sys.executable, BENCHMARKS / "speed.py", "work", "tiny", "--patience", "400"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith("| tiny |")]
    assert {row[1]: row[-1] for row in rows} == {
        "stock fp16": "passed",
        "mgym fp16": "passed",
        "mgym pin": "passed",
        "stock fixed 1": "passed",
        "mgym int8": "passed",
        "torch.compile 1": "-",
    }
    for _, route, _, at_batch_1, *_ in rows:
        assert at_batch_1 != "-", f"{route} was not timed"
    assert re.search(r"tiny, mgym pin against torch.compile: \S+x at batch 1", result.stdout)
    assert re.search(r"\| tiny, mgym pin( \| [\d.]+){5} \|", result.stdout)
    assert "Polygraphy's runner" in result.stdout


def plain_attention(queries, keys, values, bounds):
    """Stand in for variable-length FlashAttention, which needs a GPU."""
    import torch

    texts = zip(
        *(each.transpose(0, 1).split(bounds.diff().tolist(), 1) for each in (queries, keys, values)), strict=True
    )
    return torch.cat([torch.nn.functional.scaled_dot_product_attention(*text) for text in texts], 1).transpose(0, 1)


@pytest.mark.parametrize("model", ["tiny", "tiny-pooled"])
def test_the_peer_computes_what_the_padded_model_does(model):
    import torch

    flash_peer, text_worker = map(importlib.import_module, ("flash_peer", "text_worker"))
    module = text_worker.routes.seeded_module(model)
    # Seeded weights attend almost evenly, and start each normalization's gains at 1, which would hide a mix-up.
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.3)
    feed = text_worker.select(text_worker.make_texts(model), slice(9))
    feed["token_type_ids"][:, 3:] = 1
    with torch.no_grad():
        padded = module(**{name: torch.from_numpy(array) for name, array in feed.items()})[0].numpy()
    if padded.ndim == 3:
        mask = feed["attention_mask"][..., None]
        padded = (padded * mask).sum(1) / mask.sum(1)
    peer = flash_peer.UnpaddedBert(module, plain_attention, compile_step=lambda step: step)
    np.testing.assert_allclose(peer(*flash_peer.without_padding(feed)), padded, atol=1e-5)


class Fragile:
    """A worker for a route's process."""

    verdict = "passed"

    def divide(self, divisor):
        return 1 / divisor


@pytest.mark.slow
def test_a_route_fails_alone(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    processes = importlib.import_module("processes")
    sound, failing, unmade = rows = [processes.RouteProcess("m", "r", Fragile, *extra) for extra in ((), (), (1,))]
    processes.wait_until_prepared(rows, 60)
    assert (failing.call("divide", 0), sound.call("divide", 2)) == (None, 0.5)
    assert [row.succeeded for row in rows] == [True, False, False]
    assert "ZeroDivisionError" in failing.outcome
    assert "TypeError" in unmade.outcome


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.slow
def test_texts():
    command = [sys.executable, BENCHMARKS / "texts.py", "work", "tiny", "tiny-pooled", "--patience", "400"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith("| tiny")]
    verdicts = [(row[1], row[-1]) for row in rows if len(row) == 8]
    assert verdicts == [("PyTorch varlen", "-"), ("run_ragged", "passed"), ("packed", "passed")] * 2
    assert len(rows) == 6 + 4 + 4
    for row in rows:
        assert "-" not in row[:-1], f"{row[0]} lacks a figure"
