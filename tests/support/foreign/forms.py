"""Graphs with forms that depend on the data and need not, and with operators that TensorRT lacks."""

import numpy as np

from tests.support.graphs import f32, i64, normal, write


def _graph(text, opset=18, **weights):
    def make(path):
        write(path, text, opset, **weights)
        return []

    return make


GRAPHS = {
    "decided-if": _graph(
        """g (float[batch, 8, 1] x) => (float[batch, 8] y) {
            last = Shape<start = 2>(x)
            is_one = Equal(last, one)
            squeezed = If(is_one) <
                then_branch = t () => (float[batch, 8] p) { p = Squeeze(x, two) },
                else_branch = e () => (float[batch, 8, 1] q) { q = Identity(x) }>
            y = Relu(squeezed)
        }""",
        one=i64([1]),
        two=i64([2]),
    ),
    "recurrent-in-branch": _graph(
        """g (float[3, batch, 8] x) => (float[1, batch, 8] y) {
            peak = ReduceMax<keepdims = 0>(x)
            is_loud = Greater(peak, zero)
            y = If(is_loud) <
                then_branch = t () => (float[1, batch, 8] h) { steps, h = LSTM<hidden_size = 8>(x, w, w) },
                else_branch = e () => (float[1, batch, 8] c) { all, last, c = LSTM<hidden_size = 8>(x, w, w) }>
        }""",
        zero=f32(0),
        w=normal(1, 32, 8, scale=0.3),
    ),
    "short-loops": _graph(
        """g (float[batch, 8] x) => (float[batch, 24] y) {
            none = SequenceEmpty()
            last, all = Loop(three, yes, x, none) <body = b (int64 i, bool c, float[batch, 8] h, seq(float) s)
                => (bool again, float[batch, 8] next, seq(float) longer) {
                again = Identity(c)
                mixed = MatMul(h, w)
                next = Tanh(mixed)
                longer = SequenceInsert(s, next)
            }>
            y = ConcatFromSequence<axis = 1>(all)
        }""",
        three=i64(3),
        yes=np.array(True),
        w=normal(8, 8, scale=0.3),
    ),
    "sequences": _graph(
        """g (float[batch, 8] x) => (float[batch, 5] y) {
            parts = SplitToSequence<axis = 1>(x, three)
            fewer = SequenceErase(parts, one)
            y = ConcatFromSequence<axis = 1>(fewer)
        }""",
        three=i64(3),
        one=i64(1),
    ),
    "masked-assignment": _graph(
        """g (float[batch, 8] x) => (float[batch, 8] y, float[batch, 8] dealt) {
            mask = Greater(x, zero)
            found = NonZero(mask)
            places = Transpose(found)
            chosen = GatherND(x, places)
            roots = Sqrt(chosen)
            y = ScatterND(x, places, roots)
            count = Shape<end = 1>(places)
            flat = Reshape(x, rest)
            first = Slice(flat, start, count)
            dealt = ScatterND(x, places, first)
        }""",
        zero=f32(0),
        rest=i64([-1]),
        start=i64([0]),
    ),
    "constant-non-zero": _graph(
        """g (float[4, 4] x) => (float[10] y) {
            shape = Shape(x)
            ones = ConstantOfShape<value = float[1] {1}>(shape)
            upper = Trilu(ones)
            found = NonZero(upper)
            places = Transpose(found)
            y = GatherND(x, places)
        }"""
    ),
    "constant-compress": _graph(
        "g (float[batch, 3] x) => (float[batch, 2] y) { y = Compress<axis = 1>(x, mask) }",
        mask=np.array([True, False, True]),
    ),
    "partial-sort": _graph(
        """g (float[batch, 4000] x) => (float[batch, 10] y) {
            count = Shape<start = 1>(x)
            values, order = TopK(x, count)
            y = Slice(values, start, end, axis)
        }""",
        start=i64([0]),
        end=i64([10]),
        axis=i64([1]),
    ),
    "scatter-nd-reduction": _graph(
        """g (float[6, 8] x, float[4, 8] u, float[batch, 8] rows) => (float[6, 8] y, float[6, 8] z) {
            y = ScatterND<reduction = "add">(x, places, u)
            best = ArgMax<axis = 1>(rows)
            target = Min(best, five)
            z = ScatterND<reduction = "add">(x, target, rows)
        }""",
        places=i64([[0], [2], [2], [-1]]),
        five=i64(5),
    ),
    "scatter-elements-reduction": _graph(
        """g (float[2, 6] x, float[2, 3] u) => (float[2, 6] y, float[2, 6] z) {
            y = ScatterElements<axis = 1, reduction = "add">(x, places, u)
            z = ScatterElements<axis = 1, reduction = "max">(x, places, u)
        }""",
        places=i64([[1, 1, -1], [0, 3, 0]]),
    ),
    "dft": _graph(
        """g (float[batch, 32, 3, 1] x) => (float[batch, 17, 3, 2] y, float[batch, 17, 3, 2] z) {
            y = DFT<axis = 1, onesided = 1>(x)
            z = DFT<axis = 2, inverse = 1>(y)
        }"""
    ),
    "col2im": _graph(
        """g (float[batch, 18, 16] x) => (float[batch, 2, 8, 8] y) {
            y = Col2Im<strides = [2, 2], pads = [1, 1, 1, 1]>(x, image, block)
        }""",
        image=i64([8, 8]),
        block=i64([3, 3]),
    ),
}


def _resize(path):
    text = """g (float[batch, 3, height, 32] x) => (float[batch, 3, 12, 10] y) {
        y = Resize<mode = "cubic", antialias = 1, axes = [2, 3]>(x, "", "", sizes)
    }"""
    write(path, text, 18, sizes=i64([12, 10]))
    return ["--dim", "height=8:32:48"]


GRAPHS["antialiased-resize"] = _resize
