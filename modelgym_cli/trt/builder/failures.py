"""Puts the parser's and the builder's failures in terms of the user's model."""

import re
from collections.abc import Mapping
from typing import Any

from modelgym_cli.errors import InputError, MgymError, ToolError, UnavailableError, listing
from modelgym_cli.trt.log import Transcript
from modelgym_cli.trt.sdk import Sdk

# TensorRT only warns of this, and then builds an engine that fails at those shapes.
_IMPOSSIBLE_PROFILE = re.compile(r"k(MIN|OPT|MAX) values .*not self-consistent|profile.*violates|reshape .*volume")
_DATA_DEPENDENT = "the operator's output is data-dependent"
_NARROW_THE_RANGE = "Narrow the range with --seq-len, --max-batch or --dim to shapes that the model takes."

# What TensorRT says, the likely cause, and the next step.
_CAUSES: tuple[tuple[str, type[MgymError], str, str], ...] = (
    (
        r"plugin.*not (be )?found|no importer|getPluginCreator|Op type .* is not supported",
        ToolError,
        "It has no such operator, and no plugin supplies one.",
        "Load a plugin with --plugin LIB.so, or export the model without this operator.",
    ),
    (
        r"out ?of ?memory|bad_alloc",
        UnavailableError,
        "Memory ran out.",
        "Free some, or lower --max-batch, --seq-len or --workspace-gb.",
    ),
    (
        r"insufficient (workspace|memory)|workspace limit",
        ToolError,
        "The workspace is too small.",
        "Raise --workspace-gb.",
    ),
    (
        r"\bDLA\b",
        ToolError,
        "DLA cannot run it.",
        "Add --gpu-fallback, and give one exact shape with --batch-size or --shapes.",
    ),
    (
        r"must be an initializer|is_weights|must be (a )?(build.time )?constant",
        ToolError,
        "TensorRT needs one of its inputs to be a constant.",
        "Make that input a constant in the model, and export it again.",
    ),
    (
        r"uint8",
        ToolError,
        "TensorRT takes uint8 only as an input or an output, next to a Cast to float.",
        "Cast the tensor to float first, in the model.",
    ),
    (
        r"data.dependent|\bDDS\b|NonZero|\bNMS\b",
        ToolError,
        "A shape depends on the data, which this SDK cannot build here.",
        "Keep that step outside the model. The full TensorRT (--sdk tensorrt) takes more of these.",
    ),
    (
        r"quantiz",
        ToolError,
        "This SDK lacks that form of Q/DQ.",
        "Give mgym the float model with --precision int8: it emits only forms that the SDK has.",
    ),
    (
        r"bf(loat)?16|half|float16|could not find any implementation",
        ToolError,
        "It may have no kernel for that node in this type.",
        "Leave the node in fp32 with --keep-fp32, or raise --workspace-gb.",
    ),
)


def parse_failure(sdk: Sdk, parser: Any, log: Transcript) -> MgymError:
    if not parser.num_errors:
        return _explained(f"{sdk} cannot read the graph", log.first_error())
    first = parser.get_error(0)
    node = f"the node '{first.node_name()}' ({first.node_operator()})" if first.node_operator() else "the graph"
    more = f" (and {parser.num_errors - 1} more)" if parser.num_errors > 1 else ""
    is_data_dependent = first.node_operator() in sdk.unbuildable_operators
    return _explained(f"{sdk} cannot take {node}{more}", _DATA_DEPENDENT if is_data_dependent else first.desc())


def build_failure(sdk: Sdk, log: Transcript, operators: Mapping[str, str]) -> MgymError:
    """`operators` gives each node's operator by the node's name."""
    if lacking := {name: op for name, op in operators.items() if op in sdk.unbuildable_operators}:
        return _explained(f"{sdk} cannot build {_nodes(lacking)}", _DATA_DEPENDENT)
    words = set(re.split(r"[\s,\[\]{}()'\"]+|\.\.\.|:(?=\s|$)", " ".join(log.errors)))
    named = {name: op for name, op in operators.items() if name in words}
    return _explained(f"{sdk} cannot build {_nodes(named) if named else 'the engine'}", log.first_error())


def check_warnings(log: Transcript) -> None:
    """Raise what TensorRT merely logs, where it means that the engine is broken."""
    for message in log.warnings + log.errors:
        if _IMPOSSIBLE_PROFILE.search(message):
            raise InputError(
                f"The model cannot take every shape in the profile: {_cleaned(message)}", _NARROW_THE_RANGE
            )


def _nodes(operators: Mapping[str, str]) -> str:
    return "the node " + listing(f"'{name}' ({op})" for name, op in list(operators.items())[:3])


def _explained(what: str, detail: str) -> MgymError:
    for pattern, kind, cause, step in _CAUSES:
        if re.search(pattern, detail, re.IGNORECASE):
            return kind(f"{what}. {cause} TensorRT: {_cleaned(detail)}", step)
    return ToolError(
        f"{what}: {_cleaned(detail)}", "Try --precision none or another opset. -v shows TensorRT's whole log."
    )


def _cleaned(detail: str) -> str:
    """Without the C++ condition and source location around the sentence."""
    text = " ".join(detail.split())
    text = re.sub(r"^.*Assertion failed: .*?(&& \"|: (?=[A-Z]))| In \w+ at \S+:\d+", "", text)
    return text.strip('" ')[:400]
