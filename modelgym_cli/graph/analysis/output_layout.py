"""Follows an output back through the nodes that only arrange and rescale it, to find its parts and its offset.

    boxes  = Mul(Sigmoid(a), 640)               two parts: one with a gain of 640,
    output = Concat(boxes, Sigmoid(b))          and one of probabilities

One figure for this whole output would not notice if every score were 0. The parts are read from the graph, since
values alone cannot tell a small score from a logit that happens to be near zero.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.weight_layers import WeightLayer, find_weight_layers
from modelgym_cli.graph.editing import MOVES_VALUES, QDQ, constant_array, constant_tensor, input_at, inputs_of, op_of
from modelgym_cli.metrics.expected import Layout, Part
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.feeds import Array

_KEEPS_POSITIONS = QDQ | {"Cast", "Dropout", "Identity"}
_RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Sub"})
# What these make of probabilities is probabilities.
_POOLS = frozenset(
    {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin"}
)
_KEEPS_PROBABILITIES = MOVES_VALUES | QDQ | _POOLS | {"Cast", "Clip", "Compress", "Resize", "TopK"}

# Channels whose gains differ by less than this factor have one scale.
_BAND = 16
# A band with a smaller share of its tensor is a few dead channels, and not a quantity of its own.
_LEAST_BAND_SHARE = 0.02
# A wider layer makes features or classes, whose columns are no separate quantities.
_WIDEST_REGRESSION = 32
_MOST_TENSORS = 256


@dataclass(frozen=True, kw_only=True)
class _Trace:
    """Says of each element of a tensor that it is `origin * gain + offset`. Each array broadcasts to the tensor."""

    origin: Array
    """The index of the tensor that the element comes from."""
    gain: Array
    offset: Array

    def moved(self, shape: Shape, move: Callable[[Array], Array]) -> "_Trace":
        """Return the trace after `move` has rearranged a tensor of this shape."""
        arrays = {
            name: move(np.broadcast_to(array, shape)) if array.ndim else array for name, array in vars(self).items()
        }
        return _Trace(**arrays)


class OutputTracer:
    """Finds the layouts of a model's outputs, given the shapes that the tensors in `needs_shapes` had in a run."""

    def __init__(self, model: ir.Model) -> None:
        self._layers = {layer.node: layer for layer in find_weight_layers(model)}
        self._tensors = {output.name or "": _tensors_behind(output) for output in model.graph.outputs}

    @property
    def needs_shapes(self) -> list[ir.Value]:
        """The tensors whose shapes `layout` needs."""
        return [value for tensors in self._tensors.values() for value in tensors[1:]]

    def origins(self, output: str) -> list[ir.Value]:
        """Return the tensors that an output is put together from."""
        return [value for value in self._tensors[output] if not _arranged_inputs(value.producer())]

    def layout(self, output: str, shapes: Mapping[str, Shape], has_one_scale: bool = False) -> Layout:
        """Return an output's layout. With `has_one_scale`, the last layer's columns are not told apart."""
        origins = self.origins(output)
        if not origins:
            return Layout()
        shape = shapes[output]
        trace = self._trace(self._tensors[output][0], origins, shapes, has_one_scale)
        offset = np.broadcast_to(trace.offset, shape) if trace.offset.any() else None
        parts = []
        for index, origin in enumerate(origins):
            parts += _parts_from(origin, trace.origin == index, trace, shape)
        if len(parts) <= 1:
            return Layout(parts=(Part(is_probability=any(part.is_probability for part in parts)),), offset=offset)
        return Layout(parts=tuple(parts), offset=offset)

    def _trace(
        self, value: ir.Value, origins: list[ir.Value], shapes: Mapping[str, Shape], has_one_scale: bool
    ) -> _Trace:
        node = value.producer()
        inputs = _arranged_inputs(node)
        shape = shapes[value.name or ""]
        if node is None or not inputs:
            layer = self._layers.get(node) if node else None
            return _origin_trace(origins.index(value), layer, len(shape), has_one_scale)
        traces = [self._trace(each, origins, shapes, has_one_scale) for each in inputs]
        input_shapes = [shapes[each.name or ""] for each in inputs]
        if node.op_type == "Concat":
            return _concatenated(traces, input_shapes, node.attributes.get_int("axis", 0))
        if node.op_type == "Transpose":
            return traces[0].moved(input_shapes[0], lambda array: array.transpose(node.attributes.get_ints("perm")))
        if node.op_type in _RESHAPES:
            return traces[0].moved(input_shapes[0], lambda array: array.reshape(shape))
        if node.op_type in _ARITHMETIC:
            return _rescaled(traces[0], node, inputs[0])
        return traces[0]


def _arranged_inputs(node: ir.Node | None) -> list[ir.Value]:
    """Return the tensors that a node only arranges or rescales. A node that computes has none."""
    op = op_of(node)
    if node is None:
        return []
    inputs = inputs_of(node)
    if op == "Concat":
        return inputs
    if op in _KEEPS_POSITIONS or op in _RESHAPES or op == "Transpose":
        return inputs[:1]
    if op in _ARITHMETIC:
        computed = [value for value in inputs if constant_tensor(value) is None]
        if len(computed) == 1 and (op != "Div" or computed[0] is inputs[0]):
            return computed
    return []


def _tensors_behind(output: ir.Value) -> list[ir.Value]:
    """Return the output and each tensor on the way back to its origins, or only the output if they are very many."""
    tensors = [output]
    for value in tensors:
        tensors += _arranged_inputs(value.producer())
        if len(tensors) > _MOST_TENSORS:
            return [output]
    return list(dict.fromkeys(tensors))


def _origin_trace(index: int, layer: WeightLayer | None, rank: int, has_one_scale: bool) -> _Trace:
    """Start a trace. A weight layer's bias is an offset, and the norms of its columns are gains."""
    gain, offset = np.array(1.0), np.array(0.0)
    if layer is not None and layer.weight_slot == 1 and layer.node.op_type != "ConvTranspose":
        along_channels = (-1, *[1] * (rank - 2)) if layer.is_convolution else (-1,)
        bias = constant_array(input_at(layer.node, 2))
        if bias is not None and bias.ndim == 1:
            offset = bias.reshape(along_channels) * layer.node.attributes.get_float("beta", 1.0)
        channels = layer.weight.shape.numpy()[layer.output_axis]
        if channels <= _WIDEST_REGRESSION and not has_one_scale:
            columns = np.moveaxis(layer.weight.numpy(), layer.output_axis, 0).reshape(channels, -1)
            gain = np.linalg.norm(columns, axis=1).reshape(along_channels)
    return _Trace(origin=np.array(index), gain=gain, offset=offset)


def _concatenated(traces: list[_Trace], shapes: list[Shape], axis: int) -> _Trace:
    arrays = {}
    for name in vars(traces[0]):
        pieces = [np.broadcast_to(getattr(trace, name), shape) for trace, shape in zip(traces, shapes, strict=True)]
        arrays[name] = np.concatenate(pieces, axis)
    return _Trace(**arrays)


def _rescaled(trace: _Trace, node: ir.Node, computed: ir.Value) -> _Trace:
    """Return the trace after an Add, Sub, Mul or Div with a constant."""
    is_first = node.inputs[0] is computed
    constant = np.asarray(constant_array(node.inputs[1 if is_first else 0]), np.float64)
    factor, term = np.array(1.0), np.array(0.0)
    with np.errstate(all="ignore"):
        if node.op_type in ("Mul", "Div"):
            factor = constant if node.op_type == "Mul" else 1 / constant
        elif node.op_type == "Sub" and not is_first:
            factor, term = np.array(-1.0), constant
        else:
            term = constant if node.op_type == "Add" else -constant
        # A constant that varies along several axes, such as a detector's grid, is no offset but a position.
        if sum(size > 1 for size in term.shape) > 1:
            term = np.array(0.0)
        gain, offset = trace.gain * factor, trace.offset * factor + term
    return _Trace(origin=trace.origin, gain=_finite(gain), offset=_finite(offset))


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0)


def _parts_from(origin: ir.Value, comes_from_it: Array, trace: _Trace, shape: Shape) -> list[Part]:
    """Split the elements that come from one tensor into bands of like gain."""
    comes_from_it, gain, offset = np.broadcast_arrays(comes_from_it, np.abs(trace.gain), trace.offset)
    if not comes_from_it.any():
        return []
    with np.errstate(all="ignore"):
        bands = np.floor(_finite(np.log(gain[comes_from_it].max() / gain)) / np.log(_BAND)).astype(int)
    counts = np.bincount(bands[comes_from_it])
    is_dead = counts < _LEAST_BAND_SHARE * counts.sum()
    bands = np.where(np.isin(bands, np.flatnonzero(is_dead)), 0, bands)
    parts = []
    for band in np.unique(bands[comes_from_it]).tolist():
        where = comes_from_it & (bands == band)
        is_unscaled = bool((gain[where] == 1).all() and not offset[where].any())
        name = f"the values from '{origin.name}'" + (f" at 1/{_BAND**band} of its scale" if band else "")
        parts.append(
            Part(
                name=name,
                where=np.broadcast_to(where, shape),
                is_probability=is_unscaled and _may_all_be_near_zero(origin),
            )
        )
    return parts


def _may_all_be_near_zero(value: ir.Value) -> bool:
    """Return whether a tensor holds a Sigmoid's probabilities, or a Softmax's for only some of the classes."""
    is_selection = op_of(value.producer()) in ("Gather", "Slice", "Split")
    return is_made_by(value, "Sigmoid") or (is_selection and is_made_by(value, "Softmax"))


def is_made_by(value: ir.Value, activation: str) -> bool:
    """Return whether a tensor holds the probabilities that a Sigmoid or a Softmax gave, or some of them."""
    node = value.producer()
    op = op_of(node)
    if node is None or op == activation:
        return node is not None
    if op == "If":
        return all(is_made_by(result, activation) for result in branch_results(node, value))
    if op in ("Concat", "Mul"):
        return all(is_made_by(each, activation) for each in inputs_of(node))
    is_index = op in ("MaxPool", "TopK") and value.index() == 1
    return op in _KEEPS_PROBABILITIES and not is_index and is_made_by(inputs_of(node)[0], activation)


def branch_results(node: ir.Node, output: ir.Value) -> list[ir.Value]:
    """Return what each branch of an If gives for one of its outputs."""
    return [attribute.as_graph().outputs[output.index() or 0] for attribute in node.attributes.values()]
