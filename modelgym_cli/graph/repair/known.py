"""Tells repair rules which sizes and values are the same in every run."""

import math
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.shape_inference import SymbolicShapes
from modelgym_cli.graph.editing import CONTROL_FLOW, READS_SHAPE_ONLY, all_values, inputs_of, op_of
from modelgym_cli.graph.randomness import random_nodes
from modelgym_cli.graph.repair.rule import Declined, Writer
from modelgym_cli.tensors.feeds import Array

# None stands for a size that is not known until a run.
Sizes = tuple[int | None, ...]
# The most elements that a rule may give one tensor of its own making: 256 MB in fp32.
MOST_ELEMENTS = 2**26
# Where an axis of its input is dynamic, so is that of such an operator's result.
_SIZE_FOLLOWS_INPUT = frozenset({"AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool", "Pad"})


class Known:
    """The static sizes and constant expressions of a model, in every scope.

    Sizes are worked out from the inputs. The file's declared ones fill the gaps, unless they are stale.
    """

    def __init__(self, model: ir.Model, opset: int) -> None:
        self.sequences: dict[ir.Value, list[ir.Value]] = {}
        """The tensors that have been written for each split sequence, which all its readers share."""
        self._opset = opset
        self._random = set(random_nodes(model))
        self._shapes = SymbolicShapes(model)
        for graph in model.graph.subgraphs():
            for node in graph:
                self._shapes.infer(node)
        # A tensor that takes another's place takes its name too.
        self._dims = {(value.graph, value.name): self._shapes.dims(value) for value in all_values(model)}
        self._has_stale_sizes = _declares_stale_sizes(model, self._shapes)

    def sizes(self, value: ir.Value) -> Sizes:
        """Return a tensor's shape, or decline if not even its rank is known."""
        declared = value.shape
        if declared is not None and self._has_stale_sizes and value.const_value is None:
            declared = ir.Shape([None] * len(declared))
        shapes = [dims for dims in (self._dims.get((value.graph, value.name)), declared) if dims is not None]
        if not shapes:
            raise Declined(f"the rank of '{value.name}' is not known")
        axes = zip(*shapes, strict=False)
        return tuple(next((size for size in axis if isinstance(size, int) and size >= 0), None) for axis in axes)

    def rank(self, value: ir.Value) -> int:
        """Return a tensor's rank, or decline if it is not known."""
        return len(self.sizes(value))

    def is_same_size(self, one: ir.Value, other: ir.Value, axis: int) -> bool:
        """Return whether two tensors have the same size on this axis in every run."""
        first, second = (self._dims.get((value.graph, value.name)) for value in (one, other))
        if first is not None and second is not None and first[axis] == second[axis]:
            return True
        return self.sizes(one)[axis] is not None and self.sizes(one)[axis] == self.sizes(other)[axis]

    def is_same_shape(self, one: ir.Value, other: ir.Value) -> bool:
        """Return whether two tensors have the same shape in every run."""
        rank = self.rank(one)
        return rank == self.rank(other) and all(self.is_same_size(one, other, axis) for axis in range(rank))

    def is_size_of(self, shape: ir.Value, position: int, value: ir.Value, axis: int) -> bool:
        """Return whether an entry of a shape is the size of a tensor's axis in every run."""
        entries, dims = self._shapes.entries(shape), self._dims.get((value.graph, value.name))
        if entries is not None and dims is not None and entries[position] == dims[axis]:
            return True
        size = self.entry(shape, position)
        return size is not None and size == self.sizes(value)[axis]

    def entry(self, shape: ir.Value, position: int) -> int | None:
        """Return an entry of a shape if it is static, though the others may not be."""
        entries = self.integers(shape) or self._shapes.entries(shape)
        size = None if entries is None else entries[position]
        return size if isinstance(size, int) else None

    def integers(self, value: ir.Value | None) -> list[int] | None:
        """Return what `array` does, as a flat list."""
        array = self.array(value)
        return None if array is None else [int(each) for each in array.ravel()]

    def array(self, value: ir.Value | None) -> Array | None:
        """Work out a tensor that depends only on constants and static sizes. Return None for any other."""
        if value is None:
            return None
        arrays: dict[ir.Value, Array] = {}
        pending = [value]
        while pending:
            current = pending.pop()
            if current in arrays:
                continue
            if (stated := self._stated(current)) is not None:
                arrays[current] = stated
                continue
            node = current.producer()
            if node is None or not self._can_run(node):
                return None
            if missing := [each for each in inputs_of(node) if each not in arrays]:
                pending += [current, *missing]
            elif (results := self._run(node, arrays)) is not None:
                arrays.update(zip(node.outputs, results, strict=False))
            else:
                return None
        return arrays[value]

    def _stated(self, value: ir.Value) -> Array | None:
        """Return a constant's data, or the static sizes that a tensor holds."""
        if value.const_value is not None:
            return value.const_value.numpy()
        entries = self._shapes.integers(value)
        if entries is not None and value.dtype is not None:
            return np.array(entries if self._shapes.dims(value) else entries[0], value.dtype.numpy())
        node = value.producer()
        if node is None or op_of(node) not in READS_SHAPE_ONLY or inputs_of(node)[0].shape is None:
            return None
        sizes = self.sizes(inputs_of(node)[0])[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
        if None in sizes:
            return None
        return np.array(sizes if op_of(node) == "Shape" else least_elements(sizes), np.int64)

    def _can_run(self, node: ir.Node) -> bool:
        if node.domain or node in self._random or op_of(node) in CONTROL_FLOW or op_of(node).startswith("Random"):
            return False
        return all(value.shape is None or least_elements(self.sizes(value)) <= MOST_ELEMENTS for value in node.outputs)

    def _run(self, node: ir.Node, arrays: dict[ir.Value, Array]) -> list[Array] | None:
        from onnx.reference import ReferenceEvaluator

        feed = {value.name or "": arrays[value] for value in inputs_of(node)}
        try:
            results = ReferenceEvaluator(ir.to_proto(node), opsets={"": self._opset}).run(None, feed)
        except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
            # A node that fails on its constants may lie in a branch that is never taken.
            return None
        return [np.asarray(each) for each in results] if not any(isinstance(each, list) for each in results) else None


def _declares_stale_sizes(model: ir.Model, shapes: SymbolicShapes) -> bool:
    """Return whether the file gives a fixed size to an axis that follows one of its inputs' dynamic axes.

    That is so when a static export's inputs were made dynamic by hand. Its other tensors still have the old sizes.
    """
    dynamic = {size for value in model.graph.inputs for size in shapes.dims(value) or () if not isinstance(size, int)}
    for node in model.graph:
        read = shapes.dims(node.inputs[0]) if op_of(node) in _SIZE_FOLLOWS_INPUT else None
        for value in node.outputs:
            for axis, (declared, size) in enumerate(zip(value.shape or (), shapes.dims(value) or (), strict=False)):
                follows_input = size in dynamic or (read is not None and read[axis] in dynamic)
                if follows_input and isinstance(declared, int) and not isinstance(size, int):
                    return True
    return False


_BY_EDITOR: WeakKeyDictionary[object, Known] = WeakKeyDictionary()


def known_to(writer: Writer) -> Known:
    """Return what is known of the writer's model. It is worked out once for each rule that asks."""
    if writer.editor not in _BY_EDITOR:
        _BY_EDITOR[writer.editor] = Known(writer.editor.model, writer.opset)
    return _BY_EDITOR[writer.editor]


def least_elements(sizes: Sizes) -> int:
    """Count a shape's elements, with 1 for each size that is not known."""
    return math.prod(1 if size is None else size for size in sizes)


def folded(writer: Writer, value: ir.Value) -> ir.Value:
    """Return a constant in the tensor's place if it is the same in every run, or else the tensor."""
    array = known_to(writer).array(value)
    return value if array is None else writer.constant(array)


def size_of(writer: Writer, value: ir.Value, axis: int) -> ir.Value:
    """Return the size of one axis as an int64 scalar, which is a constant if the axis is static."""
    size = known_to(writer).sizes(value)[axis]
    if size is None:
        return writer.add("Gather", writer.add("Shape", value), axis)
    return writer.constant(np.array(size, np.int64))


def entry_of(writer: Writer, shape: ir.Value, position: int) -> ir.Value:
    """Return one entry of a shape as a scalar, which is a constant if it is static."""
    size = known_to(writer).entry(shape, position)
    return writer.add("Gather", shape, position) if size is None else writer.constant(np.array(size, np.int64))


def vector_of(writer: Writer, *sizes: ir.Value | int) -> ir.Value:
    """Join int64 scalars into a vector, such as a shape."""
    return folded(writer, writer.add("Concat", *(writer.add("Reshape", size, [1]) for size in sizes), axis=0))


def reduce(writer: Writer, op: str, value: ir.Value, axis: int) -> ir.Value:
    """Reduce one axis away, in the form that the model's opset has for the operator."""
    if op == "ReduceSum" or writer.opset >= 18:
        return writer.add(op, value, [axis], keepdims=0)
    return writer.add(op, value, axes=[axis], keepdims=0)
