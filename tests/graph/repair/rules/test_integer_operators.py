"""The three rules for quantized files, which work as one."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantType

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.editing import all_values, op_of
from modelgym_cli.graph.repair.rounding import make_weights_unsigned, with_float_operators
from modelgym_cli.graph.source import Source
from tests.support import graphs
from tests.support.graphs import f32, i64, normal, relative_l2, run_exact, samples, write
from tests.support.quantized import dynamic, every_layer, optimized_encoder, recurrent, static
from tests.support.repairs import assert_declined, assert_repaired, repaired

U8, S8 = QuantType.QUInt8, QuantType.QInt8
ASYMMETRIC = {"WeightSymmetric": False}


def two_heads(path):
    text = """g (float[batch, 16] x) => (float[batch, 16] y, float[batch, 16] z) {
        product = MatMul(x, w1)
        h = Add(product, b)
        y = MatMul(h, w2)
        scores = MatMul(h, w3)
        z = Add(scores, b)
    }"""
    return write(path, text, b=normal(16), **{f"w{n}": normal(16, 16, seed=n, scale=0.25) for n in (1, 2, 3)})


def fused(path):
    """What ONNX Runtime saves of a dynamically quantized file."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path
    onnxruntime.InferenceSession(dynamic(two_heads, "plain.onnx", per_channel=True), options)
    return path


# Each file with some of the operators that it must have.
FILES = {
    "encoder": (partial(dynamic, graphs.encoder), "MatMulInteger DequantizeLinear"),
    "encoder, unsigned channels": (partial(dynamic, graphs.encoder, weights=U8, per_channel=True), "MatMulInteger"),
    "two activations": (partial(dynamic, graphs.encoder, extra_options={"MatMulConstBOnly": False}), "MatMulInteger"),
    "fused": (fused, "DynamicQuantizeMatMul MatMulIntegerToFloat"),
    "convolutions": (partial(dynamic, every_layer, weights=U8), "ConvInteger"),
    "static": (
        partial(static, every_layer),
        "QLinearConv QLinearMatMul QGemm QLinearAdd QLinearMul QLinearLeakyRelu QLinearSigmoid QLinearConcat "
        "QLinearAveragePool QLinearGlobalAveragePool QLinearSoftmax",
    ),
    "static, signed channels": (partial(static, every_layer, activations=S8, per_channel=True), "QLinearConv"),
    "static, unsigned": (partial(static, every_layer, weights=U8, extra_options=ASYMMETRIC), "QGemm"),
    "static, unsigned channels": (partial(static, graphs.mlp, weights=U8, per_channel=True), "QLinearMatMul"),
    "static, symmetric": (
        partial(static, every_layer, activations=S8, extra_options={"ActivationSymmetric": True}),
        "",
    ),
    "static, opset 11": (partial(static, partial(every_layer, opset=11)), "QLinearSoftmax"),
}


def run_file(path, feed):
    model = Source.open(path).model
    make_weights_unsigned(model)
    return CpuModel.exact(model).run(feed)


def assert_all_float(model):
    assert not [op for op in map(op_of, model.graph.all_nodes()) if "Quantize" in op or "::" in op]
    assert not [value.name for value in all_values(model) if value.dtype is not None and "INT8" in value.dtype.name]


@pytest.mark.parametrize("name", FILES)
def test_the_float_operators_round_as_the_file_does_and_then_do_not_round(name):
    make, operators = FILES[name]
    path = make("q.onnx")
    assert set(operators.split()) <= {node.op_type for node in onnx.load(path).graph.node}
    feed = samples(path, count=4)
    expected = run_file(path, feed)
    rounded = CpuModel.exact(with_float_operators(Source.open(path))).run(feed)
    model, _ = repaired(path)
    assert_all_float(model)
    unrounded = CpuModel.exact(model).run(feed)
    for output, array in expected.items():
        # A value that lies on the edge between two steps may go either way.
        assert relative_l2(rounded[output], array) < 0.01
        assert relative_l2(unrounded[output], array) < 0.04


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantized_lstm(per_channel):
    path = dynamic(recurrent, "q.onnx", per_channel=per_channel)
    model, reports = repaired(path)
    assert reports["integer-operators"].nodes
    assert_all_float(model)
    actual = CpuModel.exact(model).run({"x": normal(5, 3, 8)})
    for name, expected in run_exact("q.float.onnx", x=normal(5, 3, 8)).items():
        assert relative_l2(actual[name], expected) < 0.02


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantized_embeddings_and_attention(per_channel):
    path = dynamic(optimized_encoder, "q.onnx", per_channel=per_channel, extra_options={"DefaultTensorType": 1})
    assert {"QAttention", "QEmbedLayerNormalization"} <= {node.op_type for node in onnx.load(path).graph.node}
    feed = {"input_ids": np.int32([range(6), range(14, 20)]), "attention_mask": np.int32([[1] * 6, [1] * 4 + [0] * 2])}
    expected = run_file(path, feed)["y"]
    assert relative_l2(CpuModel.exact(with_float_operators(Source.open(path))).run(feed)["y"], expected) < 1e-3
    model, _ = repaired(path)
    assert_all_float(model)
    assert relative_l2(CpuModel.exact(model).run(feed)["y"], expected) < 0.02


def test_where_and_argmax_of_quantized_values():
    def model(path):
        text = """g (float[batch, 8] x) => (float[batch, 8] y, int64[batch, 1] best) {
            h = MatMul(x, w)
            positive = Greater(x, zero)
            y = Where(positive, h, x)
            best = ArgMax<axis = 1>(y)
        }"""
        return write(path, text, w=normal(8, 8), zero=f32(0))

    path = static(model, "q.onnx", extra_options={"ForceQuantizeNoInputCheck": True})
    assert "QLinearWhere" in {node.op_type for node in onnx.load(path).graph.node}
    feed = samples(path, count=4)
    expected, actual = run_file(path, feed), CpuModel.exact(with_float_operators(Source.open(path))).run(feed)
    np.testing.assert_array_equal(actual["best"], expected["best"])
    assert relative_l2(actual["y"], expected["y"]) < 0.01
    assert_all_float(repaired(path)[0])


def test_weights_stay_lazy_and_readers_share_one_clip():
    model, _ = repaired(static(every_layer, "q.onnx"))
    convolutions = [node for node in model.graph if op_of(node) == "Conv"]
    assert {type(node.inputs[1].const_value).__name__ for node in convolutions} == {"LazyTensor"}
    assert all(len(node.outputs[0].uses()) == 1 for node in convolutions)


def test_an_int32_result_that_is_not_rescaled_is_declined():
    text = "g (uint8[2, 4] x) => (int32[2, 3] y) { y = MatMulInteger(x, w) }"
    assert_declined(write("m.onnx", text, w=np.ones((4, 3), np.uint8)), "integer-operators", "int32 result")


def test_a_range_that_is_not_constant_is_declined():
    text = """g (float[2, 4] x, float s) => (float[2, 3] y) {
        q = QuantizeLinear(x, s, z)
        r = QLinearMatMul(q, s, z, w, s, z, s, z)
        y = DequantizeLinear(r, s, z)
    }"""
    path = write("m.onnx", text, w=np.ones((4, 3), np.uint8), z=np.uint8(3))
    assert_declined(path, "float-activations", "not constant")


def test_a_file_in_the_qdq_format_keeps_its_pairs():
    text = "g (float[n, 4] x) => (float[n, 4] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    assert not repaired(write("m.onnx", text, s=f32(0.1), z=np.int8(0)))[1]


def between_q_and_dq(steps, **weights):
    text = f"""g (float[n, 2, 4] x) => (float[a, b, c] y) {{
        q = QuantizeLinear(x, s, z)
        {steps}
        y = DequantizeLinear(m, s, z)
    }}"""
    return write("m.onnx", text, s=f32(0.02), z=np.uint8(100), **weights)


@pytest.mark.parametrize(
    "steps",
    [
        "m = Cast<to = 2>(q)",
        "wide = Cast<to = 6>(q) m = Cast<to = 2>(wide)",
        "c = Cast<to = 2>(q) t = Transpose<perm = [0, 2, 1]>(c) m = MaxPool<kernel_shape = [2]>(t)",
        "m = Pad(q, pads)",
    ],
)
def test_nothing_stays_between_q_and_dq(steps):
    path = between_q_and_dq(steps, pads=i64([0, 0, 1, 0, 0, 2]))
    model = assert_repaired(path, "qdq-pairs", "Cast", x=normal(3, 2, 4))
    for quantize in (node for node in model.graph if op_of(node) == "QuantizeLinear"):
        assert [op_of(node) for node in quantize.outputs[0].consumers()] == ["DequantizeLinear"]
    # A layer that reads the result can still compute in 8 bits.
    assert op_of(model.graph.outputs[0].producer()) == "DequantizeLinear"


def test_a_pad_between_q_and_dq_fills_with_a_float_constant():
    path = between_q_and_dq("m = Pad(q, pads, z)", pads=i64([0, 0, 1, 0, 0, 2]))
    model = assert_repaired(path, "qdq-pairs", None, x=normal(3, 2, 4))
    (pad,) = (node for node in model.graph if op_of(node) == "Pad")
    assert pad.inputs[2].const_value.numpy() == 0


def test_a_cast_that_wraps_is_declined():
    assert_declined(between_q_and_dq("c = Cast<to = 3>(q) m = Cast<to = 2>(c)"), "qdq-pairs", "changes the values")


def test_pytorchs_computed_zero_point_becomes_a_constant():
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        zeros = ConstantOfShape<value = int32[1] {0}>(four)
        z = Cast<to = 6>(zeros)
        b = DequantizeLinear<axis = 0>(bias, s, z)
        y = Add(x, b)
    }"""
    path = write("m.onnx", text, four=i64([4]), bias=np.int32([1, -900, 3, 4]), s=f32([0.1, 0.2, 0.3, 0.4]))
    assert_repaired(path, "qdq-pairs", "ConstantOfShape", x=normal(2, 4))


def test_a_quantized_table_in_a_branch_becomes_a_float_one():
    text = """g (int64[n] ids, bool c) => (float[n, 4] y) {
        y = If(c) <
            then_branch = a () => (float[n, 4] t) { q = Gather(table, ids) t = DequantizeLinear(q, s, z) },
            else_branch = b () => (float[n, 4] e) { e = Gather(other, ids) }
        >
    }"""
    table = np.arange(0, 240, 10, dtype=np.uint8).reshape(6, 4)
    path = write("m.onnx", text, table=table, other=normal(6, 4), s=f32(0.1), z=np.uint8(130))
    assert_repaired(path, "qdq-pairs", "DequantizeLinear", ids=i64([5, 0]), c=np.array(True))
