import pytest

from modelgym_cli.graph.speed.context import PROTECTED
from modelgym_cli.graph.speed.stems import fold_stem_pixels
from tests.graph.speed.checks import after_pass, optimized
from tests.support.graphs import normal, write


def stem(size, kernel=(7, 7), pads=(3, 3, 3, 3)):
    text = f"""g (float[batch, 3, {size}, {size}] x) => (float[batch, 8, h, w] y) {{
        y = Conv<strides = [2, 2], pads = {list(pads)}>(x, kernel, bias)
    }}"""
    return write("m.onnx", text, kernel=normal(8, 3, *kernel, scale=0.1), bias=normal(8))


@pytest.mark.parametrize(
    ("kernel", "pads", "size"), [((7, 7), (3, 3, 3, 3), 32), ((6, 5), (2, 2, 2, 2), 16), ((7, 7), (2, 2, 3, 3), 20)]
)
def test_a_strided_stem_is_folded(kernel, pads, size):
    result = optimized(stem(size, kernel, pads), {"x": normal(2, 3, size, size)})
    assert result.applied == {"folded-stem": 1}
    (conv,) = result.nodes("Conv")
    assert conv.inputs[1].shape[1] == 16


@pytest.mark.parametrize(
    ("size", "kernel", "reason"),
    [(31, (7, 7), "the image size is odd"), (32, (3, 3), "the kernel is smaller than 5x5")],
)
def test_a_stem_that_does_not_fold_is_declined(size, kernel, reason):
    result = optimized(stem(size, kernel), {"x": normal(2, 3, size, size)})
    assert result.applied == {}
    assert result.declined == {"folded-stem": {reason: 1}}


def test_a_dynamic_image_size_is_declined():
    assert after_pass(fold_stem_pixels, stem("side")).declined == {"the image size is dynamic": 1}


def test_a_protected_stem_is_declined():
    assert after_pass(fold_stem_pixels, stem(32), protected=["node_y"]).declined == {PROTECTED: 1}
