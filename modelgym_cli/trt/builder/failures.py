"""Puts the parser's and the builder's failures in terms of the user's model."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from modelgym_cli.errors import InputError, MgymError, Refusal, ToolError, UnavailableError, listing
from modelgym_cli.trt.log import Transcript
from modelgym_cli.trt.sdk import Sdk

# TensorRT only warns of this, and then builds an engine that fails at those shapes.
_IMPOSSIBLE_PROFILE = re.compile(r"k(MIN|OPT|MAX) values .*not self-consistent|profile.*violates|reshape .*volume")
# What stands around a node's name in a log message.
_NAME_SEPARATOR = re.compile(r"[\s,\[\]{}()'\"]+|\.\.\.|:(?=\s|$)")
# A fused region goes by its first and last nodes, neither of which need be at fault.
_FUSED_REGION = re.compile(r"\{?ForeignNode\[[^}]*\.\.\.[^}]*\]\}?")
# What TensorRT logs of CUDA on a machine that has no GPU, whether or not the build needs one.
_NO_DRIVER = re.compile(
    r"CUDA (initialization|driver|runtime|error)|no CUDA.capable|\bcuda[A-Z]\w+|\bcuInit\b|libcuda|CUDA_ERROR", re.I
)
_CPP_CONTEXT = re.compile(
    r"""^.*Assertion\ failed:\ .*?(&&\ "|:\ (?=[A-Z]))   # A failed condition, before its sentence
    | ^.*&&\ "
    | \ In\ [\w()]+\ at\ \S+:\d+                         # Places in TensorRT's source
    | \[\w+\.(cpp|h|cc)\b[^\]]*\]\ ?
    | \b\w+\.(cpp|h|cc):\d+:\ """,
    re.VERBOSE,
)
_ERROR_CODE = re.compile(r"^.*?Error Code \d+: [\w ]+ \((.*)\)$")
_REQUESTED_BYTES = re.compile(r"OutOfMemory \(Requested size was (\d+) bytes")
_SIZE_FLAGS = "--seq-len, --max-batch or --dim"
_GIVE_OTHER_SIZES = f"Give only sizes that the model takes, with --shapes, {_SIZE_FLAGS}."
_REWRITE_THE_STEP = "Write that step another way in the model, and export it again."
_LONGEST_QUOTE = 400


class ImpossibleProfileError(InputError):
    """A profile has shapes at which the graph cannot run."""


@dataclass(frozen=True, kw_only=True)
class _KnownFailure:
    pattern: str
    """What TensorRT says."""
    cause: str
    hint: str
    quotes_tensorrt: bool = True
    """False where TensorRT's own words add nothing, or mislead."""
    may_be_precision: bool = False
    """Whether the types or the speed rewrites that mgym chose could be the cause."""
    is_of_the_graph: bool = True
    """False where the machine or a setting is at fault, and no node."""
    error_type: type[MgymError] = ToolError


_DATA_DEPENDENT = _KnownFailure(
    pattern=r"data.dependent|\bDDS\b|is a shape tensor and must have type",
    cause="A shape depends on the data, which this SDK cannot build here.",
    hint="Keep that step outside the model. The full TensorRT (--sdk tensorrt) takes more of these.",
    quotes_tensorrt=False,
)
_UNKNOWN = _KnownFailure(pattern="", cause="", hint=_REWRITE_THE_STEP, may_be_precision=True)
# The first match counts.
_KNOWN_FAILURES = (
    _KnownFailure(
        pattern=r"^false$",
        cause="It does not implement that operator.",
        hint=_REWRITE_THE_STEP,
        quotes_tensorrt=False,
    ),
    _KnownFailure(
        pattern=r"plugin.*not (be )?found|no importer|getPluginCreator|Op type .* is not supported",
        cause="It has no such operator, and no plugin supplies one.",
        hint="Export the model without this operator, or supply it with --plugin LIB.so and --sdk tensorrt.",
        quotes_tensorrt=False,
    ),
    _KnownFailure(
        pattern=r"out ?of ?memory|bad_alloc",
        cause="Memory ran out.",
        hint=f"Free some, or lower --workspace-gb, or the largest shape with {_SIZE_FLAGS}.",
        is_of_the_graph=False,
        error_type=UnavailableError,
    ),
    _KnownFailure(
        pattern=r"insufficient (workspace|memory)|workspace limit",
        cause="The workspace is too small.",
        hint="Raise --workspace-gb.",
        is_of_the_graph=False,
    ),
    # TensorRT's words on uint8 go on to speak of DLA and of quantization, so this comes before those.
    _KnownFailure(
        pattern=r"uint8",
        cause="TensorRT takes uint8 only as an input or an output, next to a Cast to float.",
        hint="Cast the tensor to float first, in the model.",
        quotes_tensorrt=False,
    ),
    _KnownFailure(
        pattern=r"\bDLA\b(?! version)",
        cause="DLA cannot run it.",
        hint="Add --gpu-fallback, to run on the GPU the layers that the DLA cannot.",
        is_of_the_graph=False,
    ),
    _KnownFailure(
        pattern=r"Unsupported data type for the Cast",
        cause="It casts to a type that TensorRT lacks.",
        hint="Use int32, int64 or float32 for that step in the model.",
        quotes_tensorrt=False,
    ),
    _KnownFailure(
        pattern=r"must be an initializer|is_weights|must be (a )?(build.time )?constant",
        cause="TensorRT needs one of its inputs to be a constant.",
        hint="Make that input a constant in the model, and export it again.",
    ),
    _KnownFailure(
        pattern=r"Failed to convert ONNX dimensions",
        cause="One of its tensors has more than the 8 axes that TensorRT allows.",
        hint="Merge some of the axes in the model.",
        quotes_tensorrt=False,
    ),
    _KnownFailure(
        pattern=r"K exceeds the maximum",
        cause="It selects more elements than TensorRT can.",
        hint="Lower K in the model.",
    ),
    _KnownFailure(
        pattern=r"IRecurrenceLayer must have inputs with same shape",
        cause="A tensor that the loop carries changes its shape from one step to the next.",
        hint="Export one step of the loop as the model, and repeat it in your own code.",
    ),
    _KnownFailure(
        pattern=r"IIfConditional\w+.*(same shape|dimensions|rank)",
        cause="The If's branches give tensors of different shapes.",
        hint="Export each branch as a model of its own.",
    ),
    _DATA_DEPENDENT,
    _KnownFailure(
        pattern=r"quantiz",
        cause="This SDK does not support that kind of Q/DQ.",
        hint="Give mgym the float model with --precision int8: it emits only Q/DQ that the SDK supports.",
        may_be_precision=True,
    ),
    _KnownFailure(
        pattern=r"bf(loat)?16|\bhalf\b|float16|could not find any implementation",
        cause="It may have no kernel for that node in this type.",
        hint="Raise --workspace-gb, or try another TensorRT version.",
        may_be_precision=True,
    ),
    _KnownFailure(
        pattern=r"Myelin|Internal Error",
        cause="One of TensorRT's own checks failed on it.",
        hint="Try another TensorRT version, or write that step another way in the model.",
        may_be_precision=True,
    ),
)


def parse_failure(sdk: Sdk, parser: Any, log: Transcript, *, has_gpu: bool) -> MgymError:
    """Return the error for a graph that the parser refused. The first node at fault gives the cause."""
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    if not errors:
        return _explained(f"{sdk} cannot read", {}, _first_reason(log.errors, has_gpu))
    nodes = {error.node_name(): error.node_operator() for error in errors if error.node_operator()}
    known = _DATA_DEPENDENT if errors[0].node_operator() in sdk.unbuildable_operators else None
    return _explained(f"{sdk} cannot take", nodes, _first_reason(errors[0].desc().splitlines(), has_gpu), known)


def build_failure(
    sdk: Sdk, log: Transcript, operators: Mapping[str, str], *, has_gpu: bool, workspace_bytes: int
) -> MgymError:
    """Return the error for a build that gave no plan. `operators` gives each node's operator by the node's name."""
    lead = f"{sdk} cannot build"
    if unbuildable := {name: op for name, op in operators.items() if op in sdk.unbuildable_operators}:
        return _explained(lead, unbuildable, "", _DATA_DEPENDENT)
    detail = _first_reason(log.errors, has_gpu)
    words = set(_NAME_SEPARATOR.split(_FUSED_REGION.sub("", detail)))
    # An unnamed node is called after its operator, and that word need not mean this node.
    mentioned = {name: op for name, op in operators.items() if name in words and name != op}
    return _explained(lead, mentioned, detail, _beyond_workspace(detail, workspace_bytes))


def _beyond_workspace(detail: str, workspace_bytes: int) -> _KnownFailure | None:
    """Recognise a request for more than the workspace, which TensorRT-RTX reports as if the machine had no more."""
    requested = _REQUESTED_BYTES.search(detail)
    if not requested or int(requested[1]) <= workspace_bytes:
        return None
    return _KnownFailure(
        pattern="",
        cause=f"It needs more memory than the workspace of {workspace_bytes / 2**30:.3g} GiB.",
        hint=f"Lower the largest shape with {_SIZE_FLAGS}, or raise --workspace-gb.",
        is_of_the_graph=False,
        error_type=UnavailableError,
    )


def shape_input_failure(sdk: Sdk, inputs: list[str]) -> MgymError:
    """Return the error for inputs that TensorRT takes as shapes, and whose values no profile gives."""
    refusal = Refusal(
        lead=f"{sdk} cannot build",
        cause=f"It takes shapes from the values of {listing(inputs)}, in a way mgym cannot follow.",
        hint="Pass the sizes as an integer input of their own, or take them from a tensor's shape.",
        inputs=tuple(inputs),
    )
    return refusal.as_error(ToolError)


def check_warnings(log: Transcript) -> None:
    """Raise what TensorRT merely logs, where it means that the engine is broken."""
    for message in log.warnings + log.errors:
        if _IMPOSSIBLE_PROFILE.search(message):
            raise ImpossibleProfileError(
                f"The model cannot take every shape in the profile: {_cleaned(message)}", _GIVE_OTHER_SIZES
            )


def _first_reason(errors: Iterable[str], has_gpu: bool) -> str:
    """Return the first error that says something of the graph. The parser's description holds several, one a line."""
    reasons = (error for error in errors if error.strip() and not error.startswith("Invalid Node"))
    return next((reason for reason in reasons if has_gpu or not _NO_DRIVER.search(reason)), "")


def _explained(lead: str, nodes: Mapping[str, str], detail: str, known: _KnownFailure | None = None) -> MgymError:
    """Return an error that adds the likely cause and the next step to TensorRT's `detail`."""
    matching = (each for each in _KNOWN_FAILURES if re.search(each.pattern, detail.strip(), re.IGNORECASE))
    known = known or next(matching, _UNKNOWN)
    quote = f"TensorRT: {_cleaned(detail)}" if detail and known.quotes_tensorrt else ""
    refusal = Refusal(
        lead=lead,
        nodes=nodes,
        cause=f"{known.cause} {quote}".strip() or "It gave no reason.",
        hint=known.hint,
        may_be_precision=known.may_be_precision,
    )
    error = refusal.as_error(known.error_type)
    return error if known.is_of_the_graph else known.error_type(error.message, error.hint)


def _cleaned(detail: str) -> str:
    """Return TensorRT's sentence without the error code, the C++ condition and the source locations around it."""
    text = _ERROR_CODE.sub(r"\1", _CPP_CONTEXT.sub("", " ".join(detail.split())))
    return text.strip('" ')[:_LONGEST_QUOTE]
