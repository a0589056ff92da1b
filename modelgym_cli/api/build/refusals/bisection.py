"""Finds the node that a build fails on, by building ever closer guesses at how much of the graph comes before it."""

from collections.abc import Callable
from contextlib import suppress
from difflib import SequenceMatcher
from functools import partial

import onnx_ir as ir

from modelgym_cli.api.build.refusals.trials import OutOfTime, Trials
from modelgym_cli.errors import Refusal
from modelgym_cli.graph.checking import infer_shapes
from modelgym_cli.graph.cloning import clone_model
from modelgym_cli.graph.edits.cutting import set_outputs
from modelgym_cli.graph.edits.reach import drop_unused_inputs, reads_of

# Messages about one fault differ in their names and numbers, but are at least this alike.
_SAME_FAULT = 0.7


def suspects(model: ir.Model, refusal: Refusal, build: Callable[[ir.Model], object], trials: Trials) -> list[ir.Node]:
    """Return the first node with which the graph fails as the whole does, or all that are left when the time is up.

    There are none if the whole graph builds this time.
    """
    infer_shapes(model)
    nodes = list(model.graph)
    passes, fails = 0, len(nodes)
    with suppress(OutOfTime):
        if not trials.refusal_of(partial(build, model)):
            return []
        while fails - passes > 1:
            count = (passes + fails) // 2
            found = trials.refusal_of(partial(_build_first_nodes, model, count, build))
            # A part can fail for a reason of its own, such as an output of a type that only inner tensors may have.
            if found and _is_same_fault(found, refusal):
                fails = count
            else:
                passes = count
    return nodes[passes:fails]


def _is_same_fault(found: Refusal, whole: Refusal) -> bool:
    if found.is_crash or whole.is_crash:
        return found.is_crash
    return SequenceMatcher(None, found.cause, whole.cause, autojunk=False).ratio() >= _SAME_FAULT


def _build_first_nodes(model: ir.Model, count: int, build: Callable[[ir.Model], object]) -> None:
    part = clone_model(model)
    nodes = list(part.graph)
    needed = {*part.graph.outputs, *(value for node in nodes[count:] for value in reads_of(node))}
    ends = [value for node in nodes[:count] for value in node.outputs if value in needed]
    set_outputs(part, [value for value in ends if isinstance(value.type, ir.TensorType)])
    drop_unused_inputs(part.graph)
    if part.graph.inputs:
        build(part)
