"""Puts the parser's and the builder's failures in terms of the user's model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modelgym_cli.errors import InputError, MgymError, ToolError, UnavailableError, listing
from modelgym_cli.trt.log import Transcript
from modelgym_cli.trt.sdk import Sdk

# TensorRT only warns of this, and then builds an engine that fails at those shapes.
_IMPOSSIBLE_PROFILE = re.compile(r"k(MIN|OPT|MAX) values .*not self-consistent|profile.*violates|reshape .*volume")
_DATA_DEPENDENT = "the operator's output is data-dependent"
# What stands around a node's name in a log message.
_NAME_SEPARATOR = re.compile(r"[\s,\[\]{}()'\"]+|\.\.\.|:(?=\s|$)")
_CPP_CONTEXT = re.compile(r"^.*Assertion failed: .*?(&& \"|: (?=[A-Z]))| In \w+ at \S+:\d+")
_NARROW_THE_RANGE = "Narrow the range with --seq-len, --max-batch or --dim to shapes that the model takes."


@dataclass(frozen=True, kw_only=True)
class _KnownFailure:
    pattern: str
    """What TensorRT says."""
    cause: str
    hint: str
    error_type: type[MgymError] = ToolError


# The first match counts.
_KNOWN_FAILURES = (
    _KnownFailure(
        pattern=r"plugin.*not (be )?found|no importer|getPluginCreator|Op type .* is not supported",
        cause="It has no such operator, and no plugin supplies one.",
        hint="Load a plugin with --plugin LIB.so, or export the model without this operator.",
    ),
    _KnownFailure(
        pattern=r"out ?of ?memory|bad_alloc",
        cause="Memory ran out.",
        hint="Free some, or lower --max-batch, --seq-len or --workspace-gb.",
        error_type=UnavailableError,
    ),
    _KnownFailure(
        pattern=r"insufficient (workspace|memory)|workspace limit",
        cause="The workspace is too small.",
        hint="Raise --workspace-gb.",
    ),
    _KnownFailure(
        pattern=r"\bDLA\b",
        cause="DLA cannot run it.",
        hint="Add --gpu-fallback, and give one exact shape with --batch-size or --shapes.",
    ),
    _KnownFailure(
        pattern=r"must be an initializer|is_weights|must be (a )?(build.time )?constant",
        cause="TensorRT needs one of its inputs to be a constant.",
        hint="Make that input a constant in the model, and export it again.",
    ),
    _KnownFailure(
        pattern=r"uint8",
        cause="TensorRT takes uint8 only as an input or an output, next to a Cast to float.",
        hint="Cast the tensor to float first, in the model.",
    ),
    _KnownFailure(
        pattern=r"data.dependent|\bDDS\b|NonZero|\bNMS\b",
        cause="A shape depends on the data, which this SDK cannot build here.",
        hint="Keep that step outside the model. The full TensorRT (--sdk tensorrt) takes more of these.",
    ),
    _KnownFailure(
        pattern=r"quantiz",
        cause="This SDK does not support that kind of Q/DQ.",
        hint="Give mgym the float model with --precision int8: it emits only Q/DQ that the SDK supports.",
    ),
    _KnownFailure(
        pattern=r"bf(loat)?16|half|float16|could not find any implementation",
        cause="It may have no kernel for that node in this type.",
        hint="Leave the node in fp32 with --keep-fp32, or raise --workspace-gb.",
    ),
)


def parse_failure(sdk: Sdk, parser: Any, log: Transcript) -> MgymError:
    """Return the error for a graph that the parser refused, naming the first node at fault."""
    if not parser.num_errors:
        return _explained(f"{sdk} cannot read the graph", log.first_error())
    first = parser.get_error(0)
    operator = first.node_operator()
    culprit = f"the node '{first.node_name()}' ({operator})" if operator else "the graph"
    if parser.num_errors > 1:
        culprit += f" (and {parser.num_errors - 1} more)"
    detail = _DATA_DEPENDENT if operator in sdk.unbuildable_operators else first.desc()
    return _explained(f"{sdk} cannot take {culprit}", detail)


def build_failure(sdk: Sdk, log: Transcript, operators: Mapping[str, str]) -> MgymError:
    """Return the error for a build that gave no plan. `operators` gives each node's operator by the node's name."""
    if unbuildable := {name: op for name, op in operators.items() if op in sdk.unbuildable_operators}:
        return _explained(f"{sdk} cannot build {_nodes_text(unbuildable)}", _DATA_DEPENDENT)
    words = set(_NAME_SEPARATOR.split(" ".join(log.errors)))
    mentioned = {name: op for name, op in operators.items() if name in words}
    culprit = _nodes_text(mentioned) if mentioned else "the engine"
    return _explained(f"{sdk} cannot build {culprit}", log.first_error())


def check_warnings(log: Transcript) -> None:
    """Raise what TensorRT merely logs, where it means that the engine is broken."""
    for message in log.warnings + log.errors:
        if _IMPOSSIBLE_PROFILE.search(message):
            raise InputError(
                f"The model cannot take every shape in the profile: {_cleaned(message)}", _NARROW_THE_RANGE
            )


def _nodes_text(operators: Mapping[str, str]) -> str:
    return "the node " + listing(f"'{name}' ({op})" for name, op in list(operators.items())[:3])


def _explained(what: str, detail: str) -> MgymError:
    """Return an error that adds the likely cause and the next step to TensorRT's `detail`."""
    for known in _KNOWN_FAILURES:
        if re.search(known.pattern, detail, re.IGNORECASE):
            return known.error_type(f"{what}. {known.cause} TensorRT: {_cleaned(detail)}", known.hint)
    return ToolError(
        f"{what}: {_cleaned(detail)}", "Try --precision none or another opset. -v shows TensorRT's whole log."
    )


def _cleaned(detail: str) -> str:
    """Return TensorRT's sentence without the C++ condition and source location around it."""
    text = _CPP_CONTEXT.sub("", " ".join(detail.split()))
    return text.strip('" ')[:400]
