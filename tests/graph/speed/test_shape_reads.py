from modelgym_cli.graph.speed.shape_reads import read_sizes_early
from tests.graph.speed.checks import after_pass, operators
from tests.support.graphs import f32, normal, write


def test_an_inner_tensors_shape_is_read_from_the_input():
    text = """g (float[batch, 8] x) => (float[batch, 4] y) {
        hidden = MatMul(x, w)
        shape = Shape(hidden)
        y = Expand(one, shape)
    }"""
    context = after_pass(read_sizes_early, write("m.onnx", text, w=normal(8, 4), one=f32(1)), {"x": normal(3, 8)})
    assert [node.inputs[0].name for node in context.nodes("Shape")] == ["x"]
    assert "MatMul" not in operators(context)


def test_a_size_that_no_earlier_tensor_has_is_read_where_it_was():
    text = """g (float[batch, 8] x) => (int64[2] y) {
        found = NonZero(x)
        y = Shape(found)
    }"""
    assert after_pass(read_sizes_early, write("m.onnx", text), {"x": normal(3, 8)}).applied == 0
