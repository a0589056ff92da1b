"""Streams samples through a `Pipeline` into a writer."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli import progress
from modelgym_cli.api.pipeline.overlap import overlapped
from modelgym_cli.api.pipeline.pipeline import Pipeline
from modelgym_cli.api.pipeline.results import Results
from modelgym_cli.api.run.cluster import ClusterPipeline, cluster_pipeline
from modelgym_cli.api.run.inputs import Inputs
from modelgym_cli.api.run.writers import STDOUT, check_format, open_writer
from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.files.outputs import check_outputs
from modelgym_cli.files.stdin import STDIN, STDIN_FILE

_log = logging.getLogger(__name__)

_PROBLEMS_SHOWN = 10


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """What `run` wrote."""

    output: Path
    """The file, or `-` for standard output."""
    task: str
    """What the answers are."""
    samples: int
    """The number of results, which is that of the samples."""
    truncated: int
    """How many samples were too long, and were cut."""
    failed: int
    """How many were bad, and got an error record."""
    blank_lines: int
    """How many blank lines were skipped, since they are not samples."""
    seconds: float
    """The time from the first sample to the finished file."""
    load_seconds: float
    """The time before that, to load the model and its processor."""

    @property
    def samples_per_second(self) -> float:
        """The rate, without the time to load."""
        return self.samples / self.seconds

    def to_json(self) -> dict[str, Any]:
        """Return the document that `--json` prints."""
        return vars(self) | {"output": str(self.output), "samples_per_second": self.samples_per_second}


def run(
    model: StrPath | Pipeline,
    data: StrPath,
    output: StrPath,
    *,
    column: str | None = None,
    keep_going: bool = False,
    ray: str | None = None,
    **options: Any,
) -> RunResult:
    """Write one result for each sample, in order and in constant memory. A file is written whole or not at all.

    Args:
        model: An engine or an ONNX file, or a `Pipeline` that is open already.
        data: A file of texts or arrays, an image, a recording, a folder of any one of those, or `-` for standard input.
        output: A .npy, .npz, .jsonl or .parquet file, or `-` for JSON lines on standard output.
        column: The column or JSON key that holds the text. Two, with a comma between, make a pair.
        keep_going: Give a bad sample an error record, or NaN in an array, instead of stopping.
        ray: The HOST:PORT of a Ray cluster, over whose workers to spread the samples. The output is the same.
        **options: What `Pipeline` takes, for a model that is a path.
    """
    began = time.perf_counter()
    output = Path(output)
    check_format(output)
    inputs = Inputs(Path(data), column)
    if isinstance(model, Pipeline) and options:
        raise InputError(f"{next(iter(options))} cannot change a Pipeline that is open.", "Give it to Pipeline().")
    if isinstance(model, Pipeline) and ray is not None:
        raise InputError("A Pipeline that is open cannot be sent to a cluster.", "Give the model's path.")
    if output != STDOUT:
        # Images and recordings, of which there may be millions, cannot have an output's suffix.
        sources = [] if inputs.names else [STDIN_FILE if file == STDIN else file for file in inputs.files]
        check_outputs([output], sources if isinstance(model, Pipeline) else [Path(model), *sources])
    with ExitStack() as cleanup:
        pipeline: Pipeline | ClusterPipeline
        if isinstance(model, Pipeline):
            pipeline = model
        elif ray is None:
            pipeline = cleanup.enter_context(Pipeline(model, **options))
        else:
            pipeline = cleanup.enter_context(cluster_pipeline(ray, Path(model), options, inputs.kind, output))
        windows = cleanup.enter_context(closing(pipeline.results(inputs.samples(pipeline), inputs.kind)))
        loaded = time.perf_counter()
        tally = _Tally(inputs, keep_going)
        with (
            open_writer(output, inputs.names) as writer,
            progress.task("Running", inputs.estimate_count()) as advance,
            closing(overlapped(writer.write, tally.checked(windows))) as written,
        ):
            for count in written:
                advance(count)
    if inputs.blank_lines:
        _log.warning("Blank lines are not samples: %d skipped in %s.", inputs.blank_lines, inputs.label)
    return RunResult(
        output=output,
        task=pipeline.task,
        samples=tally.samples,
        truncated=tally.truncated,
        failed=tally.failed,
        blank_lines=inputs.blank_lines,
        seconds=time.perf_counter() - loaded,
        load_seconds=loaded - began,
    )


class _Tally:
    """Counts the results on their way to the writer, and decides whether a bad sample ends the run."""

    def __init__(self, inputs: Inputs, keep_going: bool) -> None:
        self._inputs = inputs
        self._keep_going = keep_going
        self.samples = self.truncated = self.failed = 0

    def checked(self, windows: Iterable[Results]) -> Iterator[Results]:
        for results in windows:
            for place in sorted(results.problems):
                self._note(self._inputs.located(results.problems[place], self.samples + place))
            self.samples += results.size
            self.truncated += results.truncated
            yield results
        if not self.samples:
            raise InputError(f"{self._inputs.label} holds no samples.", "Give at least one.")
        if self.failed == self.samples:
            raise InputError(f"Every sample in {self._inputs.label} is bad.", "Check the data, and --column.")
        if self.failed:
            _log.warning("%d of %d samples were bad, and have no answer.", self.failed, self.samples)

    def _note(self, problem: InputError) -> None:
        if not self._keep_going:
            raise InputError(problem.message, f"{problem.hint} --keep-going gives a bad sample an error record.")
        self.failed += 1
        if self.failed <= _PROBLEMS_SHOWN:
            _log.warning("%s", problem.message)
