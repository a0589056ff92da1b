"""`mgym run`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from modelgym_cli.cli import views
from modelgym_cli.cli.options import LoadingOptions, ReadingOptions, TerminalOptions, option
from modelgym_cli.cli.status import worker_status
from modelgym_cli.errors import InputError
from modelgym_cli.settings.tasks import TaskName

if TYPE_CHECKING:
    from modelgym_cli.api.run.run import RunResult


def run(
    *,
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="An engine, or an ONNX file for ONNX Runtime.", show_default=False)
    ],
    data: Annotated[
        Path, option(None, "--data", metavar="PATH", help="Texts, images, audio or arrays. - is standard input.")
    ],
    output: Annotated[
        Path,
        option(
            None,
            "--output",
            "-o",
            metavar="FILE",
            help="A .npy, .npz, .jsonl or .parquet file.",
            default="- for stdout",
        ),
    ] = Path("-"),
    keep_going: Annotated[
        bool, option(None, "--keep-going", help="Give a bad sample an error record, instead of stopping.")
    ] = False,
    batch_size: Annotated[
        int | None, option(None, "--batch-size", metavar="N", help="The most samples in one run.")
    ] = None,
    task: Annotated[
        str | None, option("Answers", "--task", metavar="NAME", help=f"{', '.join(TaskName)}.", default="the model's")
    ] = None,
    output_name: Annotated[
        str | None, option("Answers", "--output-name", metavar="NAME", help="The output to use, of several.")
    ] = None,
    pooling: Annotated[
        str | None, option("Answers", "--pooling", metavar="MODE", help="Embed token vectors by mean, cls or max.")
    ] = None,
    normalize: Annotated[bool, option("Answers", "--normalize", help="Scale embeddings to length 1.")] = False,
    threshold: Annotated[
        float | None, option("Answers", "--threshold", metavar="X", help="The lowest score of a detection to keep.")
    ] = None,
    iou: Annotated[
        float | None, option("Answers", "--iou", metavar="X", help="The overlap above which NMS drops a detection.")
    ] = None,
    seq_len: Annotated[
        int | None, option("Data", "--seq-len", metavar="N", help="Cut texts to N tokens.", default="the model's limit")
    ] = None,
    reading: ReadingOptions,
    loading: LoadingOptions,
    terminal: TerminalOptions,
) -> None:
    """Turn texts, images or audio into answers: embeddings, labels, entities, boxes or transcripts."""
    from modelgym_cli.api.run.run import run as write_answers
    from modelgym_cli.api.run.writers import STDOUT

    if output == STDOUT and terminal.as_json:
        raise InputError("--json and the answers cannot share standard output.", "Add -o FILE, or drop --json.")
    worker_status.growing_output = output
    try:
        with terminal.watching(shares_screen=output == STDOUT):
            result = write_answers(
                model,
                data,
                output,
                column=reading.column,
                keep_going=keep_going,
                task=task,
                processor=reading.processor,
                max_tokens=seq_len,
                batch_size=batch_size,
                output_name=output_name,
                pooling=pooling,
                normalize=normalize,
                threshold=threshold,
                iou=iou,
                mean=reading.mean,
                std=reading.std,
                engine_options=loading,
            )
    except BrokenPipeError:
        # The reader has all that it wants, as with `| head`. Python's last flush must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    if output != STDOUT:
        terminal.show(result, _render)


def _render(result: "RunResult") -> Iterator[RenderableType]:
    facts = [views.counted(result.samples, "sample"), result.task, f"{result.samples_per_second:,.1f} a second"]
    if result.truncated:
        facts.append(f"{result.truncated} truncated")
    if result.failed:
        facts.append(f"{result.failed} bad")
    yield views.headline("Wrote", f"{result.output} ({', '.join(facts)})")
