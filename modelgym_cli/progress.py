"""Lets the library report long work without knowing who is watching."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Reporter:
    """Receives progress, and shows none of it. Subclass it and pass it to `reporting_to` to follow long work."""

    def start(self, description: str, total: int | None, *, minor: bool = False) -> int:
        """Begin a task, and return the id that `advance` and `finish` will be given. Tasks may overlap.

        Args:
            description: What is being done, such as "Building engine".
            total: The number of steps, or None if it is not known.
            minor: Whether the task is too short-lived for a log.
        """
        return 0

    def advance(self, task: int, steps: int) -> None:
        """Count finished steps.

        Args:
            task: The id that `start` returned.
            steps: How many were finished since the last call.
        """

    def finish(self, task: int) -> None:
        """End a task, whether or not it succeeded.

        Args:
            task: The id that `start` returned.
        """


_reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)


def current_reporter() -> Reporter:
    """Return the reporter of the innermost `reporting_to` block, or a silent one."""
    return _reporter.get() or Reporter()


@contextmanager
def reporting_to(reporter: Reporter) -> Iterator[None]:
    """Send the progress of the work inside this `with` block to a reporter.

    Args:
        reporter: The object to tell when each task starts, advances and finishes.
    """
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)


@contextmanager
def task(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Report the `with` block as one task, and yield a function that counts its finished steps."""
    reporter = current_reporter()
    task_id = reporter.start(description, total)
    try:
        yield lambda steps: reporter.advance(task_id, steps)
    finally:
        reporter.finish(task_id)
