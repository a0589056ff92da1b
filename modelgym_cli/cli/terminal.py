"""Writes everything that reaches the terminal: results on stdout; progress, warnings and errors on stderr.

Names and paths come from the user's files, so control characters are shown as escapes. JSON has escapes of its own.
"""

import json
import logging
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stderr
from typing import Any, Protocol, TextIO, TypeVar, cast

from rich.console import Console, RenderableType
from rich.file_proxy import FileProxy
from rich.text import Text

from modelgym_cli.cli.reporters import LineReporter, StatusReporter, progress_bars
from modelgym_cli.cli.status import worker_status
from modelgym_cli.files.escapes import printable, printable_lines
from modelgym_cli.progress import Reporter, current_reporter, reporting_to

SCHEMA_VERSION = 1
# In a pipe nothing is wrapped or cut, so that grep finds whole names.
_PIPE_WIDTH = 10_000
# Starts the later lines of a log message or an exception's, so that none can pass for a line of mgym's.
_CONTINUATION = "  | "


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
    def watching(self, *, shares_screen: bool = False) -> Iterator[None]:
        """Show the library's log and progress while the `with` block runs.

        With `shares_screen` the block writes to stdout, so a bar is drawn only if that goes to a file.
        """
        with (
            _LibraryOutput(self._stderr, sys.stderr).as_stderr(),
            self._showing_log(),
            self._progress_display(shares_screen) as display,
            reporting_to(StatusReporter(display)),
        ):
            yield

    def show(self, result: ResultT, render: Callable[[ResultT], Iterator[RenderableType]]) -> None:
        """Print a command's result, either as JSON or as the lines and tables that `render` yields."""
        if self.as_json:
            self._write_json(result.to_json())
            return
        console = _console(self._stdout)
        with console.capture() as captured:
            for part in render(result):
                console.print(_printable_part(part), soft_wrap=isinstance(part, str | Text))
        # Rich pads the rows of a table with spaces.
        self._stdout.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))

    def fail(self, message: str, hint: str) -> None:
        """Print an error and what to do next. With `--json`, stdout gets them too."""
        self._stderr.print(Text.assemble(("Error: ", "bold red"), printable(message)), soft_wrap=True)
        if hint:
            self._stderr.print(printable(hint), soft_wrap=True)
        if self.as_json:
            self._write_json({"error": {"message": message, "hint": hint}})

    def show_traceback(self, error: BaseException) -> None:
        """Print an exception's traceback, with those of its causes."""
        for part in traceback.format_exception(error):
            is_message = not part[0].isspace()
            text = printable_lines(part.removesuffix("\n"), _CONTINUATION if is_message else "")
            self._stderr.print(text, soft_wrap=True)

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

    def _progress_display(self, shares_screen: bool) -> AbstractContextManager[Reporter]:
        # A terminal or a pipe, which may well end at one, cannot seek.
        if self.quiet or (shares_screen and self._stderr.is_terminal and not self._stdout.seekable()):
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


def _printable_part(part: RenderableType) -> RenderableType:
    """Escape one line of a result. `views.table` has done so for a table's cells."""
    if isinstance(part, str):
        return printable(part)
    if isinstance(part, Text) and (escaped := printable(part.plain)) != part.plain:
        return Text(escaped, part.style)
    return part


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


class _LibraryOutput(FileProxy):
    """Stands in for stderr, and passes what other libraries write there to the console, escaped."""

    def write(self, text: str) -> int:
        super().write(printable_lines(text.expandtabs()))
        return len(text)

    def isatty(self) -> bool:
        """Say no, so that libraries add no colours."""
        return False

    @contextmanager
    def as_stderr(self) -> Iterator[None]:
        """Take stderr's place while the `with` block runs."""
        try:
            with redirect_stderr(cast(TextIO, self)):
                yield
        finally:
            self.flush()


class _ConsoleHandler(logging.Handler):
    """Logs through the console that draws the progress bars, so that lines appear above them."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno <= logging.DEBUG:
            message = printable_lines(record.getMessage().rstrip("\n"), _CONTINUATION)
        else:
            message = printable(record.getMessage())
        label = ""
        if record.levelno >= logging.WARNING:
            # A command may read its samples or rewrite its graph several times.
            if message in self._warnings:
                return
            self._warnings.add(message)
            label = "Warning: "
        self._console.print(Text.assemble((label, "bold yellow"), message), soft_wrap=True)
