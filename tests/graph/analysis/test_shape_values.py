import onnx_ir as ir
import pytest

from modelgym_cli.graph.analysis.shape_values import evaluate
from modelgym_cli.graph.analysis.symbolic_sizes import Symbols, product

SYMBOLS = Symbols()
BATCH = SYMBOLS.named("batch")


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        ("Concat", [(BATCH,), (None, 4)], (BATCH, None, 4)),
        ("Concat", [(BATCH,), None], None),
        ("Gather", [(BATCH, 8), (-2,)], (BATCH,)),
        ("Gather", [(BATCH, 8), (2,)], None),
        ("Slice", [(BATCH, 8, 4), (1,), (99,)], (8, 4)),
        ("Slice", [(BATCH, 8, 4), (0,), (99,), (0,), (2,)], None),
        ("Mul", [(BATCH, 8), (2,)], (product([BATCH, 2]), 16)),
        ("Div", [(product([BATCH, 4]), 9), (4,)], (BATCH, 2)),
        # A symbol is never negative, and these two could be.
        ("Sub", [(BATCH, 8), (1,)], (None, 7)),
        ("Add", [(BATCH, 8), (-1,)], (None, 7)),
        ("Equal", [(BATCH, BATCH, BATCH), (BATCH, -1, 1)], (1, 0, None)),
        ("Where", [(1, 0, None), (BATCH,), (5,)], (BATCH, 5, None)),
    ],
)
def test_one_operator(op, operands, expected):
    assert evaluate(ir.node(op, []), operands, None, SYMBOLS) == expected


def test_shape_gives_the_axes_that_it_asks_for():
    assert evaluate(ir.node("Shape", [], {"end": -1}), [None], (BATCH, 8, 4), SYMBOLS) == (BATCH, 8)
