"""Replaces a sequence of known length by its tensors.

before:  parts = SplitToSequence(x)     y = ConcatFromSequence(SequenceInsert(parts, z))     w = SequenceAt(parts, 1)
after:   a, b = Split(x)                y = Concat(a, b, z)                                  w = b
"""

import onnx_ir as ir

from modelgym_cli.graph.editing import input_at, inputs_of, op_of
from modelgym_cli.graph.repair.known import Known, known_to
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

_EDITS = ("Identity", "SequenceErase", "SequenceInsert")


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    tensors = tensors_in(inputs_of(node)[0], writer)
    if op_of(node) == "SequenceLength":
        return [writer.add("Identity", len(tensors))]
    if not tensors:
        raise Declined("its sequence is empty")
    if op_of(node) == "ConcatFromSequence":
        axis = node.attributes.get_int("axis", 0)
        is_stack = node.attributes.get_int("new_axis", 0)
        return [stack(writer, tensors, axis) if is_stack else writer.add("Concat", *tensors, axis=axis)]
    known = known_to(writer)
    if known.integers(node.inputs[1]) is not None:
        return [writer.add("Identity", tensors[_position(node, 1, writer, len(tensors))])]
    if not _have_one_shape(inputs_of(node)[0], tensors, known):
        raise Declined("its position is not constant, and the tensors may differ in shape")
    return [writer.add("Gather", stack(writer, tensors, 0), node.inputs[1])]


def _have_one_shape(sequence: ir.Value, tensors: list[ir.Value], known: Known) -> bool:
    node = sequence.producer()
    if node is None or op_of(node) != "SplitToSequence":
        return all(known.is_same_shape(tensors[0], each) for each in tensors[1:])
    lengths = [1] if input_at(node, 1) is None else known.integers(node.inputs[1])
    size = known.sizes(inputs_of(node)[0])[node.attributes.get_int("axis", 0)]
    return lengths is not None and len(set(lengths)) == 1 and lengths[0] * len(tensors) == size


def stack(writer: Writer, tensors: list[ir.Value], axis: int) -> ir.Value:
    """Join tensors along a new axis."""
    return writer.add("Concat", *(writer.add("Unsqueeze", each, [axis]) for each in tensors), axis=axis)


def tensors_in(sequence: ir.Value, writer: Writer) -> list[ir.Value]:
    """Return the tensors that a sequence holds, or decline if that depends on the run."""
    edits = []
    while (node := sequence.producer()) is not None and op_of(node) in _EDITS:
        edits.append(node)
        sequence = inputs_of(node)[0]
    if node is None or op_of(node) not in ("SequenceConstruct", "SequenceEmpty", "SplitToSequence"):
        raise Declined(f"its sequence comes from {op_of(node) or 'an input'}, so its length is not known")
    written = known_to(writer).sequences
    if op_of(node) == "SplitToSequence" and sequence not in written:
        written[sequence] = _split(node, Writer(writer.editor, node))
    tensors = list(written.get(sequence, inputs_of(node)))
    for edit in reversed(edits):
        if op_of(edit) == "SequenceInsert":
            position = len(tensors) if input_at(edit, 2) is None else _position(edit, 2, writer, len(tensors))
            tensors.insert(position, inputs_of(edit)[1])
        elif op_of(edit) == "SequenceErase":
            del tensors[_position(edit, 1, writer, len(tensors))]
    return tensors


def _position(node: ir.Node, index: int, writer: Writer, length: int) -> int:
    """Read the position at which a node works, which is the last unless it is given."""
    stated = [-1] if input_at(node, index) is None else known_to(writer).integers(node.inputs[index])
    if stated is None:
        raise Declined(f"the position of {op_of(node)} '{node.name}' is not constant")
    if not -length <= stated[0] < length + (op_of(node) == "SequenceInsert"):
        raise Declined(f"{op_of(node)} '{node.name}' is at position {stated[0]} of a sequence of {length}")
    return stated[0]


def _split(node: ir.Node, writer: Writer) -> list[ir.Value]:
    known, data, split = known_to(writer), inputs_of(node)[0], input_at(node, 1)
    axis = node.attributes.get_int("axis", 0)
    if split is not None and known.rank(split) == 1:
        if not (count := known.sizes(split)[0]):
            raise Declined("the number of its sequence's parts is not fixed")
        lengths = known.integers(split) or writer.add("Cast", split, to=ir.DataType.INT64)
        return list(writer.add_several("Split", count, data, lengths, axis=axis))
    size, step = known.sizes(data)[axis], [1] if split is None else known.integers(split)
    if not size or not step or step[0] < 1:
        raise Declined("the number of its sequence's parts is not fixed")
    lengths = [min(step[0], size - start) for start in range(0, size, step[0])]
    parts = writer.add_several("Split", len(lengths), data, lengths, axis=axis)
    if split is None and not node.attributes.get_int("keepdims", 1):
        return [writer.add("Squeeze", part, [axis]) for part in parts]
    return list(parts)


RULE = Rule(
    name="sequences",
    operators=frozenset({"ConcatFromSequence", "SequenceAt", "SequenceLength"}),
    rewrite=_rewrite,
    needs_shapes=True,
)
