from pathlib import Path

import pytest

from modelgym_cli import OnnxExporter, read_benchmark
from tests.support import checkpoints, graphs


def test_onnx_runtime_is_timed_and_names_its_provider(mgym):
    found = mgym(
        "bench", graphs.encoder("m.onnx"), "--batch-sizes=1,2", "--batch_sizes=3", "--out=r.json", "--json"
    ).json
    assert [(each["name"], each["batch"]) for each in found["timings"]] == [
        ("CPUExecutionProvider", n) for n in (1, 2, 3)
    ]
    for timing in read_benchmark("r.json").timings:
        assert 0 < timing.end_to_end.median <= timing.end_to_end.p90 <= timing.end_to_end.p99
        assert timing.throughput == pytest.approx(1000 * timing.batch / timing.end_to_end.median)
    assert found["sizes"] == {"sequence": 128}
    assert found["machine"]["versions"]["onnxruntime"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backends tvm", "Back ends: onnx, trt, torch"),
        ("--backends trt", "mgym build"),
        ("--backends torch", "--torch-model"),
        ("--batch-sizes 1,x", "whole numbers"),
        ("--batch-sizes 0", "1 or more"),
        ("--layers", "needs an engine"),
        ("--out m.onnx", "also an input"),
    ],
)
def test_bad_usage(mgym, flags, message):
    assert message in mgym("bench", graphs.mlp("m.onnx"), *flags.split(), code=2).stderr


def test_a_fixed_batch_is_timed_as_it_is(mgym):
    assert [each["batch"] for each in mgym("bench", graphs.mlp("m.onnx", batch=4), "--json").json["timings"]] == [4]
    assert "fixed at 4" in mgym("bench", "m.onnx", "--batch-sizes", 8, code=2).stderr


def test_an_engine_that_cannot_run_is_not_left_out_in_silence(mgym, no_gpu):
    mgym("build", graphs.mlp("m.onnx"))
    assert "--backends onnx" in mgym("bench", "m.onnx", "--out", "r.json", code=3).stderr
    assert not Path("r.json").exists()


@pytest.mark.slow
def test_pytorch_eager_and_compiled(mgym):
    OnnxExporter.from_huggingface(checkpoints.save("bert"), output_path="m.onnx")
    found = mgym("bench", "m.onnx", "--backends", "torch", "--batch-sizes", 2, "--runs", 8, "--json").json
    assert [each["backend"] for each in found["timings"]] == ["torch", "torch-compile"]


def test_real_texts_are_timed_at_their_own_lengths(mgym):
    checkpoints.tokenizer().save("tokenizer.json")
    Path("d.csv").write_text("a,b\nx,the cat\nx,a dog sat on the mat\nx,cat\n")
    flags = ["--data=d.csv", "--column=b", "--batch-sizes=1,5", "--runs=5", "--json"]
    found = mgym("bench", graphs.encoder("m.onnx"), *flags).json
    assert [each["batch"] for each in found["timings"]] == [1, 5]
    assert found["sizes"] == {"sequence": 8}
    assert "real texts of 3 to 8 tokens, and 5.0 on average" in found["notes"][0]
    assert "also an input" in mgym("bench", "m.onnx", *flags, "--out=d.csv", code=2).stderr
    assert "missing.txt" in mgym("bench", "m.onnx", "--data=missing.txt", code=2).stderr
