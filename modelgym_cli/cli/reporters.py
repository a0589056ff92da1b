"""The command line's reporters of progress: bars for a terminal, lines for a log, and a record for the supervisor."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

from modelgym_cli.cli.status import worker_status
from modelgym_cli.files.escapes import printable
from modelgym_cli.progress import Reporter

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress_bars(console: Console) -> Iterator[Reporter]:
    """Yield a reporter that draws a bar for each task, and erase the bars afterwards."""
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        yield _BarReporter(display)


class _BarReporter(Reporter):
    def __init__(self, display: Progress) -> None:
        self._display = display

    def start(self, description: str, total: int | None, *, minor: bool = False) -> int:
        description = printable(description)
        return self._display.add_task(f"  {description}" if minor else description, total=total)

    def advance(self, task: int, steps: int) -> None:
        self._display.advance(TaskID(task), steps)

    def finish(self, task: int) -> None:
        self._display.remove_task(TaskID(task))


@dataclass(kw_only=True)
class _Counter:
    description: str
    total: int | None
    done: int = 0

    def __str__(self) -> str:
        if self.total:
            return f"{self.description}: {min(self.done, self.total)} of {self.total}"
        return f"{self.description}: {self.done} so far"


class LineReporter(Reporter):
    """Prints a line when a task first starts, and another now and then while it lasts."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._counters: list[_Counter] = []
        self._last_printed = time.monotonic()

    def start(self, description: str, total: int | None, *, minor: bool = False) -> int:
        # A search rewrites and builds once for every trial.
        is_repeat = any(earlier.description == description for earlier in self._counters)
        if not minor and not is_repeat:
            self._print(f"{description} ...")
        self._counters.append(_Counter(description=description, total=total))
        return len(self._counters) - 1

    def advance(self, task: int, steps: int) -> None:
        counter = self._counters[task]
        counter.done += steps
        if time.monotonic() - self._last_printed > _SECONDS_BETWEEN_LINES:
            self._print(str(counter))

    def _print(self, line: str) -> None:
        self._console.print(printable(line), soft_wrap=True)
        self._last_printed = time.monotonic()


class StatusReporter(Reporter):
    """Passes progress on to another reporter, and records the newest task so that a crash can be placed."""

    def __init__(self, inner: Reporter) -> None:
        self._inner = inner
        # The ids are our own, since a silent reporter gives every task the same one.
        self._ids = itertools.count()
        self._inner_ids: dict[int, int] = {}
        self._major_tasks: dict[int, str] = {}

    def start(self, description: str, total: int | None, *, minor: bool = False) -> int:
        task = next(self._ids)
        self._inner_ids[task] = self._inner.start(description, total, minor=minor)
        if not minor:
            self._major_tasks[task] = description
        self._record_newest()
        return task

    def advance(self, task: int, steps: int) -> None:
        self._inner.advance(self._inner_ids[task], steps)

    def finish(self, task: int) -> None:
        self._inner.finish(self._inner_ids.pop(task))
        self._major_tasks.pop(task, None)
        self._record_newest()

    def _record_newest(self) -> None:
        # A copy, since TensorRT reports from threads of its own.
        descriptions = list(self._major_tasks.values())
        worker_status.task = descriptions[-1] if descriptions else ""
