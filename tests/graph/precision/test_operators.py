import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import TensorRTBuilder, ToolError
from modelgym_cli.formats.manifest import read_manifest
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.trt.sdk import Sdk, load_sdk
from tests.support import FIXTURES
from tests.support.graphs import error_of, kept, normal, rewritten, write
from tests.support.releases import skip_on_old_onnx_runtime

GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}
FP32_ONLY = {
    "Celu": "Celu(h)",
    "MeanVarianceNormalization": "MeanVarianceNormalization<axes = [2]>(h)",
    **{f"{op} with sequence_lens": f'{op}<hidden_size = 8>(h, gates, recurrent, "", lengths)' for op in GATES},
}
NO_BF16 = {
    "ConvTranspose": "ConvTranspose(h, kernel)",
    "GRU": "GRU<hidden_size = 8>(h, gates, recurrent)",
    "GlobalLpPool": "GlobalLpPool(h)",
    "HardSwish": "HardSwish(h)",
    "LpNormalization": "LpNormalization(h)",
    "LpPool": "LpPool<kernel_shape = [1, 1]>(h)",
    "Mish": "Mish(h)",
}
UNSUPPORTED = [*((form, "fp16") for form in FP32_ONLY), *((form, "bf16") for form in FP32_ONLY | NO_BF16)]


def between_matmuls(call):
    op = call.partition("(")[0].partition("<")[0]
    x, y = ("4, 2, 8", "4, 1, 2, 8") if op in GATES else ("4, 2, 3, 8", "4, 2, height, 8")
    text = f"g (float[{x}] x) => (float[{y}] y) {{ h = MatMul(x, w) it = {call} y = MatMul(it, back) }}"
    return write(
        "m.onnx",
        text,
        # Celu takes 16-bit types from opset 28.
        opset=28 if op == "Celu" else 18,
        w=normal(8, 8),
        back=normal(1 if op == "GlobalLpPool" else 8, 8),
        gates=normal(1, 8 * GATES.get(op, 1), 8),
        recurrent=normal(1, 8 * GATES.get(op, 1), 8, seed=1),
        kernel=normal(2, 2, 1, 1),
        lengths=np.array([4, 3], np.int32),
    )


@pytest.mark.parametrize(("form", "precision"), UNSUPPORTED)
def test_an_operator_that_the_sdk_lacks_stays_in_fp32_and_the_report_says_why(form, precision):
    path = between_matmuls((FP32_ONLY | NO_BF16)[form])
    _, report = rewritten(path, precision, load_sdk().capabilities)
    assert report.nodes[precision] == 2
    assert list(kept(report)) == ["node_it"]
    assert kept(report)["node_it"].reason.startswith(f"this SDK has no {precision} {form.split()[0]}")


@pytest.mark.parametrize(("form", "precision"), [("GRU", "bf16"), ("LSTM with sequence_lens", "fp16")])
def test_a_recurrent_layer_builds_unasked(form, precision):
    built = TensorRTBuilder(precision).build(between_matmuls((FP32_ONLY | NO_BF16)[form]))
    assert read_manifest(built.engine).forms == load_sdk().capabilities
    assert built.manifest.precision.nodes[precision] == 2


@pytest.mark.slow
@pytest.mark.parametrize(("form", "precision"), UNSUPPORTED)
def test_each_listed_operator_builds_only_because_it_is_listed(form, precision, monkeypatch):
    path = between_matmuls((FP32_ONLY | NO_BF16)[form])
    TensorRTBuilder(precision, sdk="rtx").build(path)
    monkeypatch.setattr(Sdk, "capabilities", SdkCapabilities())
    with pytest.raises(ToolError):
        TensorRTBuilder(precision, sdk="rtx").build(path)


@pytest.mark.parametrize(
    ("call", "precision"),
    [("LSTM<hidden_size = 8>(h, gates, recurrent)", "bf16"), *((call, "fp16") for call in NO_BF16.values())],
)
def test_the_forms_that_the_sdk_has_are_converted(call, precision):
    assert rewritten(between_matmuls(call), precision, load_sdk().capabilities)[1].nodes == {precision: 3}


def test_the_opset_is_not_raised_for_an_operator_that_stays_in_fp32():
    model, _ = rewritten(between_matmuls(NO_BF16["GRU"]), "bf16", load_sdk().capabilities)
    assert model.opset_imports[""] == 18


def test_a_manifest_from_before_these_lists_gives_the_graph_that_it_gave():
    assert "no_bf16" not in json.loads((FIXTURES / "manifest_v1.json").read_text())["forms"]
    Path("m.engine").write_bytes(b"vtrt")
    shutil.copy(FIXTURES / "manifest_v1.json", "m.engine.json")
    forms = read_manifest(Path("m.engine")).forms
    assert rewritten(between_matmuls(NO_BF16["GRU"]), "bf16", forms)[1].nodes == {"bf16": 3}
    assert "node_it" in kept(rewritten(between_matmuls(NO_BF16["ConvTranspose"]), "bf16", forms)[1])


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_bit_cast_keeps_its_types(precision):
    skip_on_old_onnx_runtime()
    text = """g (float[2, 8] x) => (float[2, 8] y) {
        h = MatMul(x, w) bits = BitCast<to = 6>(h) back = BitCast<to = 1>(bits) y = MatMul(back, w) }"""
    error, report = error_of(write("m.onnx", text, opset=26, w=normal(8, 8)), {"x": normal(2, 8)}, precision)
    assert error < 2e-2
    assert list(kept(report)) == ["node_bits", "node_back"]
