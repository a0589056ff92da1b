import pytest

from modelgym_cli import InputError
from tests.support.graphs import rewritten, write


@pytest.mark.parametrize(
    "text",
    [
        "g (seq(float[2]) items) => (float[N] y) { y = ConcatFromSequence<axis = 0>(items) }",
        "g (float[2] x) => (seq(float[2]) items) { items = SequenceConstruct(x, x) }",
        "g (optional(float[2]) items) => (float[2] y) { y = OptionalGetElement(items) }",
    ],
)
def test_an_input_or_output_that_is_no_tensor_is_refused_by_name(text):
    with pytest.raises(InputError, match="'items' is a sequence or an optional"):
        rewritten(write("m.onnx", text))


@pytest.mark.parametrize(
    "text",
    [
        "g (double[2] x) => (int64[2] y) { y = BitCast<to = 7>(x) }",
        "g (int64[2] x) => (double[2] y) { y = BitCast<to = 11>(x) }",
    ],
)
def test_the_bits_of_a_float64_are_refused(text):
    with pytest.raises(InputError, match="BitCast 'node_y' works on the bits of a float64"):
        rewritten(write("m.onnx", text, opset=26))
