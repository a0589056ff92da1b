"""Feeds a model samples that are its inputs already."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from modelgym_cli.api.pipeline.feeder import Feeder, Part, Window, attempt, split_problems
from modelgym_cli.api.pipeline.model import LoadedModel
from modelgym_cli.errors import InputError, listing
from modelgym_cli.tasks.task import Batch
from modelgym_cli.tensors.batching import chunks, fill_batch, per_sample_inputs
from modelgym_cli.tensors.feeds import Feed, conform
from modelgym_cli.tensors.multiples import check_multiples
from modelgym_cli.tensors.signature import TensorSpec

_USUAL_ROWS = 16


class ArrayFeeder(Feeder):
    """Takes dicts of arrays by input name, or bare arrays for a model with one input, without the batch axis.

    Samples share a run if their shapes are equal, and so are the numbers that a batch has only one of.
    """

    def __init__(self, model: LoadedModel, batch_size: int | None) -> None:
        super().__init__(model.runner)
        self._signature = model.signature
        self._inputs = model.signature.inputs
        per_sample = per_sample_inputs(self._inputs)
        self.rows = model.rows(batch_size, _USUAL_ROWS, per_sample)
        """None for a model with no batch axis, whose samples are whole feeds."""
        self.window_size = self.rows.max if self.rows else 1
        self._stacked = [spec.name for spec in per_sample]
        self._numbers = [spec.name for spec in self._inputs if spec not in per_sample]
        if self.rows:
            self._inputs = tuple(
                TensorSpec(spec.name, spec.dtype, spec.axes[1:]) if spec in per_sample else spec
                for spec in self._inputs
            )

    def prepare(self, samples: Sequence[Any]) -> Window:
        positions, feeds, problems = split_problems([attempt(self._conformed, sample) for sample in samples])
        if self.rows is None:
            return Window(size=1, parts=[Part(positions=positions, feed=feed) for feed in feeds], problems=problems)
        groups: dict[Hashable, list[int]] = {}
        for row, feed in enumerate(feeds):
            key = (*(feed[name].shape for name in self._stacked), *(feed[name].tobytes() for name in self._numbers))
            groups.setdefault(key, []).append(row)
        parts = []
        for alike in groups.values():
            for rows in chunks(alike, self.rows.max):
                stacked = {name: np.stack([feeds[row][name] for row in rows]) for name in self._stacked}
                numbers = {name: feeds[rows[0]][name] for name in self._numbers}
                parts.append(Part(positions=positions[rows], feed=fill_batch(stacked, self.rows) | numbers))
        return Window(size=len(samples), parts=parts, problems=problems)

    def run(self, part: Part) -> Batch:
        check_multiples(part.feed, self._signature.inputs, self._signature.axis_limits)
        if self.rows is None:
            outputs = {name: array[None] for name, array in self._runner.run(part.feed).items()}
            return Batch(feed={name: array[None] for name, array in part.feed.items()}, outputs=outputs)
        count = len(part.positions)
        feed = {name: part.feed[name][:count] for name in self._stacked}
        return Batch(feed=feed, outputs=self._outputs(part.feed, count))

    def _conformed(self, sample: Any) -> Feed:
        if not isinstance(sample, Mapping):
            if len(self._inputs) > 1 or isinstance(sample, str | bytes):
                names = listing(spec.name for spec in self._inputs)
                raise InputError(f"A sample is a {type(sample).__name__}.", f"Give a dict with arrays for: {names}.")
            sample = {self._inputs[0].name: sample}
        return conform(sample, self._inputs, round_floats=True)
