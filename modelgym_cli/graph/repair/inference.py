"""Finds the types and shapes that a file lacks, since ONNX cannot infer any past an operator that it does not know."""

from collections import deque

import onnx_ir as ir

from modelgym_cli.graph.checking import infer_shapes
from modelgym_cli.graph.editing import inputs_of
from modelgym_cli.graph.repair.rule import Declined, Writer


def float_type_of(value: ir.Value) -> ir.DataType:
    """Return the type of a float tensor. If the file gives none, it is that of the nearest float that leads to it."""
    pending, seen = deque([value]), {value}
    while pending:
        each = pending.popleft()
        if each.dtype is not None and each.dtype.is_floating_point():
            return each.dtype
        if each.dtype is None and (node := each.producer()) is not None:
            earlier = [source for source in inputs_of(node) if source not in seen]
            seen.update(earlier)
            pending += earlier
    raise Declined(f"the type of '{value.name}' is not known")


def shape_of(value: ir.Value, writer: Writer) -> ir.Shape | None:
    """Return a tensor's shape, which may be known only now that the nodes before it have been repaired."""
    if value.shape is None:
        infer_shapes(writer.editor.model)
    return value.shape


def rank_of(value: ir.Value, writer: Writer) -> int:
    """Return a tensor's rank, or decline."""
    shape = shape_of(value, writer)
    if shape is None:
        raise Declined(f"the rank of '{value.name}' is not known")
    return len(shape)


def fixed_size(value: ir.Value, axis: int, writer: Writer) -> int | None:
    """Return the size of a tensor's axis, if it is known and the same in every run."""
    shape = shape_of(value, writer)
    size = shape[axis] if shape else None
    return size if isinstance(size, int) else None
