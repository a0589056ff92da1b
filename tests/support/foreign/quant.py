"""Quantized files, uint8 inside a graph, and sloppy files."""

import numpy as np
import onnx

from tests.support import graphs
from tests.support.graphs import f32, i64, normal, write
from tests.support.quantized import dynamic, every_layer, in_blocks, static

# Each makes the uint8 tensor `y` from the inputs `a` and `b`. A name with `#` is its own.
UINT8_STEPS = {
    "wraps": "s# = Add(a, b) d# = Sub(s#, seven) m# = Mul(d#, b) y# = Div(m#, seven)",
    "remainder": "k# = Max(b, seven) y# = Mod(a, k#)",
    "moves": "t# = Transpose<perm = [0, 1, 3, 2]>(a) c# = Concat<axis = 1>(t#, b) y# = Slice(c#, one, three, one)",
    "mask": "g# = Greater(a, b) u# = Cast<to = 2>(g#) y# = Where(g#, a, u#)",
    "pools": "p# = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a) y# = Resize(p#, , twice)",
    "table": "i# = Cast<to = 7>(a) t# = Gather(table, i#) y# = Clip(t#, seven)",
    "bits": "x# = BitwiseXor(a, b) n# = BitwiseNot(a) o# = BitwiseOr(x#, seven) y# = BitwiseAnd(o#, n#)",
    "shifts": """k# = Mod(b, seven) l# = BitShift<direction = "LEFT">(a, k#)
        y# = BitShift<direction = "RIGHT">(l#, k#)""",
    "filled": """s# = Add(a, b) z# = Shape(s#) f# = ConstantOfShape<value = uint8[1] {200}>(z#)
        y# = Add(f#, s#)""",
    "quantized": "f# = DequantizeLinear(a, half, seven) q# = QuantizeLinear(f#, quarter, seven) y# = Add(q#, b)",
    "branches": """m# = ReduceMax<keepdims = 0>(a) c# = Greater(m#, seven) y# = If(c#) <
        then_branch = t () => (uint8[n, 2, 4, 4] t#) { t# = Add(a, b) },
        else_branch = e () => (uint8[n, 2, 4, 4] e#) { e# = Sub(a, b) }>""",
    "loop": """y# = Loop(trips, yes, a) <body = l (int64 i#, bool c#, uint8[n, 2, 4, 4] v#)
        => (bool k#, uint8[n, 2, 4, 4] w#) { k# = Identity(c#) w# = Add(v#, b) }>""",
}


def uint8_graph(path, names=tuple(UINT8_STEPS)):
    outputs = ", ".join(f"uint8[n, 2, 4, 4] y_{name}" for name in names)
    steps = "\n".join(UINT8_STEPS[name].replace("#", f"_{name}") for name in names)
    write(
        path,
        f"g (uint8[n, 2, 4, 4] a, uint8[n, 2, 4, 4] b) => ({outputs}) {{ {steps} }}",
        18,
        seven=np.uint8(7),
        table=np.arange(256, dtype=np.uint8)[::-1],
        one=i64([1]),
        three=i64([3]),
        twice=f32([1, 1, 2, 2]),
        half=f32(0.5),
        quarter=f32(0.25),
        trips=i64(3),
        yes=np.True_,
    )
    return path


def uint8_resize(path):
    text = """g (uint8[n, 3, 8, 8] x) => (float[n, 3, 12, 12] y) {
        larger = Resize<mode = "linear">(x, , scales)
        y = Cast<to = 1>(larger)
    }"""
    return write(path, text, scales=f32([1, 1, 1.5, 1.5]))


def question_marks(path, name="?"):
    text = "g (float[n, 3, h, w] x) => (float[n, 8, h, w] y) { y = Conv(x, weight) }"
    model = onnx.load(write(path, text, weight=normal(8, 3, 3, 3)))
    for value in (model.graph.input[0], model.graph.output[0]):
        batch, _, height, width = value.type.tensor_type.shape.dim
        batch.dim_value = -1
        height.dim_param = width.dim_param = name
    onnx.save(model, path)
    return path


def flat_stft(path):
    text = "g (float[n, 256] x) => (float[n, 15, 17, 2] y) { y = STFT<onesided = 1>(x, step, window, length) }"
    return write(path, text, step=i64(16), window=f32(np.hanning(32)), length=i64(32))


def old_group_normalization(path, scales=2):
    text = """g (float[n, 6, 4, 5] x) => (float[n, 6, 4, 5] y) {
        y = GroupNormalization<num_groups = 2, epsilon = 0.1>(x, scale, bias)
    }"""
    return write(path, text, 18, scale=normal(scales), bias=normal(scales, seed=1))


def _with_flags(save, *flags):
    def save_and_give_flags(path):
        save(path)
        return list(flags)

    return save_and_give_flags


GRAPHS = {
    "dynamic": _with_flags(lambda path: dynamic(graphs.encoder, path, per_channel=True), "--seq-len", "16"),
    "qoperator": _with_flags(lambda path: static(every_layer, path, per_channel=True)),
    "block-weights": _with_flags(in_blocks),
    "uint8": _with_flags(uint8_graph),
    "uint8-resize": _with_flags(uint8_resize),
    "question-marks": _with_flags(question_marks, "--shapes", "x:2x3x8x24"),
    "flat-stft": _with_flags(flat_stft),
    "group-normalization": _with_flags(old_group_normalization),
}
