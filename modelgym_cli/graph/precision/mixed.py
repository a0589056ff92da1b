"""Decides which nodes of an fp32 graph can run in 16 bits, and converts them.

    before:  x -> Sub -> Div -> MatMul -> y
    after:   x -> Sub -> Div -> Cast(fp16) -> MatMul -> Cast(fp32) -> y

Here the MatMul runs in fp16, and the nodes before it stay in fp32 because the input could be of any size.

A node is converted unless one of `_RULES` gives a reason to keep it wider. To add a rule, write a function like those
at the end of this file and list it there. What spans several nodes is worked out once, by `exact.py`,
`patterns.py` and `overflow.py`, and reaches the rules through `_GraphFacts`.
"""

import fnmatch
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.formats.rewrite_report import KeptNode, SdkCapabilities
from modelgym_cli.graph.analysis.dataflow import SELECTS_VALUES, Dataflow
from modelgym_cli.graph.analysis.magnitudes import Magnitudes, is_float
from modelgym_cli.graph.analysis.transforms import is_transform
from modelgym_cli.graph.editing import READS_SHAPE_ONLY, inputs_of, op_of, opset_of, tensors_of
from modelgym_cli.graph.precision.cast import apply_types
from modelgym_cli.graph.precision.exact import DECISIONS, find_exact_nodes
from modelgym_cli.graph.precision.masks import Masking, rewrite_masks
from modelgym_cli.graph.precision.operators import why_unsupported
from modelgym_cli.graph.precision.overflow import find_out_of_range
from modelgym_cli.graph.precision.patterns import find_centering, find_logs_of_probabilities
from modelgym_cli.graph.precision.summary import FLOAT_LABELS

_FP32 = ir.DataType.FLOAT
_RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
# Each has one float operand, and a result that is as large or as small as that.
_PASSES_ON = _RESHAPES | {"Abs", "Expand", "LeakyRelu", "MaxPool", "Neg", "Relu", "Slice", "Tile"}


def matching_nodes(
    model: ir.Model, globs: Sequence[str], aliases: Mapping[str, Sequence[str]] | None = None
) -> dict[ir.Node, str]:
    """Return the nodes that `--keep-fp32` names, each with its glob. A glob that matches nothing is an error.

    `aliases` gives, by a node's name, more names that it answers to.
    """
    aliases = aliases or {}
    nodes = list(model.graph.all_nodes())
    matched: dict[ir.Node, str] = {}
    for glob in globs:
        found = [node for node in nodes if _matches(node, glob, aliases.get(node.name or "", ()))]
        if not found:
            names = sorted({node.op_type for node in nodes}) + [node.name or "" for node in nodes]
            raise InputError(
                f"--keep-fp32 {glob} matches no node name and no operator type.",
                choices_hint(glob, names, "The graph has") + " See them all with: mgym inspect --layers",
            )
        matched |= dict.fromkeys(found, glob)
    return matched


def _matches(node: ir.Node, glob: str, aliases: Sequence[str]) -> bool:
    # A name with brackets in it does not match itself as a glob.
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for name in (node.name or "", node.op_type, *aliases))


def convert_floats(
    model: ir.Model,
    target: ir.DataType,
    *,
    overflow_type: ir.DataType = _FP32,
    keep: Mapping[str, str],
    amax: Mapping[str, float],
    capabilities: SdkCapabilities,
) -> list[KeptNode]:
    """Convert the model to `target` in place, and return the nodes left wider.

    Args:
        model: A normalized fp32 model.
        target: fp16 or bf16.
        overflow_type: The type for nodes that lack only range in `target`.
        keep: The names of nodes to leave in fp32, each with the reason to report.
        amax: The measured amax of tensors, by name. It is empty when there is no data.
        capabilities: What the target SDK can build.
    """
    masking = rewrite_masks(model, target, amax, keep)
    keep = {**masking.kept, **keep}
    facts = _GraphFacts(model, target, amax, keep, masking)
    opset = opset_of(model)
    kept = []
    for node in facts.float_nodes:
        name = node.name or ""
        keep_wider = _KeepWider(reason=keep[name]) if name in keep else _apply_rules(node, facts)
        dtype = target
        if keep_wider is not None:
            dtype = overflow_type if keep_wider.range_only else _FP32
        if dtype != _FP32 and (reason := why_unsupported(node, dtype, opset, capabilities)):
            dtype = _FP32
            keep_wider = _KeepWider(reason=f"{keep_wider.reason}, and {reason}" if keep_wider else reason)
        if dtype != _FP32:
            facts.narrowed[node] = dtype
        # TensorRT works out a constant expression once, at build time, so its type is not worth reporting.
        if keep_wider is not None and not facts.magnitudes.folded.issuperset(node.outputs):
            kept.append(KeptNode(name, node.op_type, FLOAT_LABELS[dtype], keep_wider.reason))
    for node in _passing_between_fp32_nodes(facts):
        del facts.narrowed[node]
        kept.append(KeptNode(node.name or "", node.op_type, "fp32", "only passes values on between nodes in fp32"))
    apply_types(model, facts.narrowed)
    return kept


@dataclass(frozen=True, kw_only=True)
class _KeepWider:
    """Why a node cannot run in the target type."""

    reason: str
    range_only: bool = False
    """bf16, which has fp32's range, would do."""


class _GraphFacts:
    """What the rules know about the graph around a node."""

    def __init__(
        self, model: ir.Model, target: ir.DataType, amax: Mapping[str, float], keep: Collection[str], masking: Masking
    ) -> None:
        self.float_nodes = [node for node in model.graph.all_nodes() if _computes_with_floats(node)]
        self.magnitudes = Magnitudes(model)
        self.operands = {node: _float_operands(node, masking.safe_operands) for node in self.float_nodes}
        """Each node's float inputs, apart from the masks that `rewrite_masks` has dealt with."""
        self.out_of_range = find_out_of_range(self.operands, target, self.magnitudes, amax, masking.masked_scores)
        wide = {node for node in self.float_nodes if node.name in keep or node in self.out_of_range}
        self.exact = find_exact_nodes(Dataflow(model, self.magnitudes), wide)
        self.centering = find_centering(model)
        self.logs_of_probabilities = find_logs_of_probabilities(model)
        self.loop_state: set[ir.Value] = set()
        for graph in model.graph.subgraphs():
            self.loop_state.update(graph.inputs)
        self.narrowed: dict[ir.Node, ir.DataType] = {}
        """The nodes given a 16-bit type so far. They are judged in graph order."""


def _passing_between_fp32_nodes(facts: _GraphFacts) -> list[ir.Node]:
    """Return the narrowed nodes that would round an fp32 node's result on its way to other fp32 nodes."""
    from_fp32: list[ir.Node] = []
    for node in facts.narrowed:
        producer = inputs_of(node)[0].producer() if op_of(node) in _PASSES_ON else None
        if producer is not None and (producer not in facts.narrowed or producer in from_fp32):
            from_fp32.append(node)
    between: list[ir.Node] = []
    for node in reversed(from_fp32):
        readers = [reader for reader in node.outputs[0].consumers() if op_of(reader) not in READS_SHAPE_ONLY]
        if readers and all(reader not in facts.narrowed or reader in between for reader in readers):
            between.append(node)
    return between[::-1]


def _computes_with_floats(node: ir.Node) -> bool:
    return op_of(node) not in READS_SHAPE_ONLY and any(is_float(value) for value in tensors_of(node))


def _float_operands(node: ir.Node, masks: set[tuple[ir.Node, int]]) -> list[ir.Value]:
    operands = []
    for index, value in enumerate(node.inputs):
        if value is not None and is_float(value) and (node, index) not in masks:
            operands.append(value)
    return operands


def _apply_rules(node: ir.Node, facts: _GraphFacts) -> _KeepWider | None:
    for rule in _RULES:
        if keep_wider := rule(node, facts):
            return keep_wider
    return None


# The rules

_NEEDS_ACCURACY = {
    "AffineGrid": "works on coordinates",
    "CumSum": "a running sum stalls in 16 bits",
    "DFT": "a Fourier transform needs fp32's range and accuracy",
    "GridSample": "works on coordinates",
    "Range": "works on coordinates",
    "RoiAlign": "works on coordinates",
    "STFT": "a Fourier transform needs fp32's range and accuracy",
}
_COMPARES = frozenset({"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "TopK"})
_DISCRETE = _COMPARES | {"Cast", "Ceil", "Floor", "IsInf", "IsNaN", "Mod", "NonZero", "Round", "Sign"}


def _touches_no_activation(node: ir.Node, facts: _GraphFacts) -> _KeepWider | None:
    if facts.magnitudes.activations.isdisjoint([*facts.operands[node], *node.outputs]):
        return _KeepWider(reason="mask, position or shape arithmetic, which must be exact")
    return None


def _operator_needs_accuracy(node: ir.Node, facts: _GraphFacts) -> _KeepWider | None:
    if op_of(node) in _NEEDS_ACCURACY:
        return _KeepWider(reason=_NEEDS_ACCURACY[op_of(node)])
    if is_transform(node):
        return _KeepWider(reason="stands for a DFT, a resize or a scatter, whose long sums need fp32")
    return None


def _centres_for_normalization(node: ir.Node, facts: _GraphFacts) -> _KeepWider | None:
    if node in facts.centering:
        return _KeepWider(reason="centres values for a written-out normalization")
    return None


def _takes_log_of_probability(node: ir.Node, facts: _GraphFacts) -> _KeepWider | None:
    if node in facts.logs_of_probabilities:
        return _KeepWider(reason="takes the log of a probability, which could round to 0 or 1")
    return None


def _updates_loop_state(node: ir.Node, facts: _GraphFacts) -> _KeepWider | None:
    if op_of(node) in ("Add", "Sub", "Mul", "Identity") and facts.loop_state.intersection(facts.operands[node]):
        return _KeepWider(reason="updates a loop's state, where rounding would add up")
    return None


def _gains_nothing(node: ir.Node, facts: _GraphFacts) -> _KeepWider | None:
    if node not in facts.exact:
        return None
    # Choosing among values that are rounded already loses nothing more.
    is_rounded = all(value.producer() in facts.narrowed for value in facts.operands[node])
    if is_rounded and op_of(node) in SELECTS_VALUES | DECISIONS:
        return None
    return _KeepWider(reason=facts.exact[node])


def _is_out_of_range(node: ir.Node, facts: _GraphFacts) -> _KeepWider | None:
    if node in facts.out_of_range:
        return _KeepWider(reason=facts.out_of_range[node], range_only=True)
    return None


def _is_discrete_on_fp32_input(node: ir.Node, facts: _GraphFacts) -> _KeepWider | None:
    # A graph input has no producer, and so counts as fp32.
    producers = [value.producer() for value in facts.operands[node] if value.const_value is None]
    if op_of(node) in _DISCRETE and any(producer not in facts.narrowed for producer in producers):
        return _KeepWider(reason="rounding its fp32 input could flip the result")
    return None


# The first rule that applies decides. One that must rule out bf16 goes before `_is_out_of_range`, which allows it.
_RULES: tuple[Callable[[ir.Node, _GraphFacts], _KeepWider | None], ...] = (
    _touches_no_activation,
    _operator_needs_accuracy,
    _centres_for_normalization,
    _takes_log_of_probability,
    _updates_loop_state,
    _gains_nothing,
    _is_out_of_range,
    _is_discrete_on_fp32_input,
)
