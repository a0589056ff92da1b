import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from modelgym_cli import Engine, PrecisionSettings, TensorRTBuilder, verify
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.formats.manifest import read_manifest
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.graph.source import Source
from modelgym_cli.graph.speed.context import PROTECTED
from modelgym_cli.graph.speed.tanh_forms import FITTED_GELU, may_have_gelu
from modelgym_cli.rewriting.recipe import Recipe
from tests.support import ROOT, graphs
from tests.support.attention_graphs import PLAIN, tokens, transformer
from tests.support.graphs import f32, normal, rewritten, run_exact, run_rounded, write

BY_DEFAULT = SdkCapabilities(fitted_gelu=True)
NUMBERS = {"half": 0.5, "one": 1, "root": 2**0.5}
# Each is a form's name, and the nodes that make y from x.
STYLES = {
    "operator": ("fitted-gelu", "y = Gelu(x)"),
    "erf": ("fitted-gelu", "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"),
    "erf, halved first": ("fitted-gelu", "h = Mul(half, x) d = Div(x, root) e = Erf(d) a = Add(one, e) y = Mul(h, a)"),
    "tanh operator": ("tanh-gelu", 'y = Gelu<approximate="tanh">(x)'),
    "quick": ("quick-gelu", "g = Mul(gain, x) s = Sigmoid(g) y = Mul(x, s)"),
    "silu": (None, "s = Sigmoid(x) y = Mul(s, x)"),
}


def activation(style="operator", gain=1.702):
    """Write the activation behind a product that changes nothing, so that it is converted as in a real model."""
    text = f"g (float[n, 1] input) => (float[n, 1] y) {{ x = MatMul(input, w) {STYLES[style][1]} }}"
    numbers = {name: f32(value) for name, value in (NUMBERS | {"gain": gain}).items()}
    return write("m.onnx", text, opset=20, w=f32([[1]]), **numbers)


def applied(report):
    return {each.name: each.applied for each in report.rewrites if each.applied}


def declined(report):
    return {each.name: each.declined for each in report.rewrites if each.declined}


def operators(model):
    return Counter(node.op_type for node in model.graph)


def test_the_stated_error_bound_is_the_measured_one():
    model, report = rewritten(activation(), forms=BY_DEFAULT)
    x = f32(
        np.concatenate([np.linspace(-12, 12, 480_001), np.geomspace(12, 65504, 999), -np.geomspace(12, 65504, 999)])
    )
    true = [value / 2 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()]
    error = np.abs(CpuModel.exact(model).run({"input": x[:, None]})["y"].ravel() - true).max()
    (rewrite,) = report.rewrites
    assert 0.9 * rewrite.max_error < error <= rewrite.max_error
    assert f"{FITTED_GELU.max_error:.1e}".replace("e-0", "e-") in (ROOT / "docs" / "rewrites.md").read_text()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("style", [style for style, (form, _) in STYLES.items() if form])
def test_each_style_becomes_one_fp32_tanh_and_keeps_its_values(style, precision):
    path = activation(style)
    model, report = rewritten(path, precision, BY_DEFAULT)
    assert applied(report) == {STYLES[style][0]: 1}
    assert not operators(model).keys() & {"Erf", "Gelu", "Sigmoid"}
    assert [node.outputs[0].dtype for node in model.graph if node.op_type == "Tanh"] == [ir.DataType.FLOAT]
    x = f32(np.linspace(-20, 20, 4001))[:, None]
    tolerance = report.rewrites[0].max_error or 0
    actual, expected = CpuModel.exact(model).run({"input": x})["y"], run_exact(path, input=x)["y"]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance + 5e-6)


@pytest.mark.parametrize("style", ["operator", "tanh operator", "quick"])
def test_extreme_values_give_what_the_source_gives(style):
    path = activation(style)
    x = f32([np.inf, -np.inf, np.nan, 65504, -65504, 256, -256, 0])[:, None]
    actual = run_rounded(rewritten(path, forms=BY_DEFAULT)[0], input=x)["y"].ravel()
    # At -inf the source's own formula is -inf * 0.
    np.testing.assert_array_equal(actual, [np.inf, np.nan, np.nan, 65504, 0, 256, 0, 0])


def test_a_transformer_whose_tanh_gelu_is_written_out_gets_the_form():
    path = transformer("m.onnx", 0, **PLAIN | {"gelu": "tanh"})
    model, report = rewritten(path, forms=BY_DEFAULT)
    assert applied(report)["tanh-gelu"] == operators(model)["Tanh"] == 2
    plain = CpuModel.exact(rewritten(path)[0]).run(tokens(3, 5))
    for name, actual in CpuModel.exact(model).run(tokens(3, 5)).items():
        np.testing.assert_allclose(actual, plain[name], rtol=1e-5, atol=1e-5)


def test_a_gate_with_another_gain_or_none_is_left():
    assert rewritten(activation("silu"), forms=BY_DEFAULT)[1].rewrites == ()
    assert rewritten(activation("quick", gain=1.7), forms=BY_DEFAULT)[1].rewrites == ()


@pytest.mark.parametrize("style", ["operator", "erf"])
def test_the_fp32_steps_are_not_reported_as_nodes_kept_in_fp32(style):
    plain = rewritten(activation(style))[1]
    fitted = rewritten("m.onnx", forms=BY_DEFAULT)[1]
    assert applied(fitted) == {"fitted-gelu": 1}
    assert (fitted.effective, fitted.nodes, fitted.kept) == ("fp16", plain.nodes, ())


@pytest.mark.parametrize(
    ("by_default", "settings", "count"),
    [
        (False, {}, 0),
        (False, {"fitted_gelu": True}, 1),
        (True, {"fitted_gelu": False}, 0),
        (True, {"optimize": False}, 0),
        (True, {"precision": "fp32"}, 0),
        (True, {"precision": "none"}, 0),
    ],
)
def test_when_it_applies(by_default, settings, count):
    model, report = rewritten(activation(), forms=SdkCapabilities(fitted_gelu=by_default), **settings)
    assert operators(model)["Tanh"] == len(report.rewrites) == count
    assert report.notes == ()


@pytest.mark.parametrize("settings", [{"optimize": False}, {"precision": "fp32"}])
def test_the_flag_says_when_it_has_no_effect(settings):
    model, report = rewritten(activation(), fitted_gelu=True, **settings)
    assert operators(model)["Gelu"] == 1
    assert "--fitted-gelu has no effect" in report.notes[0]


@pytest.mark.parametrize(("style", "kept"), [("operator", "Gelu"), ("erf", "Erf")])
def test_a_node_that_is_kept_in_fp32_is_left(style, kept):
    model, report = rewritten(activation(style), forms=BY_DEFAULT, keep_fp32=[kept])
    assert declined(report) == {"fitted-gelu": {PROTECTED: 1}}
    assert operators(model)[kept] == 1


def test_a_16_bit_file_is_fitted_except_behind_a_dequantize():
    text = """g (float16[n, 4] x) => (float16[n, 4] y) {
        first = Gelu(x) q = QuantizeLinear(first, scale, zero) d = DequantizeLinear(q, scale, zero) y = Gelu(d) }"""
    path = write("m.onnx", text, opset=20, scale=np.array(0.1, np.float16), zero=np.array(0, np.int8))
    model, report = rewritten(path, "int8", BY_DEFAULT)
    assert applied(report) == {"fitted-gelu": 1}
    assert declined(report) == {"fitted-gelu": {"no Cast may follow the DequantizeLinear that it reads": 1}}
    assert rewritten(path, "none", BY_DEFAULT)[1].rewrites == ()
    assert operators(model)["Gelu"] == 1


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_convolutional_model_of_an_old_opset_is_fitted(precision):
    text = f"""g (float[1, 4, 8, 8] image) => (float[1, 4, 8, 8] z) {{
        x = Conv(image, w) {STYLES["erf"][1]} z = Conv(y, w) }}"""
    path = write("m.onnx", text, opset=13, w=normal(4, 4, 1, 1), **{name: f32(n) for name, n in NUMBERS.items()})
    model, report = rewritten(path, precision, BY_DEFAULT)
    assert applied(report) == {"fitted-gelu": 1}
    image = normal(1, 4, 8, 8)
    assert graphs.relative_l2(run_rounded(model, image=image)["z"], run_exact(path, image=image)["z"]) < 1e-2


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_no_cast_follows_a_dequantize_in_a_quantized_build(precision):
    path = transformer("m.onnx", 2, width=64, **PLAIN | {"head": "all"})
    model, report = rewritten(path, precision, BY_DEFAULT, calib_data=graphs.write_samples("d.npz", path))
    assert (report.effective, applied(report)["fitted-gelu"]) == (precision, 2)
    restored = [node.outputs[0] for node in model.graph if node.op_type == "DequantizeLinear"]
    assert restored
    assert "Cast" not in {reader.op_type for value in restored for reader in value.consumers()}


def test_rtx_builds_it_by_default_and_a_manifest_replays_what_was_built(mgym):
    def replayed():
        manifest = read_manifest(Path("m.engine"))
        return operators(Recipe.from_manifest(manifest, manifest.profiles[0]).apply(Source.open("m.onnx")).model)

    transformer("m.onnx", 0, **PLAIN)
    printed = " ".join(mgym("build", "m.onnx", "-v").stdout.split())
    assert "fitted-gelu x2" in printed
    assert "fitted-gelu is within 2.6e-05" in printed
    assert replayed()["Gelu"] == 0

    older = json.loads(Path("m.engine.json").read_text())
    del older["settings"]["fitted_gelu"], older["forms"]["fitted_gelu"]
    Path("m.engine.json").write_text(json.dumps(older))
    assert replayed()["Gelu"] == 2

    assert "fitted-gelu" not in mgym("build", "m.onnx", "--no-fitted-gelu", "--skip-unchanged", "-v").stdout
    assert replayed()["Gelu"] == 2


@pytest.mark.parametrize("style", STYLES)
def test_tune_can_tell_which_models_have_a_gelu_to_fit(style):
    assert may_have_gelu(Source.open(activation(style)).model) == (style != "silu")


@pytest.mark.gpu
def test_an_engine_is_right_at_every_fp16_value():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = f32(x[~np.isneginf(x)])[:, None]
    TensorRTBuilder(fitted_gelu=True, dims={"n": len(x)}).build(activation(), "m.engine")
    with Engine("m.engine") as engine:
        actual = engine.run({"input": x})["y"]
    # A GPU's Tanh may be off by 2**-11 of itself, and rounding to fp16 costs as much again.
    expected = run_exact("m.onnx", input=x)["y"]
    finite = np.isfinite(x)
    allowed = FITTED_GELU.max_error + 2**-12 * np.minimum(np.abs(x[finite]), 6) + 2**-11 * np.abs(expected[finite])
    assert np.all(np.abs(actual[finite] - expected[finite]) <= allowed)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])


@pytest.mark.gpu
def test_a_transformer_with_it_passes_verify():
    built = TensorRTBuilder(PrecisionSettings(fitted_gelu=True)).build(transformer("m.onnx", 0, **PLAIN), "m.engine")
    assert applied(built.manifest.precision)["fitted-gelu"] == 2
    assert verify("m.onnx", "m.engine").passed
