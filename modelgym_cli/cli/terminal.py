"""Writes everything that reaches the terminal: results on stdout; progress, warnings and errors on stderr."""

import json
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol, TextIO, TypeVar

from rich.console import Console, RenderableType
from rich.text import Text

from modelgym_cli.cli.reporters import LineReporter, StatusReporter, progress_bars
from modelgym_cli.cli.status import worker_status
from modelgym_cli.progress import Reporter, current_reporter, reporting_to

SCHEMA_VERSION = 1
# In a pipe nothing is wrapped or cut, so that grep finds whole names.
_PIPE_WIDTH = 10_000


class Result(Protocol):
    """What a command's library call returns."""

    def to_json(self) -> Mapping[str, Any]:
        """Return the document that `--json` prints."""
        ...


ResultT = TypeVar("ResultT", bound=Result)


class Terminal:
    """One command's stdout and stderr, as `--json`, `--verbose` and `--quiet` set them up."""

    def __init__(self, *, as_json: bool = False, verbose: bool = False, quiet: bool = False) -> None:
        self.as_json = as_json
        self.verbose = verbose
        self.quiet = quiet
        self._stdout = sys.stdout
        self._stderr = _console(sys.stderr)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Show the library's log and progress while the `with` block runs."""
        with self._showing_log(), self._progress_display() as display, reporting_to(StatusReporter(display)):
            yield

    def show(self, result: ResultT, render: Callable[[ResultT], Iterator[RenderableType]]) -> None:
        """Print a command's result, either as JSON or as the lines and tables that `render` yields."""
        if self.as_json:
            self._write_json(result.to_json())
            return
        console = _console(self._stdout)
        with console.capture() as captured:
            for part in render(result):
                console.print(part, soft_wrap=isinstance(part, str | Text))
        # Rich pads the rows of a table with spaces.
        self._stdout.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))

    def fail(self, message: str, hint: str) -> None:
        """Print an error and what to do next. With `--json`, stdout gets them too."""
        self._stderr.print(Text.assemble(("Error: ", "bold red"), message), soft_wrap=True)
        if hint:
            self._stderr.print(hint, soft_wrap=True)
        if self.as_json:
            self._write_json({"error": {"message": message, "hint": hint}})

    def take_over(self) -> None:
        """Prepare to report for a worker that died, perhaps under a progress bar or after its JSON document."""
        if worker_status.json_written:
            self.as_json = False
        if self._stderr.is_terminal:
            self._stderr.show_cursor()
            self._stderr.line()

    @contextmanager
    def _showing_log(self) -> Iterator[None]:
        logger = logging.getLogger("modelgym_cli")
        with ExitStack() as undo:
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(self._log_level())
            undo.enter_context(_handling(logger, _ConsoleHandler(self._stderr)))
            if not self.verbose:
                # With no handler anywhere, Python would print other libraries' warnings.
                undo.enter_context(_handling(logging.root, logging.NullHandler()))
            yield

    def _log_level(self) -> int:
        if self.verbose:
            return logging.DEBUG
        if self.quiet:
            return logging.ERROR
        return logging.INFO

    def _progress_display(self) -> AbstractContextManager[Reporter]:
        if self.quiet:
            return nullcontext(current_reporter())
        if self._stderr.is_terminal:
            return progress_bars(self._stderr)
        return nullcontext(LineReporter(self._stderr))

    def _write_json(self, record: Mapping[str, Any]) -> None:
        document = _with_finite_numbers({"schema_version": SCHEMA_VERSION, **record})
        self._stdout.write(json.dumps(document, indent=2, allow_nan=False) + "\n")
        self._stdout.flush()
        worker_status.json_written = True


def _console(stream: TextIO) -> Console:
    width = None if stream.isatty() else _PIPE_WIDTH
    # Names and paths are the user's text, never markup.
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=width)


def _with_finite_numbers(value: Any) -> Any:
    """Replace NaN and infinities with None at any depth, since JSON has no words for them."""
    if isinstance(value, Mapping):
        return {key: _with_finite_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_finite_numbers(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


@contextmanager
def _handling(logger: logging.Logger, handler: logging.Handler) -> Iterator[None]:
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _ConsoleHandler(logging.Handler):
    """Logs through the console that draws the progress bars, so that lines appear above them."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        label = ""
        if record.levelno >= logging.WARNING:
            # A command may read its samples or rewrite its graph several times.
            if message in self._warnings:
                return
            self._warnings.add(message)
            label = "Warning: "
        self._console.print(Text.assemble((label, "bold yellow"), message), soft_wrap=True)
