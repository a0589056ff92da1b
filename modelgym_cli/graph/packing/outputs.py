"""Sorts an encoder's outputs into those for each token and those for each text, and refuses any other."""

import numpy as np
import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.graph.editing import ancestors
from modelgym_cli.graph.packing.probing import MORE_TEXTS, Survey, cannot_pack
from modelgym_cli.graph.packing.trunk import Split


def per_token_outputs(graph: ir.Graph, survey: Survey, split: Split) -> list[ir.Value]:
    """Return the outputs that stay packed. Each of the others has one result for each text."""
    per_token = []
    for output in graph.outputs:
        if output in split.in_head and survey.is_per_text(output):
            _refuse_counted_padding(graph, output, survey)
        elif output in survey.content and output not in split.in_head and survey.is_per_token(output):
            _refuse_filled_padding(output, survey, split)
            per_token.append(output)
        else:
            raise InputError(
                f"The model cannot be packed: its output '{output.name}' is neither one result for each text, "
                "nor the encoder's result for each token.",
                "Export it without that output, or build it without --pack.",
            )
    return per_token


def _refuse_counted_padding(graph: ir.Graph, output: ir.Value, survey: Survey) -> None:
    """Refuse an output that changes with a text's padding, as a mean over the whole row does."""
    if not survey.changes_with_padding(output):
        return
    sources = ancestors([output.producer()])
    first = next(node for node in graph if node in sources and any(map(survey.changes_with_padding, node.outputs)))
    raise cannot_pack(first, "gives a result that depends on how much padding a text has")


def _refuse_filled_padding(output: ir.Value, survey: Survey, split: Split) -> None:
    """Refuse an output whose padding the model fills, such as with a score that can never win. Unpacking gives 0."""
    node = output.producer()
    if node is None or output not in split.masked:
        return
    is_padding = np.arange(max(MORE_TEXTS)) >= np.array(MORE_TEXTS)[:, None]
    fillers = np.unique(survey.samples[output][is_padding])
    if len(fillers) == 1 and fillers[0]:
        raise cannot_pack(node, f"gives {fillers[0]:g} for the padding in '{output.name}', where packing would give 0")
