"""Passes TensorRT's log to Python's, and keeps what it said for error messages."""

import functools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from modelgym_cli.trt.sdk import Sdk

_default_logger = logging.getLogger("modelgym_cli.tensorrt")


@dataclass(eq=False, kw_only=True)
class Transcript:
    """What TensorRT logged during one piece of work."""

    logger: Any
    """Where each message is passed on to: a `logging.Logger`, or the caller's own TensorRT logger."""
    thread: int = field(default_factory=threading.get_ident)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def first_error(self) -> str:
        """Return the first error as one short line, for a message."""
        if not self.errors:
            return "it gave no reason"
        return " ".join(self.errors[0].split())[:500]


_open: list[Transcript] = []


@contextmanager
def transcript(logger: Any = None) -> Iterator[Transcript]:
    """Collect what TensorRT logs inside the block. With no `logger`, the enclosing transcript's is used."""
    if not logger:
        enclosing = _innermost_on_this_thread()
        logger = enclosing.logger if enclosing else _default_logger
    record = Transcript(logger=logger)
    _open.append(record)
    try:
        yield record
    finally:
        _open.remove(record)


@functools.cache
def sdk_logger(sdk: Sdk) -> Any:
    """Return the process's one TensorRT logger. TensorRT keeps the first that it sees, and ignores later ones."""

    class Logger(sdk.api.ILogger):  # type: ignore[misc, name-defined]
        def log(self, severity: Any, message: str) -> None:
            for record in _recipients():
                _deliver(record, severity, message)

    logger = Logger()
    sdk.api.init_libnvinfer_plugins(logger, "")
    return logger


def _innermost_on_this_thread() -> Transcript | None:
    thread = threading.get_ident()
    # Other threads change the list, so go through a copy.
    for record in _open[::-1]:
        if record.thread == thread:
            return record
    return None


def _recipients() -> list[Transcript]:
    """Return who gets a message: the work on this thread, or everyone if it comes from TensorRT's own threads."""
    if record := _innermost_on_this_thread():
        return [record]
    return list(_open) or [Transcript(logger=_default_logger)]


def _deliver(record: Transcript, severity: Any, message: str) -> None:
    if severity.name in ("INTERNAL_ERROR", "ERROR"):
        record.errors.append(message)
    elif severity.name == "WARNING":
        record.warnings.append(message)
    if not isinstance(record.logger, logging.Logger):
        record.logger.log(severity, message)
    elif severity.name != "VERBOSE":
        # What matters is raised as an error in mgym's own words, so the rest is detail.
        record.logger.debug("TensorRT %s: %s", severity.name.lower(), message)
