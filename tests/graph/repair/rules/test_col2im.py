import math

import pytest
from onnx.reference import ReferenceEvaluator

from modelgym_cli.cpu.model import CpuModel
from tests.support.arrays import assert_close
from tests.support.graphs import i64, normal, write
from tests.support.repairs import assert_declined, repaired


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("image", "block", "strides", "dilations", "pads"),
    [
        ([8, 8], [2, 2], [2, 2], [1, 1], [0, 0, 0, 0]),
        ([7, 9], [3, 2], [2, 3], [1, 1], [1, 0, 2, 1]),
        ([9, 8], [3, 2], [1, 2], [2, 3], [0, 1, 1, 0]),
        ([11], [4], [3], [2], [2, 1]),
        ([3, 4, 5], [1, 2, 3], [1, 1, 2], [1, 1, 1], [0] * 6),
    ],
)
def test_it_equals_the_source(tmp_path, is_dynamic, image, block, strides, dilations, pads):
    rank = len(image)
    room = [image[i] + pads[i] + pads[i + rank] - dilations[i] * (block[i] - 1) - 1 for i in range(rank)]
    count = math.prod(each // stride + 1 for each, stride in zip(room, strides, strict=True))
    x, like = normal(2, 3 * math.prod(block), count), normal(*image)
    sizes = ", ".join("hwd"[:rank] if is_dynamic else map(str, image))
    text = f"""g (float[n, {x.shape[1]}, blocks] x, float[{sizes}] like) => (float[n, 3, {sizes}] y) {{
        image = Shape(like)
        y = Col2Im<strides = {strides}, dilations = {dilations}, pads = {pads}>(x, image, block)
    }}"""
    path, feed = write(tmp_path / "m.onnx", text, 18, block=i64(block)), {"x": x, "like": like}
    model, _ = repaired(path)
    assert "Col2Im" not in {node.op_type for node in model.graph}
    # ONNX Runtime is wrong for a dilated image of one axis.
    expected = ReferenceEvaluator(str(path)).run(None, feed)[0]
    assert_close(CpuModel.exact(model).run(feed)["y"], expected, atol=1e-5)


def test_it_declines_a_block_shape_that_is_an_input(tmp_path):
    text = "g (float[1, 4, 9] x, int64[2] block) => (float[1, c, 4, 4] y) { y = Col2Im(x, image, block) }"
    assert_declined(write(tmp_path / "m.onnx", text, 18, image=i64([4, 4])), "col2im", "not constant")
