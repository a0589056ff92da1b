"""Chooses the writer for an output, and puts its file in place only when it is whole."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

from modelgym_cli.api.pipeline.results import Results
from modelgym_cli.api.run.array_files import NpyWriter, NpzWriter
from modelgym_cli.api.run.record_files import JsonLinesWriter, ParquetWriter
from modelgym_cli.errors import InputError, require
from modelgym_cli.files.outputs import atomic_write

STDOUT = Path("-")
_SUFFIXES = (".npy", ".npz", ".jsonl", ".parquet")


class Writer(Protocol):
    """Writes results as they come."""

    def write(self, results: Results) -> int:
        """Add a window's results, and return their number."""
        ...

    def finish(self) -> None:
        """Write whatever had to wait for the end."""
        ...


def check_format(output: Path) -> None:
    """Refuse an output that mgym cannot write, before any work is done."""
    if output != STDOUT and output.suffix.lower() not in _SUFFIXES:
        raise InputError(
            f"mgym does not write results to a file like {output}.",
            "End its name in .npy, .npz, .jsonl or .parquet, or give - for JSON lines on standard output.",
        )
    if output.suffix.lower() == ".parquet":
        require("pyarrow", "data", "Writing Parquet")


@contextmanager
def open_writer(output: Path, names: Sequence[Path] | None) -> Iterator[Writer]:
    """Yield the writer for an output. `names` are the samples' files, if each has its own."""
    with ExitStack() as cleanup:
        file = sys.stdout.buffer if output == STDOUT else cleanup.enter_context(atomic_write(output))
        writer: Writer
        match output.suffix.lower():
            case ".npy":
                writer = NpyWriter(file)
            case ".npz":
                writer = NpzWriter(file, output.parent, cleanup)
            case ".parquet":
                writer = ParquetWriter(file, names, cleanup)
            case _:
                writer = JsonLinesWriter(file, names)
        yield writer
        writer.finish()
