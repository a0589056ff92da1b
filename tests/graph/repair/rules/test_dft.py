import numpy as np
import pytest

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from tests.support.arrays import assert_close
from tests.support.graphs import error_of, f32, i64, normal, write
from tests.support.repairs import assert_declined, repaired


@pytest.mark.parametrize(("opset", "axis", "shape"), [(17, 1, "n, 6, 5"), (20, -2, "n, 6, 5"), (20, 1, "n, m, 5")])
@pytest.mark.parametrize("length", [None, 4, 9])
@pytest.mark.parametrize(
    ("transform", "parts"), [("fft", 1), ("fft", 2), ("ifft", 1), ("ifft", 2), ("rfft", 1), ("irfft", 2)]
)
def test_it_equals_numpys_transform(tmp_path, opset, axis, shape, length, transform, parts):
    length = length or (7 if "m" in shape else None)
    attributes = f"inverse = {int(transform[0] == 'i')}, onesided = {int('r' in transform)}"
    operands = "x, length" if length else 'x, ""'
    node = f"DFT<{attributes}, axis = {axis}>({operands})" if opset == 17 else f"DFT<{attributes}>({operands}, axis)"
    text = f"g (float[{shape}, {parts}] x) => (float[a, b, c, d] y) {{ y = {node} }}"
    model, _ = repaired(write(tmp_path / "m.onnx", text, opset, length=i64(length or 0), axis=i64(axis)))
    assert "DFT" not in {node.op_type for node in model.graph}

    x = normal(2, 6, 5, parts)
    result = getattr(np.fft, transform)(x[..., 0] if parts == 1 else x @ [1, 1j], length, axis % 4)
    expected = result[..., None] if transform == "irfft" else np.stack([result.real, result.imag], -1)
    assert_close(CpuModel.exact(model).run({"x": x})["y"], f32(expected), atol=1e-5)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_log_spectrum_stays_in_fp32_before_the_first_layer(tmp_path, precision):
    text = """g (float[n, 64, 1] x) => (float[n, 33] level, float[n, 8] y) {
        spectrum = DFT<axis = 1, onesided = 1>(x)
        power = ReduceSumSquare<axes = [2], keepdims = 0>(spectrum)
        level = Log(power)
        y = MatMul(level, w)
    }"""
    path = write(tmp_path / "m.onnx", text, w=normal(33, 8))
    # A loud tone, whose power is past fp16's range, over noise that 16 bits would drown.
    x = f32(100 * np.sin(np.arange(64) * np.pi / 4)[:, None] + normal(2, 64, 1, scale=0.01))
    error, report = error_of(path, {"x": x}, precision, forms=SdkCapabilities(repairs=("dft",)))
    assert error < 0.02
    assert report.nodes[precision] == 1


@pytest.mark.parametrize(("size", "reason"), [("m", "not fixed"), (16000, "MB")])
def test_it_declines(tmp_path, size, reason):
    text = f"g (float[1, {size}, 1] x) => (float[1, {size}, 2] y) {{ y = DFT<axis = 1>(x) }}"
    assert_declined(write(tmp_path / "m.onnx", text), "dft", reason)
