"""Real engines of real architectures: no false alarm, and no known SDK fault passed."""

from pathlib import Path

import pytest

from modelgym_cli import Engine, OnnxExporter, PrecisionSettings, TensorRTBuilder, verify
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.graph.io.saving import save_model
from modelgym_cli.trt.sdk import load_sdk
from tests.support import checkpoints, graphs

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

_OVER_SEEDS = ("bert", "gpt2", "llama", "vit", "resnet", "convnext")


def outputs(results):
    return [(stage.name, output) for result in results for stage in result.stages for output in stage.outputs]


def worst_errors(results):
    ordered = sorted(outputs(results), key=lambda pair: pair[1].relative_l2 or 0)
    return {stage: f"{output.relative_l2 or 0:.1e}" for stage, output in ordered}


def problems(results):
    return [
        f"{stage}, {each.name}, {each.worst_case}: {each.problem}" for stage, each in outputs(results) if each.problem
    ]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("architecture", _OVER_SEEDS)
def test_no_false_alarm_over_five_seeds(architecture, precision, record_property):
    model = OnnxExporter.from_huggingface(checkpoints.save("source", architecture))
    with Engine(TensorRTBuilder(precision).build(model)) as engine:
        results = [verify(model, engine, precision=precision, seed=seed) for seed in range(5)]
    record_property("errors", worst_errors(results))
    assert all(results), problems(results)


@pytest.mark.parametrize("architecture", [name for name in checkpoints.ARCHITECTURES if name not in _OVER_SEEDS])
def test_from_export_to_a_passing_engine(architecture, record_property):
    exported = OnnxExporter.from_huggingface(checkpoints.save("source", architecture))
    results = [TensorRTBuilder().build(part, verify=True).verification for part in exported.parts or [exported]]
    record_property("errors", worst_errors(results))
    assert all(results), problems(results)


def test_a_decoder_with_a_cache_passes_from_an_empty_one_on():
    model = OnnxExporter.from_huggingface(checkpoints.save("source", "gpt2"), with_cache=True)
    result = TensorRTBuilder().build(model, verify=True).verification
    assert result, problems([result])


def deep_matmul(path):
    """Write a MatMul with an inner size of 1024. At 64, the same Q/DQ comes out right."""
    text = "g (float[batch, 16, 1024] x) => (float[batch, 16, 1024] y) { a = Relu(x)\n b = MatMul(a, w)\n y = Relu(b) }"
    return graphs.write(path, text, w=graphs.normal(1024, 1024, scale=0.03))


@pytest.mark.parametrize(("make", "precision"), [(deep_matmul, "int8"), (graphs.convnet, "fp8")])
def test_layers_that_rtx_1_6_gets_wrong_are_blamed_on_the_engine(mgym, make, precision):
    sdk = load_sdk()
    if (sdk.name, sdk.release) != ("rtx", (1, 6)):
        pytest.skip("these faults are known on TensorRT-RTX 1.6")
    model, _ = graphs.rewritten(make("m.onnx"), precision, SdkCapabilities(), calib_data=[graphs.samples("m.onnx")])
    save_model(model, Path("q.onnx"))
    assert "wrong results" in mgym("build", "q.onnx").stderr
    result = mgym("verify", "q.onnx", "--locate", "--json", code=1).json
    assert result["blame"] == ["engine"]
    assert result["location"]["op"] in ("Conv", "MatMul"), result["location"]


def test_locate_and_fix_an_overflow_in_a_real_engine():
    model = graphs.encoder("m.onnx", layers=12, gains={7: 5e4})
    location = verify(model, TensorRTBuilder().build(model), locate=True).location
    assert location.node == "node_up7"
    assert TensorRTBuilder(PrecisionSettings(keep_fp32=location.keep_fp32)).build(model, verify=True).verification
