"""Reads what `--data` names as a stream of single samples."""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelgym_cli.api.pipeline.pipeline import Pipeline
from modelgym_cli.api.run.cluster import ClusterPipeline
from modelgym_cli.data.frozen import check_frozen_arrays
from modelgym_cli.data.numpy_files import read_arrays
from modelgym_cli.data.rows import read_rows
from modelgym_cli.data.sources import Kind, find_samples
from modelgym_cli.data.tool_files import read_polygraphy
from modelgym_cli.errors import InputError
from modelgym_cli.files.stdin import STDIN
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.settings.tasks import TaskName
from modelgym_cli.tensors.batching import batch_range, per_sample_inputs
from modelgym_cli.tensors.feeds import Feed, conform
from modelgym_cli.tensors.signature import TensorSpec

_log = logging.getLogger(__name__)

_ONE_SAMPLE_A_LINE = (".txt", ".jsonl", ".ndjson")
_ROWS_READ_AT_ONCE = AxisRange(1, 16, 16)


class Inputs:
    """The samples of one run.

    Attributes:
        names: Each sample's file, for images and audio.
        blank_lines: How many were skipped so far.
    """

    def __init__(self, path: Path, column: str | None) -> None:
        self.kind, self.files = find_samples(path)
        self.label = "standard input" if path == STDIN else str(path)
        self.names = self.files if self.kind in (Kind.IMAGES, Kind.AUDIO) else None
        self.blank_lines = 0
        self._column = column
        if column is not None and self.kind is not Kind.TEXT:
            _log.warning("--column has no effect on %s, which holds %s.", path, self.kind)

    def samples(self, pipeline: Pipeline | ClusterPipeline) -> Iterator[Any]:
        """Return the samples as the pipeline takes them. A row that cannot be read is its `InputError`."""
        if self.names:
            return iter(self.names)
        if self.kind is Kind.TEXT:
            # An entity's span must count the characters of the text as the file has it.
            return self._texts(keep_indent=pipeline.task is TaskName.TOKEN_CLASSIFICATION)
        check_frozen_arrays(self.files, pipeline.removed_inputs)
        return self._arrays(pipeline.inputs)

    def estimate_count(self) -> int | None:
        """Return about how many samples there are, where that is cheap to find out."""
        if self.names:
            return len(self.names)
        if all(file.suffix.lower() in _ONE_SAMPLE_A_LINE and file.is_file() for file in self.files):
            return sum(map(_count_lines, self.files)) or None
        return None

    def located(self, problem: InputError, index: int) -> InputError:
        """Return a problem with words that say which sample has it, unless it names its file already."""
        files = [self.names[index]] if self.names else self.files
        if problem.message.lower().startswith(self.label) or any(str(file) in problem.message for file in files):
            return problem
        place = files[0] if self.names else f"{self.label}, sample {index}"
        return InputError(f"{place}: {problem.message}", problem.hint)

    def _texts(self, keep_indent: bool) -> Iterator[Any]:
        for file in self.files:
            for texts, _, _, problem, indent in read_rows(file, self._column, on_blank=self._count_blank_line):
                if problem or len(texts) > 1:
                    yield problem or texts
                else:
                    yield " " * indent + texts[0] if keep_indent else texts[0]

    def _count_blank_line(self) -> None:
        self.blank_lines += 1

    def _arrays(self, inputs: tuple[TensorSpec, ...]) -> Iterator[Feed]:
        per_sample = per_sample_inputs(inputs)
        has_batch = batch_range(per_sample) is not None
        # The pipeline makes its own batches, so the file's may have any number of rows.
        any_rows = [
            TensorSpec(spec.name, spec.dtype, ("rows", *spec.axes[1:])) if spec in per_sample else spec
            for spec in inputs
        ]
        for file in self.files:
            if self.kind is Kind.POLYGRAPHY:
                feeds = read_polygraphy(file)
            else:
                feeds = read_arrays(file, inputs, _ROWS_READ_AT_ONCE if has_batch else None)
            for feed in feeds:
                try:
                    checked = conform(feed, any_rows if has_batch else inputs, round_floats=True)
                except InputError as error:
                    raise InputError(f"{file}: {error.message}", error.hint) from None
                yield from _rows_of(checked, [spec.name for spec in per_sample]) if has_batch else [checked]


def _rows_of(feed: Feed, per_sample: list[str]) -> Iterator[Feed]:
    for row in zip(*(feed[name] for name in per_sample), strict=True):
        yield feed | dict(zip(per_sample, row, strict=True))


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(functools.partial(file.read, 2**16), b""))
