"""Packs an encoder's graph, and gives it the tensors that `tensors/packing.py` describes."""

import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.graph.editing import Editor, all_values, ancestors
from modelgym_cli.graph.packing.head import HeadCopier, reads_first_tokens_only
from modelgym_cli.graph.packing.outputs import per_token_outputs
from modelgym_cli.graph.packing.probing import UNPACKED_HINT, Probe, Survey
from modelgym_cli.graph.packing.rows import Rows, pack_trunk
from modelgym_cli.graph.packing.trunk import split_encoder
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
    per_token = per_token_outputs(graph, survey, split)
    shapes = {output: [axis.factor for axis in survey.axes(output)] for output in graph.outputs}

    for value in graph.inputs:
        value.shape = ir.Shape([_ROWS, length])
    segments = _add_segments(graph, mask)
    positions = _add_input(graph, POSITIONS, _ROWS, length)
    needed = list(per_token)
    if len(per_token) < len(graph.outputs):
        tokens = _add_input(graph, TOKENS, _TEXTS, 1 if reads_first_tokens_only(survey, split) else length)
        still_packed = split.encoder | ancestors(output.producer() for output in per_token)
        head = HeadCopier(editor, survey, split, segments=segments, tokens=tokens, still_packed=still_packed)
        for index, output in enumerate(graph.outputs):
            if output not in per_token:
                graph.outputs[index] = copy = head.copy(output)
                copy.name, output.name = output.name, copy.name
                copy.type, copy.shape = output.type, ir.Shape([_TEXTS, *shapes[output][1:]])
        needed += head.gathered
    live = split.encoder | ancestors(value.producer() for value in needed)
    rows = Rows(segments=segments, positions=positions, length=length)
    pack_trunk(editor, survey, split, [node for node in split.trunk if node in live], rows)
    _read_shape_from(editor, mask, segments)

    for output in per_token:
        output.name = f"{output.name}{PACKED_SUFFIX}"
        output.shape = ir.Shape([_ROWS, length, *shapes[output][2:]])
    for value in all_values(model):
        if value.producer() is not None and not value.is_graph_output():
            value.shape = None
    normalize(model)


def _read_shape_from(editor: Editor, mask: ir.Value, segments: ir.Value) -> None:
    """Give the segments to the nodes that still read the mask. Only the shapes of their results are used by now."""
    if mask.dtype == segments.dtype:
        mask.replace_all_uses_with(segments)
        return
    cast = editor.node("Cast", [segments], "packing.mask", None, {"to": int(mask.dtype or 0)})
    editor.model.graph.append(cast)
    mask.replace_all_uses_with(cast.outputs[0])


def _add_segments(graph: ir.Graph, mask: ir.Value) -> ir.Value:
    """Put the input that numbers a row's texts in the mask's place."""
    # A bool cannot number the texts, and a float may be rounded to 16 bits.
    dtype = ir.DataType.INT64 if mask.dtype == ir.DataType.INT64 else ir.DataType.INT32
    segments = ir.Value(name=f"{mask.name}{SEGMENTS_SUFFIX}", shape=mask.shape, type=ir.TensorType(dtype))
    graph.inputs[graph.inputs.index(mask)] = segments
    return segments


def _add_input(graph: ir.Graph, name: str, axis: str, width: int) -> ir.Value:
    value = ir.Value(name=name, shape=ir.Shape([axis, width]), type=ir.TensorType(ir.DataType.INT32))
    graph.inputs.append(value)
    return value
