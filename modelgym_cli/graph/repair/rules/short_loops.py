"""Unrolls a short Loop that TensorRT cannot take, if its number of trips is the same in every run.

before:  state, scanned = Loop<body>(2, true, first)
after:   second, a = body(0, first)     state, b = body(1, second)     scanned = stack(a, b)

TensorRT's own loops hold no sequence, and no tensor whose shape changes from trip to trip.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import READS_SHAPE_ONLY, input_at, inputs_of, op_of, tensors_of
from modelgym_cli.graph.repair.known import known_to
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer
from modelgym_cli.graph.repair.rules.sequences import stack, tensors_in
from modelgym_cli.graph.repair.subgraphs import copy_out, is_copied, mark_copied

_MOST_TRIPS = 256
_MOST_NODES = 20_000
# The inputs whose values decide the shape of an operator's result.
_SHAPE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Slice": (1, 2),
    "Tile": (1,),
    "TopK": (1,),
}


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    if is_copied(node) or not _needs_unrolling(node):
        return None
    replacement: list[ir.Value | None] = []
    for old, new in zip(node.outputs, _unroll(node, writer), strict=False):
        # A sequence is handed over here, since it cannot pass through an Identity before opset 14.
        is_inner_sequence = isinstance(old.type, ir.SequenceType) and not old.is_graph_output()
        if is_inner_sequence:
            old.replace_all_uses_with(new)
        replacement.append(None if is_inner_sequence else new)
    mark_copied(_body(node))
    return replacement


def _body(loop: ir.Node) -> ir.Graph:
    return loop.attributes["body"].as_graph()


def _needs_unrolling(loop: ir.Node) -> bool:
    body = _body(loop)
    trip, condition, *states = body.inputs
    tensors = [value for node in (loop, *body.all_nodes()) for value in tensors_of(node)]
    if any(isinstance(value.type, ir.SequenceType) for value in tensors):
        return True
    # TensorRT's parser defines a body's first two inputs only if the Loop is given its own.
    if any(input_at(loop, index) is None and value.uses() for index, value in enumerate((trip, condition))):
        return True
    return _shapes_depend_on(trip, body) or any(map(_grows, states, body.outputs[1:]))


def _shapes_depend_on(trip: ir.Value, body: ir.Graph) -> bool:
    varying = {trip}
    for node in body.all_nodes():
        if any(input_at(node, index) in varying for index in _SHAPE_INPUTS.get(op_of(node), ())):
            return True
        if op_of(node) not in READS_SHAPE_ONLY and not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    return False


def _grows(state: ir.Value, result: ir.Value) -> bool:
    """Return whether a trip's result is its state with something appended."""
    while (node := result.producer()) is not None and op_of(node) in ("Cast", "Identity"):
        result = inputs_of(node)[0]
    return node is not None and op_of(node) == "Concat" and state in node.inputs


def _unroll(loop: ir.Node, writer: Writer) -> list[ir.Value]:
    """Write the loop's trips before it, and return its results."""
    body, limit = _body(loop), _trip_limit(loop, writer)
    most = min(_MOST_TRIPS, _MOST_NODES // max(1, len(list(body.all_nodes()))))
    true = writer.constant(np.array(True))
    condition, states = input_at(loop, 1), [value for value in loop.inputs[2:] if value is not None]
    scans: list[list[ir.Value]] = []
    while (limit is None or len(scans) < limit) and _goes_on(condition, writer):
        if len(scans) == most:
            raise Declined(f"it makes more than {most} trips")
        trip = writer.constant(np.array(len(scans), np.int64))
        # ONNX Runtime stops when the body says so, even if the Loop was given no condition to start with.
        condition, *results = _copy_body(loop, writer, [trip, true, *states])
        scans.append(results[len(states) :])
        states = results[: len(states)]
    if not scans and len(loop.outputs) > len(states):
        raise Declined("it makes no trip, so its scan outputs have no shape")
    return [*states, *(stack(writer, list(column), 0) for column in zip(*scans, strict=True))]


def _trip_limit(loop: ir.Node, writer: Writer) -> int | None:
    count = input_at(loop, 0)
    if count is None:
        return None
    if (producer := count.producer()) is not None and op_of(producer) == "SequenceLength":
        return len(tensors_in(inputs_of(producer)[0], writer))
    stated = known_to(writer).integers(count)
    if stated is None:
        raise Declined("its trip count is not constant")
    return stated[0]


def _goes_on(condition: ir.Value | None, writer: Writer) -> bool:
    stated = [1] if condition is None else known_to(writer).integers(condition)
    if stated is None:
        raise Declined("when it stops depends on the data")
    return bool(stated[0])


def _copy_body(loop: ir.Node, writer: Writer, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """Write one trip before the loop, with the loops in it unrolled too, and return the body's outputs."""
    results, nodes = copy_out(_body(loop), loop, writer, arguments)
    unrolled = {}
    for node in nodes:
        if op_of(node) == "Loop" and _needs_unrolling(node):
            for old, new in zip(node.outputs, _unroll(node, Writer(writer.editor, node)), strict=False):
                old.replace_all_uses_with(new)
                unrolled[old] = new
    return [unrolled.get(value, value) for value in results]


RULE = Rule(name="short-loops", operators=frozenset({"Loop"}), rewrite=_rewrite, needs_shapes=True)
