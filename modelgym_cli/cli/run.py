"""`mgym run`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from modelgym_cli.cli import views
from modelgym_cli.cli.answer_options import AnswerFlags
from modelgym_cli.cli.options import LoadingOptions, ReadingOptions, TerminalOptions, option
from modelgym_cli.cli.status import worker_status
from modelgym_cli.errors import InputError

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
    ray: Annotated[
        str | None,
        option(None, "--ray", metavar="HOST:PORT", help="Spread the samples over this Ray cluster."),
    ] = None,
    answers: AnswerFlags,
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
                ray=ray,
                processor=reading.processor,
                mean=reading.mean,
                std=reading.std,
                engine_options=loading,
                **answers,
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
