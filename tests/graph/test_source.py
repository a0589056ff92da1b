import onnx
import onnx_ir as ir
import pytest

from modelgym_cli import InputError, PrecisionSettings
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.recipe import Recipe
from tests.support import graphs


def serialized(model):
    return ir.to_proto(model).SerializeToString()


@pytest.mark.parametrize("make", [graphs.encoder, graphs.convnet])
def test_rewriting_a_clone_leaves_the_source_as_it_was(make):
    source = Source.open(make("m.onnx"))
    before = serialized(source.model)
    first = Recipe(settings=PrecisionSettings()).apply(source)
    graphs.run_rounded(Recipe(settings=PrecisionSettings()).apply(source).model, **graphs.samples("m.onnx", 1))
    assert serialized(source.model) == before
    assert serialized(Recipe(settings=PrecisionSettings()).apply(source).model) == serialized(first.model)


def test_cloning_takes_nodes_in_any_order():
    model = onnx.load(graphs.mlp("m.onnx"))
    model.graph.node.reverse()
    onnx.save(model, "m.onnx")
    assert [node.op_type for node in Source.open("m.onnx").clone().model.graph] == ["MatMul", "Add", "Relu", "MatMul"]


def test_cloning_names_a_tensor_that_nothing_makes():
    graphs.write("m.onnx", "g (float[2] x) => (float[2] y) { y = Add(x, absent) }")
    with pytest.raises(InputError, match="absent"):
        Source.open("m.onnx").clone()
