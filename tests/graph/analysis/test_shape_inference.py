import pytest

from modelgym_cli.graph.analysis.shape_inference import SymbolicShapes
from modelgym_cli.graph.analysis.symbolic_sizes import product
from modelgym_cli.graph.precision.probes import exposed
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from tests.support.attention_graphs import tokens, transformer
from tests.support.graphs import i64, run_rounded, write


def test_symbolic_sizes_agree_with_a_run():
    model = Source.open(transformer("m.onnx", 3, mask="causal")).model
    normalize(model)
    shapes = SymbolicShapes(model)
    values = [value for node in model.graph for value in node.outputs]
    with exposed(model, values):
        arrays = run_rounded(model, **tokens(3, 7))
    size_of_symbol = {}
    for value in values:
        for size, real in zip(shapes.dims(value), arrays[value.name].shape, strict=True):
            expected = size if isinstance(size, int) else size_of_symbol.setdefault(size, real)
            assert real == expected, value.name
    assert sorted(size_of_symbol.values()) == [3, 7]


@pytest.mark.parametrize(
    ("node", "constants", "expected"),
    [
        ("Reshape(x, a)", {"a": [0, -1, 4]}, lambda batch: (batch, 3, 4)),
        ("Reshape(x, a)", {"a": [-1, 4]}, lambda batch: (product([batch, 3]), 4)),
        ("Concat<axis = -2>(x, x)", {}, lambda batch: (product([batch, 2]), 12)),
        ("Slice(x, a, b)", {"a": [0, 2], "b": [2**63 - 1, -1]}, lambda batch: (batch, 9)),
        ("Transpose(x)", {}, lambda batch: (12, batch)),
        ("custom.Mystery(x)", {}, lambda batch: None),
    ],
)
def test_one_operator(node, constants, expected):
    text = f"g (float[batch, 12] x) => (float[] y) {{ y = {node} }}"
    model = Source.open(write("m.onnx", text, **{name: i64(value) for name, value in constants.items()})).model
    shapes = SymbolicShapes(model)
    batch, _ = shapes.dims(model.graph.inputs[0])
    assert shapes.dims(model.graph.outputs[0]) == expected(batch)
