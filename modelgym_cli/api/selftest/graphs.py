"""The self-test's seeded models, written as exporters write them so that the speed rewrites find their patterns.

Each has a layer that sums over at least 1,024 values, since some wrong kernels are right at smaller depths. The
ranges of shapes are narrow, since TensorRT-RTX compiles kernels for each shape that a check runs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
from numpy.typing import ArrayLike

from modelgym_cli.settings.precision import Precision
from modelgym_cli.settings.shapes import AxisRange, ShapeSettings
from modelgym_cli.tensors.feeds import Array

_WIDTH = 256
_DEPTH = 1024
_HEADS = 4
_HEAD_SIZE = _WIDTH // _HEADS
_POSITIONS = 64
# Odd, and wide enough for the rewrite that aligns a vocabulary.
_VOCABULARY = 2051
_TEXTS = "int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask"


class _Writer:
    """Collects nodes in ONNX's text syntax, and the weights that they read. Each layer returns its output's name."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._nodes: list[str] = []
        self._weights: list[onnx.TensorProto] = []

    def op(self, operator: str, *inputs: str, name: str | None = None) -> str:
        name = name or f"{operator.partition('<')[0].lower()}_{len(self._nodes)}"
        self._nodes.append(f"[{name}_node] {name} = {operator}({', '.join(inputs)})")
        return name

    def constant(self, values: ArrayLike) -> str:
        array = np.asarray(values)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self._weights.append(onnx.numpy_helper.from_array(array, f"weight_{len(self._weights)}"))
        return self._weights[-1].name

    def normal(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> Array:
        return mean + scale * self._rng.standard_normal(shape, np.float32)

    def weight(self, *shape: int, scale: float = 0.1, mean: float = 0.0) -> str:
        return self.constant(self.normal(*shape, scale=scale, mean=mean))

    def linear(self, x: str, inputs: int = _WIDTH, outputs: int = _WIDTH) -> str:
        product = self.op("MatMul", x, self.weight(inputs, outputs, scale=inputs**-0.5))
        return self.op("Add", product, self.weight(outputs))

    def layer_norm(self, x: str, name: str | None = None) -> str:
        return self.op("LayerNormalization", x, self.weight(_WIDTH, mean=1), self.weight(_WIDTH), name=name)

    def rms_norm(self, x: str) -> str:
        mean_square = self.op("ReduceMean<axes = [-1]>", self.op("Pow", x, self.constant(2.0)))
        root = self.op("Sqrt", self.op("Add", mean_square, self.constant(1e-6)))
        return self.op("Mul", self.op("Div", x, root), self.weight(_WIDTH, mean=1))

    def gelu(self, x: str) -> str:
        erf = self.op("Erf", self.op("Div", x, self.constant(2**0.5)))
        return self.op("Mul", self.op("Mul", x, self.constant(0.5)), self.op("Add", erf, self.constant(1.0)))

    def length(self, x: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), self.constant(axis))

    def count(self, start: str, end: str) -> str:
        return self.op("Range", start, end, self.constant(1))

    def embed(self, table: Array, positions: str) -> str:
        words = self.op("Gather", self.constant(table), "input_ids")
        return self.op("Add", words, self.op("Gather", self.weight(_POSITIONS, _WIDTH, scale=0.3), positions))

    def real_keys(self) -> str:
        return self.op("Cast<to = 9>", self.op("Unsqueeze", "attention_mask", self.constant([1, 2])))

    def _reshape_tokens(self, x: str, *sizes: int) -> str:
        return self.op("Reshape", x, self.op("Concat<axis = 0>", self.op("Shape", "input_ids"), self.constant(sizes)))

    def heads(self, x: str) -> str:
        return self.op("Transpose<perm = [0, 2, 1, 3]>", self._reshape_tokens(self.linear(x), _HEADS, _HEAD_SIZE))

    def attention(self, queries: str, keys: str, values: str, is_seen: str) -> str:
        mask = self.op("Where", is_seen, self.constant(0.0), self.constant(np.finfo(np.float32).min))
        scores = self.op("MatMul", queries, self.op("Transpose<perm = [0, 1, 3, 2]>", keys))
        scores = self.op("Add", self.op("Mul", scores, self.constant(_HEAD_SIZE**-0.5)), mask)
        mixed = self.op("MatMul", self.op("Softmax", scores), values)
        return self.linear(self._reshape_tokens(self.op("Transpose<perm = [0, 2, 1, 3]>", mixed), _WIDTH))

    def convolution(self, x: str, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> str:
        """Add a convolution and a frozen batch norm."""
        kernel = self.weight(outputs, inputs, size, size, scale=(inputs * size**2) ** -0.5)
        y = self.op(f"Conv<kernel_shape = {[size] * 2}, strides = {[stride] * 2}, pads = {[size // 2] * 4}>", x, kernel)
        return self.op("Add", self.op("Mul", y, self.weight(1, outputs, 1, 1, mean=1)), self.weight(1, outputs, 1, 1))

    def model(self, inputs: str, outputs: str) -> onnx.ModelProto:
        graph = f"seeded ({inputs}) => ({outputs}) {{ {' '.join(self._nodes)} }}"
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 17]> {graph}')
        model.graph.initializer.extend(self._weights)
        return model


def _bert_layer(g: _Writer) -> str:
    positions = g.count(g.constant(0), g.length("input_ids", 1))
    x = g.layer_norm(g.embed(g.normal(_VOCABULARY, _WIDTH), positions))
    x = g.layer_norm(g.op("Add", x, g.attention(g.heads(x), g.heads(x), g.heads(x), g.real_keys())))
    hidden = g.gelu(g.linear(x, outputs=_DEPTH))
    return g.layer_norm(g.op("Add", x, g.linear(hidden, inputs=_DEPTH)), name="last_hidden_state")


def _encoder(seed: int) -> onnx.ModelProto:
    g = _Writer(seed)
    return g.model(_TEXTS, f"float[batch, sequence, {_WIDTH}] {_bert_layer(g)}")


def _pooled_encoder(seed: int) -> onnx.ModelProto:
    g = _Writer(seed)
    is_real = g.op("Unsqueeze", g.op("Cast<to = 1>", "attention_mask"), g.constant([2]))
    total = g.op("ReduceSum<keepdims = 0>", g.op("Mul", _bert_layer(g), is_real), g.constant([1]))
    g.op("Div", total, g.op("ReduceSum<keepdims = 0>", is_real, g.constant([1])), name="embedding")
    return g.model(_TEXTS, f"float[batch, {_WIDTH}] embedding")


def _decoder(seed: int) -> onnx.ModelProto:
    """Return one layer with a cache, RMSNorm and SwiGLU.

    The head has the embedding's weights, so the token that was read wins by far, and rounding changes no answer.
    """
    g = _Writer(seed)
    table = g.normal(_VOCABULARY, _WIDTH)
    total = g.length("attention_mask", 1)
    positions = g.count(g.length("past_key", 2), total)
    is_earlier = g.op("LessOrEqual", g.count(g.constant(0), total), g.op("Unsqueeze", positions, g.constant([1])))
    x = g.embed(table, positions)

    normed = g.rms_norm(x)
    keys = g.op("Concat<axis = 2>", "past_key", g.heads(normed), name="present_key")
    values = g.op("Concat<axis = 2>", "past_value", g.heads(normed), name="present_value")
    x = g.op("Add", x, g.attention(g.heads(normed), keys, values, g.op("And", g.real_keys(), is_earlier)))

    normed = g.rms_norm(x)
    gate = g.linear(normed, outputs=_DEPTH)
    hidden = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), g.linear(normed, outputs=_DEPTH))
    x = g.op("Add", x, g.linear(hidden, inputs=_DEPTH))
    g.op("MatMul", g.rms_norm(x), g.constant(table.T * _WIDTH**-0.5), name="logits")

    both = '"past_sequence + sequence"'
    past, present = (f"float[batch, {_HEADS}, {tokens}, {_HEAD_SIZE}]" for tokens in ("past_sequence", both))
    return g.model(
        f"int64[batch, sequence] input_ids, int64[batch, {both}] attention_mask, {past} past_key, {past} past_value",
        f"float[batch, sequence, {_VOCABULARY}] logits, {present} present_key, {present} present_value",
    )


def _resnet(seed: int) -> onnx.ModelProto:
    """Return a stem and one residual block. The output is not pooled, since that would average errors away."""
    g = _Writer(seed)
    x = g.op("Relu", g.convolution("image", 3, 64, size=7, stride=2))
    x = g.op("MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>", x)
    x = g.op("Relu", g.convolution(x, 64, 128, stride=2))
    block = g.convolution(g.op("Relu", g.convolution(x, 128, 128)), 128, 128)
    g.op("Relu", g.op("Add", block, x), name="features")
    return g.model("float[batch, 3, 64, 64] image", "float[batch, 128, 8, 8] features")


@dataclass(frozen=True, kw_only=True)
class SeededGraph:
    """A model, with the shapes and the precisions that it is built for."""

    make: Callable[[int], onnx.ModelProto]
    """Returns the model for a seed."""
    shapes: ShapeSettings
    precisions: tuple[Precision, ...] = (Precision.FP32, Precision.FP16, Precision.BF16, Precision.INT8, Precision.FP8)
    has_convolutions: bool = False


# The slowest come first, so that no worker is left with a long job at the end.
GRAPHS = {
    "packed": SeededGraph(
        make=_pooled_encoder,
        shapes=ShapeSettings(opt_batch=2, max_batch=2, seq_len=_POSITIONS, pins=[{"batch": 2}], pack=True),
        # A packed graph cannot be calibrated.
        precisions=(Precision.FP32, Precision.FP16, Precision.BF16),
    ),
    "decoder": SeededGraph(
        make=_decoder,
        shapes=ShapeSettings(min_batch=2, max_batch=2, seq_len=16, dims={"past_sequence": AxisRange(0, 16, 16)}),
    ),
    "encoder": SeededGraph(make=_encoder, shapes=ShapeSettings(opt_batch=2, max_batch=2, seq_len=_POSITIONS)),
    "convolutional": SeededGraph(make=_resnet, shapes=ShapeSettings(opt_batch=2, max_batch=2), has_convolutions=True),
}
