import pytest
from onnx.reference import ReferenceEvaluator

from modelgym_cli.cpu.model import CpuModel
from tests.support.arrays import assert_close
from tests.support.graphs import f32, i64, normal, write
from tests.support.repairs import assert_declined, assert_repaired, repaired

RULE = "antialiased-resize"
SIZES = {"sizes": i64([2, 3, 5, 14])}


def resize(path, attributes, shape="2, 3, 13, 11", **target):
    operands = '"", sizes' if "sizes" in target else "scales"
    text = f'g (float[{shape}] x) => (float[a, b, c, d] y) {{ y = Resize<{attributes}>(x, "", {operands}) }}'
    return write(path / "m.onnx", text, 19, **target)


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize(
    ("attributes", "target"),
    [
        ('mode = "linear"', SIZES),
        ('mode = "cubic", exclude_outside = 1, cubic_coeff_a = -0.5', SIZES),
        ('mode = "cubic"', {"scales": f32([1, 1, 0.6, 0.3])}),
        ('mode = "linear", exclude_outside = 1, axes = [3, 2]', {"sizes": i64([1, 4])}),
        ('mode = "linear", axes = [2, 3], keep_aspect_ratio_policy = "not_larger"', {"sizes": i64([5, 9])}),
        ('mode = "cubic", axes = [2, 3], keep_aspect_ratio_policy = "not_smaller"', {"sizes": i64([5, 7])}),
    ],
)
def test_it_equals_onnxs_reference(tmp_path, coordinates, attributes, target):
    if coordinates in ("align_corners", "pytorch_half_pixel"):
        pytest.importorskip("onnx", "1.24")  # The reference of 1.23 places these pixels elsewhere.
    attributes += f', antialias = 1, coordinate_transformation_mode = "{coordinates}"'
    path, feed = resize(tmp_path, attributes, "2, 3, height, 11", **target), {"x": normal(2, 3, 13, 11)}
    model, _ = repaired(path)
    assert "Resize" not in {node.op_type for node in model.graph}
    expected = ReferenceEvaluator(str(path)).run(None, feed)[0]
    assert_close(CpuModel.exact(model).run(feed)["y"], expected, atol=2e-5)


def test_static_sizes_give_constant_weights_and_a_dynamic_batch_is_left_alone(tmp_path):
    text = """g (float[n, 3, 13, 11] x) => (float[n, 3, 5, 4] y) {
        leading = Shape<end = 2>(x)
        sizes = Concat<axis = 0>(leading, size)
        y = Resize<mode = "linear", antialias = 1>(x, "", "", sizes)
    }"""
    path = write(tmp_path / "m.onnx", text, 18, size=i64([5, 4]))
    model = assert_repaired(path, RULE, "Resize", x=normal(2, 3, 13, 11))
    assert [node.op_type for node in model.graph] == ["Einsum", "Einsum"]


def test_a_plain_resize_is_left_alone(tmp_path):
    assert not repaired(resize(tmp_path, 'mode = "linear"', **SIZES))[1]


def test_it_declines_a_crop(tmp_path):
    attributes = 'mode = "linear", antialias = 1, coordinate_transformation_mode = "tf_crop_and_resize"'
    assert_declined(resize(tmp_path, attributes, **SIZES), RULE, "tf_crop_and_resize")
