import numpy as np
import pytest

from modelgym_cli.graph.analysis.weight_layers import find_weight_layers, residual_inputs, scale_for
from tests.support import graphs
from tests.support.graphs import normal, write
from tests.support.precision import (
    node,
    normalized,
)


def test_a_matmul_of_two_activations_is_no_weight_layer():
    layers = find_weight_layers(normalized(graphs.encoder("m.onnx")))
    assert [layer.name for layer in layers] == ["node_q0", "node_k0", "node_v0", "node_up0", "node_down0"]


@pytest.mark.parametrize(
    ("call", "x", "w", "y", "macs"),
    [
        ("MatMul(x, w)", [3, 4], [4, 5], [3, 5], 3 * 4 * 5),
        ("MatMul(w, x)", [4, 3], [5, 4], [5, 3], 3 * 4 * 5),
        ("MatMul(x, w)", [2, 3, 4], [2, 4, 5], [2, 3, 5], 2 * 3 * 4 * 5),
        ("Gemm<transB = 1>(x, w)", [3, 4], [5, 4], [3, 5], 3 * 4 * 5),
        ("Conv(x, w)", [1, 2, 5], [3, 2, 2], [1, 3, 4], 4 * 12),
        ("ConvTranspose(x, w)", [1, 2, 5], [2, 3, 2], [1, 3, 6], 5 * 12),
    ],
)
def test_macs(call, x, w, y, macs):
    path = write("m.onnx", f"g (float{x} x) => (float{y} y) {{ y = {call} }}", w=normal(*w))
    [layer] = find_weight_layers(normalized(path))
    assert layer.macs({"x": x, "y": y}) == macs
    assert layer.macs({}) == np.prod(w)


def test_the_skip_input_of_a_residual_block():
    [skip] = residual_inputs(find_weight_layers(normalized(graphs.convnet("m.onnx"))))
    assert skip.add.name == "node_joined"
    assert skip.value.name == "a"


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        pytest.param({"joined": 1, "a": 2, "b": 3}, 1, id="its own"),
        pytest.param({"a": 2, "b": 3}, 3, id="the largest of its parts"),
        pytest.param({"a": 2}, None, id="one part unknown"),
        pytest.param({"flat": 4}, 4, id="a later reshape"),
        pytest.param({"y": 5}, None, id="not through arithmetic"),
    ],
)
def test_scales_are_carried_through_operators_that_keep_values(scales, expected):
    text = """g (float[2, 3] a, float[2, 3] b) => (float[4, 3] y) {
        joined = Concat<axis = 0>(a, b) flat = Flatten(joined) y = Relu(flat) }"""
    model = normalized(write("m.onnx", text))
    assert scale_for(node(model, "node_joined").outputs[0], scales) == expected
