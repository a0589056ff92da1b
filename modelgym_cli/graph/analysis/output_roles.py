"""Tells what a user does with each output, from the graph's last nodes, the output's shape and its name."""

import re
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.output_layout import OutputTracer, branch_results, is_made_by
from modelgym_cli.graph.editing import RECURRENT, inputs_of, op_of
from modelgym_cli.metrics.detections import COORDINATES
from modelgym_cli.metrics.expected import Expected, Layout, OutputKind, Role
from modelgym_cli.tensors.feeds import Array

_CLASS_NAME = re.compile("logit|prob|score|class|conf|pred(?!.*(box|mask|depth))", re.IGNORECASE)
_EMBEDDING_NAME = re.compile("embed|pool|feat|vector|latent|hidden|repr", re.IGNORECASE)
_BOX_NAME = re.compile("box(?!.*(delta|reg|encod))", re.IGNORECASE)
_MAKES_CLASS_SCORES = ("Gemm", "LogSoftmax", "MatMul", "Sigmoid", "Softmax")
_MAKES_A_MASK = (
    *("And", "Equal", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual"),
    *("Not", "Or", "Sign", "Xor"),
)
# Coordinates in pixels reach beyond this, and scores do not.
_LEAST_IMAGE_SIZE = 32
# A longer axis runs over the candidates, and not over one candidate's coordinates and scores.
_MOST_COLUMNS = 2048


def is_named_as_class_scores(output: str) -> bool:
    """Return whether an output's name says that it holds logits or probabilities."""
    return bool(_CLASS_NAME.search(output))


def find_roles(model: ir.Model, tracer: OutputTracer, run: Expected) -> dict[str, Role]:
    """Return the role of each output of one run of the model."""
    values = {value.name or "": value for value in model.graph.outputs}
    roles = {}
    for name, array in run.outputs.items():
        role = _detections(name, values, run)
        if role is None:
            kind = _kind(name, array, tracer.origins(name), run)
            value = values[name]
            role = Role(kind=kind, is_softmax=is_made_by(value, "Softmax"), is_hidden_state=_is_hidden_state(value))
        roles[name] = role
    return roles


def _is_hidden_state(value: ir.Value) -> bool:
    """Return whether a tensor holds only what recurrent layers gave, with their hidden units still last."""
    node = value.producer()
    op = op_of(node)
    if node is None or op in RECURRENT:
        return node is not None
    if op == "If":
        return all(map(_is_hidden_state, branch_results(node, value)))
    if op == "Concat":
        return all(map(_is_hidden_state, inputs_of(node)))
    return op in ("Cast", "Identity", "Squeeze", "Unsqueeze") and _is_hidden_state(inputs_of(node)[0])


def _kind(name: str, array: Array, origins: list[ir.Value], run: Expected) -> OutputKind:
    if array.dtype.kind in "biu" or (len(origins) == 1 and _is_mask(origins[0])):
        return OutputKind.DISCRETE
    return _kind_of_floats(name, array, origins, run)


def _is_mask(value: ir.Value) -> bool:
    """Return whether a tensor holds only yes and no, whatever its type."""
    node = value.producer()
    if node is not None and op_of(node) == "Round":
        return is_made_by(inputs_of(node)[0], "Sigmoid")
    return op_of(node) in _MAKES_A_MASK


def _kind_of_floats(name: str, array: Array, origins: list[ir.Value], run: Expected) -> OutputKind:
    is_one_row_each = array.ndim <= 2 and array.shape[:1] == (run.batch,)
    if len(run.layout(name).parts) > 1 or not origins:
        return OutputKind.VALUES
    if is_one_row_each and array.size == run.batch:
        return OutputKind.SCORE
    if array.ndim not in (2, 3, 4) or array.shape[1 if array.ndim == 4 else -1] < 2:
        return OutputKind.VALUES
    return _kind_of_vectors(name, origins[0], is_one_row_each)


def _kind_of_vectors(name: str, origin: ir.Value, is_one_row_each: bool) -> OutputKind:
    if is_named_as_class_scores(name):
        return OutputKind.CLASSES
    if not is_one_row_each:
        is_softmax_over_classes = op_of(origin.producer()) in ("LogSoftmax", "Softmax")
        return OutputKind.CLASSES if is_softmax_over_classes else OutputKind.VALUES
    if _EMBEDDING_NAME.search(name) or _is_normalized(origin):
        return OutputKind.EMBEDDING
    return OutputKind.CLASSES if _is_from_a_class_layer(origin) else OutputKind.VALUES


def _is_from_a_class_layer(value: ir.Value, depth: int = 4) -> bool:
    """Return whether a tensor is a last layer's scores, with at most a few terms added to them."""
    node = value.producer()
    op = op_of(node)
    if node is None or not depth or op not in ("Add", "Identity", "If", "Sub"):
        return op in _MAKES_CLASS_SCORES
    terms = branch_results(node, value) if op == "If" else inputs_of(node)
    return any(_is_from_a_class_layer(term, depth - 1) for term in terms)


def _is_normalized(value: ir.Value) -> bool:
    """Return whether a tensor is vectors divided by their L2 norms."""
    node = value.producer()
    if node is None or op_of(node) != "Div":
        return op_of(node) == "LpNormalization"
    while (divisor := node.inputs[-1 if node.op_type == "Div" else 0]) and (node := divisor.producer()):
        if op_of(node) not in ("Clip", "Expand", "Max", "Unsqueeze"):
            break
    return op_of(node) == "ReduceL2"


def _detections(name: str, values: Mapping[str, ir.Value], run: Expected) -> Role | None:
    """Recognize boxes: with their scores in one tensor, as YOLO gives them, or in two, as DETR does."""
    array = run.outputs[name]
    if array.dtype.kind != "f" or array.ndim not in (2, 3):
        return None
    if array.ndim == 3 and (role := _in_one_tensor(run.layout(name), array.shape)):
        return role
    has_candidates = array.ndim == 3 or len(array) != run.batch
    if array.shape[-1] != COORDINATES:
        return _in_pixels_with_scores(array) if has_candidates else None
    return _boxes_alone(name, values, run, is_in_pixels=has_candidates and _are_pixels(array))


def _boxes_alone(name: str, values: Mapping[str, ir.Value], run: Expected, *, is_in_pixels: bool) -> Role | None:
    array = run.outputs[name]
    scores = _scores_of_boxes(name, values, run)
    is_scored_by_sigmoid = scores is not None and array.ndim == 3 and is_made_by(values[scores], "Sigmoid")
    if _BOX_NAME.search(name) or is_scored_by_sigmoid or is_in_pixels:
        return Role(kind=OutputKind.DETECTIONS, scores_output=scores)
    return None


def _are_pixels(coordinates: Array) -> bool:
    """Return whether values with four columns look like boxes in pixels. Some boxes may start outside the image."""
    rows = coordinates.reshape(-1, COORDINATES).astype(np.float32)
    if len(rows) < 2 or not np.isfinite(rows).all():
        return False
    return bool((rows >= 0).mean() > 0.9 and (np.ptp(rows[:, :2], axis=0) > _LEAST_IMAGE_SIZE).all())


def _in_pixels_with_scores(array: Array) -> Role | None:
    """Tell from the values alone an axis on which four coordinates in pixels are followed by scores."""
    for axis in (array.ndim - 1, array.ndim - 2):
        columns = np.moveaxis(array, axis, -1)
        if not COORDINATES < array.shape[axis] <= _MOST_COLUMNS or not _are_pixels(columns[..., :COORDINATES]):
            continue
        rest = columns[..., COORDINATES:].reshape(-1, array.shape[axis] - COORDINATES)
        lowest, highest = rest.min(axis=0), rest.max(axis=0)
        is_score = (lowest >= 0) & (highest <= 1)
        if not is_score[0]:
            is_score = (lowest < 0) & (np.maximum(highest, -lowest) < _LEAST_IMAGE_SIZE)
        # A label, keypoints or a mask's coefficients may follow the scores.
        if count := int(np.cumprod(is_score).sum()):
            scores_at = tuple(range(COORDINATES, COORDINATES + count))
            return Role(kind=OutputKind.DETECTIONS, scores_axis=axis, scores_at=scores_at)
    return None


def _scores_of_boxes(boxes: str, values: Mapping[str, ir.Value], run: Expected) -> str | None:
    """Return the output that has a score, or one for each class, for each of these boxes."""
    candidates = run.outputs[boxes].shape[:-1]
    for name, array in run.outputs.items():
        fits = name != boxes and array.dtype.kind == "f" and candidates in (array.shape, array.shape[:-1])
        if (
            fits
            and not _BOX_NAME.search(name)
            and (is_named_as_class_scores(name) or is_made_by(values[name], "Sigmoid"))
        ):
            return name
    return None


def _in_one_tensor(layout: Layout, shape: tuple[int, ...]) -> Role | None:
    """Find an axis on which four coordinates are followed by probabilities."""
    probabilities = [part.where for part in layout.parts if part.is_probability and part.where is not None]
    if 0 in shape:
        return None
    for axis, first_candidate in ((1, np.s_[0, :, 0]), (2, np.s_[0, 0, :])):
        is_score = np.zeros(shape[axis], bool)
        for where in probabilities:
            # Coordinates may come from a Sigmoid too, but not from the one that gives the scores.
            if not where[first_candidate][:COORDINATES].any():
                is_score |= where[first_candidate]
        if shape[axis] > COORDINATES and is_score[COORDINATES]:
            return Role(
                kind=OutputKind.DETECTIONS, scores_axis=axis, scores_at=tuple(np.flatnonzero(is_score).tolist())
            )
    return None
