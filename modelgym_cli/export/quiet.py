"""Keeps PyTorch's and transformers' own output off the terminal."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator

_log = logging.getLogger(__name__)

_LIBRARIES = ("huggingface_hub", "onnx_ir", "onnxscript", "timm", "torch", "transformers")


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Discard what the libraries print, warn of and log. With debug logging on, send it all to standard error."""
    if _log.isEnabledFor(logging.DEBUG):
        # Standard output belongs to results.
        with contextlib.redirect_stdout(sys.stderr):
            yield
        return
    with (
        contextlib.redirect_stdout(io.StringIO()),
        # Progress bars and graph dumps are written straight to standard error.
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(),
        _silenced_loggers(),
    ):
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def _silenced_loggers() -> Iterator[None]:
    # A child logger may have a level of its own, so silencing its parent is not enough.
    children = [name for name in logging.root.manager.loggerDict if name.partition(".")[0] in _LIBRARIES]
    with contextlib.ExitStack() as stack:
        for name in {*_LIBRARIES, *children}:
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
