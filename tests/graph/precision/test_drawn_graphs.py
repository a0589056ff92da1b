"""Draws graphs from a front, a first layer and a back, converts them, and compares their results with the source's."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support.graphs import relative_l2, rewritten, run_exact, run_rounded

ROWS, WIDTH = 64, 16
# A few roundings of each type. What these graphs provoke is many times larger.
LIMITS = {"fp16": 4e-3, "bf16": 3e-2}


class Drawing:
    """A graph in the making, with its inputs' values."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.feed = [], [], {}
        self.offset = 0
        """What the output is judged without."""

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def input(self, array):
        name = f"input{len(self.feed)}"
        self.feed[name] = as_stored(array)
        return name

    def node(self, op, *operands, **attributes):
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        if op in ("Add", "Mul") and self.pick(True, False):
            inputs.reverse()
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        return name

    def _constant(self, array):
        self.constants.append(numpy_helper.from_array(as_stored(array), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def save(self, output):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feed.items()
        ]
        graph = helper.make_graph(
            self.nodes, "g", inputs, [helper.make_empty_tensor_value_info(output)], self.constants
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.pick(13, 17, 21))], ir_version=10)
        onnx.save(onnx.shape_inference.infer_shapes(model), "m.onnx")
        return "m.onnx"


def as_stored(array):
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype == np.float64 else array


# Each front returns [ROWS, WIDTH] values of about size 1.


def plain(g):
    return g.input(g.normal(ROWS, WIDTH))


def standardized(g):
    deviation = 10 ** g.rng.uniform(-2, 1, WIDTH)
    mean = deviation * g.rng.uniform(500, 3000, WIDTH)
    x = g.input(mean + deviation * g.normal(ROWS, WIDTH))
    if g.pick(True, False):
        return g.node("BatchNormalization", x, np.ones(WIDTH), np.zeros(WIDTH), mean, deviation**2)
    return g.node("Div", g.pick(lambda: g.node("Sub", x, mean), lambda: g.node("Add", x, -mean))(), deviation)


def ids_in_a_float_column(g):
    column = g.node("Gather", g.input(g.rng.integers(0, 5000, (ROWS, 3)) * 1.0), 1, axis=1)
    return g.node("Gather", g.normal(5000, WIDTH), g.node("Cast", column, to=TensorProto.INT64))


def positions(g):
    steps = g.rng.integers(2000, 9000, (ROWS, 1))
    x = g.pick(lambda: g.input(steps * 1.0), lambda: g.node("Cast", g.input(steps), to=TensorProto.FLOAT))()
    frequencies = 100 ** -np.linspace(0, 1, 512)[None]
    op, attributes = g.pick(("Mul", {}), ("MatMul", {}), ("Gemm", {}), ("Einsum", {"equation": "ik,kj->ij"}))
    waves = g.node(g.pick("Sin", "Cos"), g.node(op, x, frequencies, **attributes))
    return g.node("MatMul", waves, g.normal(512, WIDTH) / 16)


def layer(g, x):
    weight = g.normal(WIDTH, WIDTH) / 4
    op = g.pick("MatMul", "Gemm", "Einsum", "Conv")
    if op == "Conv":
        return g.node("Flatten", g.node("Conv", g.node("Unsqueeze", x, [2]), weight[..., None]))
    return g.node(op, x, weight, **({"equation": "ik,kj->ij"} if op == "Einsum" else {}))


# Each back takes a layer's result to the output.


def another_layer(g, h):
    return layer(g, g.node(g.pick("Relu", "Tanh"), h))


def with_a_count(g, h):
    counts = g.rng.integers(70_000, 900_000, (ROWS, 1))
    count = g.pick(lambda: g.input(counts * 1.0), lambda: g.node("Cast", g.input(counts), to=TensorProto.FLOAT))()
    return g.node(g.pick("Div", "Mul"), h, count)


def in_other_units(g, h):
    deviation = 10 ** g.rng.uniform(-3, 2)
    g.offset = as_stored(deviation * g.rng.uniform(500, 3000, WIDTH))
    if g.pick(True, False):
        return g.node("Gemm", h, deviation * g.normal(WIDTH, WIDTH) / 4, g.offset)
    return g.node("Add", g.node("Mul", h, deviation), g.offset)


def boxes(g, h):
    grid, stride = g.rng.integers(40, 160, (ROWS, WIDTH)) * 1.0, g.pick(8.0, 32.0)
    g.offset = (grid + 0.5) * stride
    return g.node("Mul", g.node("Add", g.node("Sigmoid", h), grid), stride)


def an_index(g, h):
    g.offset = 30_000
    return g.node("Cast", g.node("Add", g.node("Mul", h, 300.0), 30_000.0), to=TensorProto.INT64)


def a_far_factor(g, h):
    size, factor = g.pick((1e-2, 1e-6), (1e3, 1e2))
    scaled = g.node("Conv", g.node("Unsqueeze", h, [2]), size * g.normal(WIDTH, WIDTH, 1))
    return g.node("Mul", scaled, np.full((WIDTH, 1), factor))


FRONTS = [plain, standardized, ids_in_a_float_column, positions]
BACKS = [another_layer, with_a_count, in_other_units, boxes, an_index, a_far_factor]
KINDS = len(FRONTS) * len(BACKS)


def check(seed, precision):
    g = Drawing(seed)
    front, back = FRONTS[seed % len(FRONTS)], BACKS[seed // len(FRONTS) % len(BACKS)]
    output = back(g, layer(g, front(g)))
    path = g.save(output)
    model, report = rewritten(path, precision)
    expected, actual = run_exact(path, **g.feed)[output], run_rounded(model, **g.feed)[output]
    error = relative_l2(actual.astype(np.float64) - g.offset, expected.astype(np.float64) - g.offset)
    assert error < LIMITS[precision], f"{front.__name__} and {back.__name__} are off by {error:.3g}"
    # ONNX has no Einsum in bf16.
    has_einsum = any(node.op_type == "Einsum" for node in g.nodes)
    assert report.effective == precision or (precision == "bf16" and has_einsum), "no layer was converted"


@pytest.mark.parametrize("seed", range(KINDS))
def test_a_drawn_graph_keeps_its_results(seed):
    check(seed, "bf16" if seed % 3 == 2 else "fp16")


@pytest.mark.slow
@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("seed", range(KINDS, 10 * KINDS))
def test_many_drawn_graphs_keep_their_results(seed, precision):
    check(seed, precision)
