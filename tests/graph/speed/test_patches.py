import pytest

from modelgym_cli.graph.speed.patches import embed_patches_with_gemm
from tests.graph.speed.checks import after_pass, operators
from tests.support.graphs import normal, write


def embedding(size, stride=4):
    text = f"""g (float[batch, 3, {size}, {size}] x) => (float[batch, 8, h, w] y) {{
        y = Conv<strides = [{stride}, {stride}]>(x, kernel, bias)
    }}"""
    return write("m.onnx", text, kernel=normal(8, 3, 4, 4), bias=normal(8))


def test_a_patch_embedding_becomes_a_gemm_of_the_same_name():
    context = after_pass(embed_patches_with_gemm, embedding(12), {"x": normal(2, 3, 12, 12)})
    assert "Conv" not in operators(context)
    assert [node.name for node in context.nodes("Gemm")] == ["node_y"]


@pytest.mark.parametrize(
    ("size", "reason"),
    [("side", "the image size is dynamic"), (14, "the image size is not a multiple of the patch size")],
)
def test_an_image_that_is_not_known_to_tile_is_declined(size, reason):
    context = after_pass(embed_patches_with_gemm, embedding(size))
    assert operators(context) == ["Conv"]
    assert context.declined == {reason: 1}


def test_overlapping_windows_are_no_patch_embedding():
    context = after_pass(embed_patches_with_gemm, embedding(12, stride=2))
    assert operators(context) == ["Conv"]
    assert not context.declined
