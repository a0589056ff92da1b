"""Advice for a profile that fails in a branch which an input chooses, such as that for another sample rate."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from modelgym_cli.errors import InputError, listing
from modelgym_cli.graph.editing import inputs_of
from modelgym_cli.graph.edits.reach import following
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.builder.failures import ImpossibleProfileError


@contextmanager
def offering_to_freeze(source: Source, compiled: ir.Graph) -> Iterator[None]:
    """Add --freeze to the advice on an impossible profile, if an input that decides an If may be the cause."""
    try:
        yield
    except ImpossibleProfileError as error:
        switches = [name for name in _switches(source) if _may_cause(name, error, compiled)]
        if not switches:
            raise
        flags = shlex.join(word for name in switches for word in ("--freeze", f"{name}=VALUE"))
        raise InputError(
            error.message,
            f"Both branches of an If must take the shapes, whatever the value of {listing(switches)}. "
            f"Add {flags} to keep one branch. Or: {error.hint}",
        ) from None


def is_setting(spec: TensorSpec) -> bool:
    """Return whether an input is one integer or bool."""
    return not spec.is_float and spec.dtype != "str" and spec.shape is not None and set(spec.shape) <= {1}


def _may_cause(name: str, error: InputError, graph: ir.Graph) -> bool:
    """Return False if the error blames a node of the main graph that this input does not reach."""
    reached = following(graph, (value for value in graph.inputs if value.name == name))
    return not any(f"Layer {node.name}: " in error.message and reached.isdisjoint(node.outputs) for node in graph)


def _switches(source: Source) -> list[str]:
    """Return the settings that decide an If of the main graph with no help from other inputs."""
    graph = source.model.graph
    names = {spec.name for spec in source.signature.inputs if is_setting(spec)}
    from_data = following(graph, (value for value in graph.inputs if value.name not in names))
    conditions = {inputs_of(node)[0] for node in graph if node.op_type == "If"} - from_data
    return [value.name for value in graph.inputs if value.name in names and conditions & following(graph, [value])]
