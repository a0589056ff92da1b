"""Keeps Ray's own output off a driver's terminal, where its `log_to_driver` and `logging_level` do not."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_log = logging.getLogger(__name__)

_NATIVE_LEVEL = "RAY_BACKEND_LOG_LEVEL"
_STDERR = 2


@contextmanager
def without_cluster_events() -> Iterator[None]:
    """Drop what Ray prints when a worker or a node dies. It goes to standard output, among the results."""
    from ray._private import worker

    was_enabled, worker._worker_logs_enabled = worker._worker_logs_enabled, False
    try:
        yield
    finally:
        worker._worker_logs_enabled = was_enabled


@contextmanager
def muting_native_log() -> Iterator[None]:
    """Make a connection that begins in this block log only fatal errors from C++, unless debug logging is on."""
    if _log.isEnabledFor(logging.DEBUG) or _NATIVE_LEVEL in os.environ:
        yield
        return
    os.environ[_NATIVE_LEVEL] = "fatal"
    # Ray announces the level on standard error as it reads it.
    stderr = os.dup(_STDERR)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        yield
    finally:
        os.dup2(stderr, _STDERR)
        os.close(stderr)
        del os.environ[_NATIVE_LEVEL]


@contextmanager
def without_ray_data_log() -> Iterator[None]:
    """Keep Ray Data's log off the terminal. It still goes to the files in Ray's session folder."""
    logger = logging.getLogger("ray.data")
    consoles = [handler for handler in logger.handlers if isinstance(handler, logging.StreamHandler)]
    for handler in consoles:
        logger.removeHandler(handler)
    try:
        yield
    finally:
        for handler in consoles:
            logger.addHandler(handler)
