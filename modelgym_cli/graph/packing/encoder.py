"""Packs an encoder's graph, and gives it the tensors that `tensors/packing.py` describes."""

import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.graph.editing import Editor, all_values
from modelgym_cli.graph.packing.head import HeadCopier, reads_first_tokens_only
from modelgym_cli.graph.packing.probing import UNPACKED_HINT, Probe, Survey
from modelgym_cli.graph.packing.rows import pack_trunk
from modelgym_cli.graph.packing.trunk import Split, ancestors, split_encoder
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.tensors.packing import PACKED_SUFFIX, POSITIONS, SEGMENTS_SUFFIX, TOKENS

_ROWS, _TEXTS = "rows", "texts"


def pack_encoder(model: ir.Model, mask_name: str, length: int, probe: Probe) -> None:
    """Rewrite a normalized fp32 encoder, in place, to take several texts in each row of `length` tokens.

    before:  ids, mask [texts, tokens]                      ->  trunk  ->  head
    after:   ids, segments, positions [rows, L], tokens     ->  trunk  ->  Gather(tokens)  ->  head

    `probe` must go on running the graph as it was.
    """
    graph, editor = model.graph, Editor(model)
    mask = next(value for value in graph.inputs if value.name == mask_name)
    survey = Survey(graph, mask, probe)
    split = split_encoder(graph, survey)
    if not split.attention:
        raise InputError("The model cannot be packed: no attention was found in it.", UNPACKED_HINT)
    per_token = [output for output in graph.outputs if _stays_packed(output, survey, split)]
    shapes = {output: [axis.factor for axis in survey.axes(output)] for output in graph.outputs}

    for value in graph.inputs:
        value.shape = ir.Shape([_ROWS, length])
    positions = _add_input(graph, POSITIONS, _ROWS, length)
    needed = list(per_token)
    if len(per_token) < len(graph.outputs):
        tokens = _add_input(graph, TOKENS, _TEXTS, 1 if reads_first_tokens_only(survey, split) else length)
        still_packed = split.encoder | ancestors(output.producer() for output in per_token)
        head = HeadCopier(editor, survey, split, tokens, still_packed)
        for index, output in enumerate(graph.outputs):
            if output not in per_token:
                graph.outputs[index] = copy = head.copy(output)
                copy.name, output.name = output.name, copy.name
                copy.type, copy.shape = output.type, ir.Shape([_TEXTS, *shapes[output][1:]])
        needed += head.gathered
    live = split.encoder | ancestors(value.producer() for value in needed)
    pack_trunk(editor, survey, split, [node for node in split.trunk if node in live], positions, length)

    mask.name = mask_name + SEGMENTS_SUFFIX
    for output in per_token:
        output.name = f"{output.name}{PACKED_SUFFIX}"
        output.shape = ir.Shape([_ROWS, length, *shapes[output][2:]])
    for value in all_values(model):
        if value.producer() is not None and not value.is_graph_output():
            value.shape = None
    normalize(model)


def _stays_packed(output: ir.Value, survey: Survey, split: Split) -> bool:
    """Return whether an output has a result for each token, and not for each text. Any other is refused."""
    if output in split.in_head and survey.is_per_text(output):
        return False
    if output in survey.content and output not in split.in_head and survey.is_per_token(output):
        return True
    raise InputError(
        f"The model cannot be packed: its output '{output.name}' is neither one result for each text, "
        "nor the encoder's result for each token.",
        "Export it without that output, or build it without --pack.",
    )


def _add_input(graph: ir.Graph, name: str, axis: str, width: int) -> ir.Value:
    value = ir.Value(name=name, shape=ir.Shape([axis, width]), type=ir.TensorType(ir.DataType.INT32))
    graph.inputs.append(value)
    return value
