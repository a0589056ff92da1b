"""Feeds texts to a model: all at once to a packed engine, and sorted by length to any other."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from modelgym_cli.api.pipeline.feeder import Feeder, Part, Window, attempt, split_problems
from modelgym_cli.api.pipeline.model import LoadedModel
from modelgym_cli.api.pipeline.token_limit import token_limit
from modelgym_cli.data.sentence_config import TextSettings, read_text_settings
from modelgym_cli.data.text import TextEncoder, Tokens, token_input
from modelgym_cli.errors import InputError
from modelgym_cli.settings.shapes import ShapeProfile
from modelgym_cli.settings.tasks import TaskName
from modelgym_cli.tasks.registry import TASKS
from modelgym_cli.tasks.task import Batch
from modelgym_cli.tensors.feeds import Array
from modelgym_cli.tensors.packing import packing_of
from modelgym_cli.tensors.padding import without_padding
from modelgym_cli.tensors.signature import AxisLimit, TensorSpec
from modelgym_cli.trt.runtime.ragged_shapes import PartShape, PartShapes

_log = logging.getLogger(__name__)

_EARLIER_EXPORT = (
    "An earlier mgym exported this model without its prompt and the length at which its library cuts texts, "
    "so embeddings may differ from that library's. Export it again, or add --processor."
)
_ENGINE_WINDOW = 4096
# ONNX Runtime takes so long over a text that more of them waiting would only take memory.
_CPU_WINDOW = 256
# A window is smaller where its outputs could hold more values than this, as a vector for each token does.
_VALUES_IN_A_WINDOW = 2**24
# What an output axis of unknown size is taken to hold, for that estimate.
_UNKNOWN_AXIS = 1024
# ONNX Runtime gains no speed from larger runs, and keeps the memory of its largest for good.
_USUAL_ROWS = 32
_TOKENS_IN_A_RUN = 1024


class TextFeeder(Feeder):
    """Takes strings, and pairs of strings."""

    def __init__(self, model: LoadedModel, task: TaskName, *, batch_size: int | None, max_tokens: int | None) -> None:
        super().__init__(model.runner)
        self._ids = token_input(model.signature)
        rows = model.rows(batch_size, _USUAL_ROWS)
        if rows is None:
            raise InputError("The model's inputs share no batch axis, so text cannot fill them.", "Give a .npz file.")
        self._rows = rows
        self._tokens_in_a_run = math.inf if batch_size else _TOKENS_IN_A_RUN
        is_sentence_model = task in (TaskName.EMBEDDING, TaskName.RERANKING)
        self._settings = read_text_settings(model.processor) if is_sentence_model else TextSettings()
        if task is TaskName.EMBEDDING and model.recorded_task and not model.processor.config():
            _log.warning(_EARLIER_EXPORT)
        self._with_spans = TASKS[task].needs_spans
        self._needs_pairs = task is TaskName.RERANKING
        self.max_tokens, hint = token_limit(model, self._settings, max_tokens)
        self.truncation_note = f"{self.max_tokens} tokens. {hint}"
        self._encoder = TextEncoder(model.signature, model.processor, self.max_tokens)
        if self.max_tokens <= self._encoder.special_tokens(is_pair=True):
            raise InputError(f"{self.max_tokens} tokens leave no room for a text.", "Give a larger --seq-len.")
        self._shortest = _shortest_length(model, self._ids)
        self._multiple = model.signature.limit_of(self._ids.axis_name(1)).multiple
        self._is_packed = packing_of(model.runner) is not None
        self._shapes = None
        if model.runner.profiles and self._encoder.has_mask:
            bounds = [profile[self._ids.name] for profile in model.runner.profiles]
            self._shapes = PartShapes(_within_rows(bounds, batch_size), self._multiple)
        values = sum(self._values_in_a_row(spec) for spec in model.signature.outputs)
        largest = _ENGINE_WINDOW if model.runner.profiles else max(_CPU_WINDOW, rows.max)
        self.window_size = max(rows.min, min(largest, _VALUES_IN_A_WINDOW // values))

    def prepare(self, samples: Sequence[Any]) -> Window:
        positions, texts, problems = self._checked(samples)
        tokens = self._encoder.encode(self._as_the_library_would(texts), with_spans=self._with_spans)
        for place in positions[tokens.lengths == 0].tolist():
            problems[place] = InputError("A text gives no tokens.", "Leave it out.")
        parts = []
        for rows, shape in self._runs(tokens):
            parts.append(
                Part(
                    positions=positions[rows],
                    feed=self._encoder.feed(tokens, np.resize(rows, shape.rows), shape.length),
                    samples=[tokens.spanned[row] for row in rows] if self._with_spans else (),
                    lengths=tokens.lengths[rows],
                )
            )
        return Window(size=len(samples), parts=parts, problems=problems, truncated=int(tokens.is_cut.sum()))

    def run(self, part: Part) -> Batch:
        batch = super().run(part)
        assert part.lengths is not None
        length = part.feed[self._ids.name].shape[1]
        outputs = dict(batch.outputs)
        per_token = [
            spec.name for spec in self._runner.outputs if self._counts_tokens(spec, outputs[spec.name], length)
        ]
        for name in per_token:
            is_real = np.arange(part.lengths.max()) < part.lengths[:, None]
            outputs[name] = without_padding(outputs[name][:, : is_real.shape[1]], is_real)
        return replace(batch, outputs=outputs, lengths=part.lengths, per_token=frozenset(per_token))

    def _checked(self, samples: Sequence[Any]) -> tuple[Array, Sequence[Any], dict[int, InputError]]:
        """Set the bad samples aside. A window of plain strings is checked with no Python step for each."""
        if not self._needs_pairs and set(map(type, samples)) == {str} and _is_unicode("".join(samples)):
            return np.arange(len(samples)), samples, {}
        return split_problems([attempt(self._text_or_pair, sample) for sample in samples])

    def _text_or_pair(self, sample: Any) -> str | tuple[str, ...]:
        texts = sample if isinstance(sample, tuple | list) else [sample]
        if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
            raise InputError(f"A sample is not a text: {sample!r:.60}.", "Give a string, or a pair of strings.")
        if not _is_unicode("".join(texts)):
            raise InputError(f"A text is not valid Unicode: {sample!r:.60}.", "Decode it with its own encoding.")
        if self._needs_pairs and len(texts) == 1:
            raise InputError(
                "A reranker scores pairs, and this sample is one text.",
                "Give a query and a passage, as with --column query,passage. Or use --task text-classification.",
            )
        if self._with_spans and len(texts) == 2:
            raise InputError("Entities are spans of one text, and this sample is a pair.", "Give one column.")
        return str(texts[0]) if len(texts) == 1 else tuple(texts)

    def _as_the_library_would(self, texts: Sequence[Any]) -> Sequence[Any]:
        if prompt := self._settings.prompt:
            texts = [prompt + text if isinstance(text, str) else (prompt + text[0], text[1]) for text in texts]
        if self._settings.is_lower_case:
            texts = [text.lower() if isinstance(text, str) else (text[0].lower(), text[1].lower()) for text in texts]
        return texts

    def _runs(self, tokens: Tokens) -> Iterator[tuple[Array, PartShape]]:
        """Yield the numbers of each run's texts, and the shape to pad them to."""
        remaining = np.flatnonzero(tokens.lengths)
        if not self._is_packed:
            remaining = remaining[np.argsort(-tokens.lengths[remaining], kind="stable")]
        while len(remaining):
            shape, count = self._next_run(tokens.lengths[remaining])
            yield remaining[:count], shape
            remaining = remaining[count:]

    def _next_run(self, lengths: Array) -> tuple[PartShape, int]:
        """Return the shape for the first of the texts with these lengths, and how many of them it takes."""
        longest = int(lengths.max())
        if self._is_packed:
            return PartShape(len(lengths), longest), len(lengths)
        if self._shapes:
            shape = self._shapes.cheapest(min(len(lengths), self._rows.max), longest)
            return shape, shape.rows
        length = max(longest + -longest % self._multiple, self._shortest)
        count = int(min(len(lengths), self._rows.max, max(self._rows.min, self._tokens_in_a_run / length)))
        if not self._encoder.has_mask and longest > self._shortest:
            # With no mask the model would read the padding, so only texts of one length share a run.
            count = int(np.count_nonzero(lengths[:count] == longest))
        return PartShape(max(count, self._rows.min), length), count

    def _counts_tokens(self, spec: TensorSpec, output: Array, length: int) -> bool:
        """Whether an output's second axis is the sequence, and not a width that happens to equal its length."""
        if output.shape[1:2] != (length,) or len(spec.axes) < 2:
            return False
        sequence = self._ids.axes[1]
        if output.ndim == 2:
            return spec.axes[1] == sequence and not isinstance(sequence, int)
        return spec.axes[1] == sequence or not isinstance(spec.axes[1], int)

    def _values_in_a_row(self, spec: TensorSpec) -> int:
        sizes = [axis if isinstance(axis, int) else _UNKNOWN_AXIS for axis in spec.axes[1:]]
        if sizes and not isinstance(spec.axes[1], int):
            sizes[0] = self.max_tokens
        return max(1, math.prod(sizes))


def _shortest_length(model: LoadedModel, ids: TensorSpec) -> int:
    if isinstance(ids.axes[1], int):
        return ids.axes[1]
    if model.runner.profiles:
        return min(profile[ids.name].min[1] for profile in model.runner.profiles)
    return model.signature.axis_limits.get(ids.axis_name(1), AxisLimit()).min


def _within_rows(profiles: Sequence[ShapeProfile], most: int | None) -> list[ShapeProfile]:
    """Narrow each profile to runs of at most `most` rows, as far as it allows."""
    narrowed = []
    for bounds in profiles:
        rows = max(bounds.min[0], min(bounds.max[0], most or bounds.max[0]))
        narrowed.append(replace(bounds, opt=bounds.min, max=(rows, bounds.max[1])))
    return narrowed


def _is_unicode(text: str) -> bool:
    """Whether a string holds no lone surrogate, which a tokenizer refuses."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
