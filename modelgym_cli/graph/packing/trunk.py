"""Splits an encoder into its trunk and its head, and refuses one whose tokens mix outside attention.

The trunk is the nodes that work on each token alone, and attention. Its rows may hold any tokens. The head starts
where a text's tokens are pooled or picked, and needs one text to a row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.graph.analysis.attention import Attention, find_attention
from modelgym_cli.graph.analysis.shape_inference import ELEMENTWISE
from modelgym_cli.graph.editing import ancestors, constant_array, constant_scalar, input_at, inputs_of, op_of
from modelgym_cli.graph.packing.probing import TOKENS, Survey, cannot_pack

BROADCASTS = ELEMENTWISE | {"Celu", "IsInf", "PRelu", "Selu", "Sign", "Softsign", "Sum", "Xor"}
_REARRANGES = frozenset({"Dropout", "Expand", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
# Each of these works along the axis that an attribute names, which has this default.
_ALONG_ONE_AXIS = {"ArgMax": 0, "ArgMin": 0, "Concat": 0, "LogSoftmax": -1, "Softmax": -1, "Split": 0, "TopK": -1}
_ALONG_ONE_AXIS |= {"Gather": 0, "GatherElements": 0, "LpNormalization": -1}
_NORMALIZATIONS = frozenset({"LayerNormalization", "RMSNormalization"})
_MIXES = "mixes tokens outside attention, or is not known to keep them apart"


@dataclass(frozen=True, kw_only=True)
class Split:
    """The parts of an encoder. Nodes that compute only side tensors are in neither."""

    trunk: tuple[ir.Node, ...]
    attention: tuple[Attention, ...]
    encoder: frozenset[ir.Node]
    """The nodes up to the last attention, which can only run on packed rows."""
    poolings: tuple[ir.Node, ...]
    """The nodes at which the head starts."""
    in_head: frozenset[ir.Value]
    """The tensors that are computed from a pooling."""
    masked: frozenset[ir.Value]
    """The tensors that the mask has had a part in, other than through the encoder."""


def split_encoder(graph: ir.Graph, survey: Survey) -> Split:
    """Return the trunk and the head, or raise an error that names the first node which fits neither."""
    attention = find_attention(graph)
    softmaxes = {block.softmax for block in attention}
    mixers = [node for softmax in softmaxes for node in _weighing_values(softmax.outputs[0], survey)]
    encoder = ancestors([*softmaxes, *mixers])
    trunk, poolings = [], []
    in_head: set[ir.Value] = set()
    masked = set(survey.from_mask)
    for node in graph:
        if survey.content.isdisjoint(node.outputs):
            continue
        if node not in encoder and not masked.isdisjoint(node.inputs):
            masked.update(node.outputs)
        if not in_head.isdisjoint(node.inputs):
            in_head.update(node.outputs)
        elif node in softmaxes or node in mixers or counts_tokens(node, survey) or _keeps_tokens_apart(node, survey):
            trunk.append(node)
        else:
            _check_pooling(node, survey, is_in_encoder=node in encoder, is_masked=node.outputs[0] in masked)
            poolings.append(node)
            in_head.update(node.outputs)
    return Split(
        trunk=tuple(trunk),
        attention=tuple(attention),
        encoder=frozenset(encoder),
        poolings=tuple(poolings),
        in_head=frozenset(in_head),
        masked=frozenset(masked),
    )


def counts_tokens(node: ir.Node, survey: Survey) -> bool:
    """Return whether the node is a running count along a text, which is how RoBERTa numbers its positions."""
    # Its two attributes make it run backwards, or leave each token out of its own count.
    if op_of(node) != "CumSum" or any(attribute.value for attribute in node.attributes.values()):
        return False
    counted = inputs_of(node)[0]
    is_matrix = survey.is_per_token(counted) and len(survey.axes(counted)) == 2
    return is_matrix and survey.samples[counted].dtype.kind == "i" and constant_scalar(node.inputs[1]) in (1, -1)


def picks_first_token(node: ir.Node, survey: Survey) -> bool:
    """Return whether the node is `x[:, 0]` or `x[:, :1]`."""
    if not survey.is_per_token(inputs_of(node)[0]):
        return False
    operands = [constant_scalar(value) for value in node.inputs[1:]]
    if op_of(node) == "Gather":
        return operands == [0] and axes_worked_along(node, survey) == [1]
    return op_of(node) == "Slice" and operands in ([0, 1, 1], [0, 1, 1, 1])


def _check_pooling(node: ir.Node, survey: Survey, *, is_in_encoder: bool, is_masked: bool) -> None:
    if is_in_encoder or (not is_masked and survey.token_axes(node.outputs[0])):
        raise cannot_pack(node, _MIXES)
    if not is_masked and not picks_first_token(node, survey):
        raise cannot_pack(node, "reads across tokens without the mask, so its result depends on the padding")


def _weighing_values(probabilities: ir.Value, survey: Survey) -> Iterator[ir.Node]:
    """Yield attention's second product, which takes these probabilities and the values."""
    for node, index in probabilities.uses():
        if op_of(node) == "MatMul":
            if index == 0 and survey.axes(probabilities)[-2:] == (TOKENS, TOKENS):
                yield node
        elif survey.token_axes(node.outputs[0]) == 2:
            yield from _weighing_values(node.outputs[0], survey)


def _keeps_tokens_apart(node: ir.Node, survey: Survey) -> bool:
    op, data, result = op_of(node), inputs_of(node)[0], node.outputs[0]
    if not all(map(survey.is_regular, [*inputs_of(node), *node.outputs])) or not survey.token_axes(result):
        return False
    if op in BROADCASTS:
        return True
    if op in _REARRANGES:
        return survey.token_axes(result) == survey.token_axes(data)
    if op == "Slice":
        # Exporters write `x[:]` as a Slice too.
        pairs = zip(survey.axes(data), survey.axes(result), strict=True)
        steps = constant_array(input_at(node, 4))
        is_reversed = steps is not None and (steps < 0).any()
        return not is_reversed and all(before.is_fixed or before == after for before, after in pairs)
    if op == "Gather" and data not in survey.varying:
        return True
    axes, along = survey.axes(data), axes_worked_along(node, survey)
    return bool(axes and along) and all(axes[index].is_fixed for index in along)


def axes_worked_along(node: ir.Node, survey: Survey) -> Sequence[int]:
    """Return the axes of the first input along which the node combines or picks values, or none if unknown."""
    op, rank = op_of(node), len(survey.axes(inputs_of(node)[0]))
    if not rank:
        return []
    if op == "MatMul" or (op == "Gemm" and not node.attributes.get_int("transA", 0)):
        return [rank - 1]
    if op in _ALONG_ONE_AXIS:
        return [node.attributes.get_int("axis", _ALONG_ONE_AXIS[op]) % rank]
    if op in _NORMALIZATIONS:
        return range(node.attributes.get_int("axis", -1) % rank, rank)
    if op.startswith("Reduce"):
        given = constant_array(input_at(node, 1))
        return list(node.attributes.get_ints("axes") or ()) if given is None else list(given.ravel())
    return []
