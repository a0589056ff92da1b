"""Writes outputs whole or not at all, and cleans up after processes that were killed."""

import errno
import fcntl
import glob
import logging
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from modelgym_cli.errors import InputError, MgymError, UnavailableError

_log = logging.getLogger(__name__)

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LOCK_SUPPORT = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_SCRATCH_PREFIX = "mgym-scratch-"
_LOCK_FILE = ".mgym.lock"
# The owner of a temporary file locks it within this many seconds of making it.
_SECONDS_TO_LOCK = 2


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path] = ()) -> None:
    """Fail now, not after minutes of work, if an output cannot be written or would replace an input."""
    roles = dict.fromkeys(inputs, "an input")
    for output in outputs:
        for other, role in roles.items():
            if _same_file(output, other):
                raise InputError(f"The output {output} is also {role}.", "Choose another name for it.")
        try:
            _check_writable(output)
        except OSError as error:
            raise write_error(output, error) from error
        roles[output] = "another output"


def _same_file(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return one.resolve() == other.resolve()


def _check_writable(output: Path) -> None:
    if output.is_dir():
        raise InputError(f"The output {output} is a folder.", "Give a file name inside it.")
    if output.exists() and not output.is_file():
        raise InputError(f"The output {output} is a device or a pipe.", "Give the name of a plain file.")
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {output}: {folder} is not a writable folder.", "Choose another output path.")
    # Root has every permission, even where a file system takes no new file.
    tempfile.TemporaryFile(dir=folder).close()


@dataclass(frozen=True, kw_only=True)
class TemporaryFile:
    """A hidden file that is being written, beside the path that it will replace."""

    file: BinaryIO
    path: Path
    destination: Path

    def sync(self) -> None:
        """Wait until everything written so far is on disk."""
        self.file.flush()
        os.fsync(self.file.fileno())

    def commit(self) -> None:
        """Rename the file to its destination, in one step."""
        self.sync()
        self.path.replace(self.destination)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only once it is whole and on disk."""
    with temporary_file_for(path) as temporary:
        yield temporary.file
        temporary.commit()


@contextmanager
def temporary_file_for(destination: Path) -> Iterator[TemporaryFile]:
    """Yield a temporary file, which is deleted unless it is committed.

    Those that killed processes left for the same destination are deleted first.
    """
    path = destination.with_name(f"{_partial_prefix(destination)}{secrets.token_hex(4)}.partial")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        remove_partial_files(destination)
        try:
            with path.open("x+b") as file:
                _try_lock(file.fileno(), fcntl.LOCK_EX)
                yield TemporaryFile(file=file, path=path, destination=destination)
        finally:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise write_error(destination, error) from error


def remove_partial_files(destination: Path, min_age: float = _SECONDS_TO_LOCK) -> None:
    """Delete the temporary files that killed processes left for a destination, if they are this many seconds old."""
    pattern = f"{glob.escape(_partial_prefix(destination))}????????.partial"
    _remove_abandoned(destination.parent.glob(pattern), min_age)


def _partial_prefix(destination: Path) -> str:
    return f".{destination.name[:50]}."


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder. Those that killed processes left are deleted, since each can hold a whole model."""
    try:
        _remove_abandoned(Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"))
        folder = tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, ignore_cleanup_errors=True)
    except OSError as error:
        raise UnavailableError(f"There is no room for temporary files: {error.strerror}.", "Set TMPDIR.") from error
    with folder as name, _open_descriptor(Path(name)) as descriptor:
        _try_lock(descriptor, fcntl.LOCK_SH)
        yield Path(name)


def remove_if_empty(folders: Iterable[Path]) -> None:
    """Delete those of the folders that hold nothing."""
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _remove_abandoned(paths: Iterable[Path], min_age: float = _SECONDS_TO_LOCK) -> None:
    """Delete this user's temporary files and folders whose owner has died, which frees its lock on them."""
    for path in paths:
        with suppress(OSError), _open_descriptor(path) as descriptor:
            status = os.fstat(descriptor)
            is_just_made = abs(time.time() - status.st_mtime) < min_age
            if status.st_uid != os.getuid() or is_just_made:
                continue
            if not _try_lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB):
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _try_lock(descriptor: int, operation: int) -> bool:
    """Return whether the lock was taken. Some network file systems have no locks, and work goes on without."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError:
        return False
    return True


@contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def folder_lock(folder: Path, if_taken: str | None = None, *, if_waiting: str | None = None) -> Iterator[None]:
    """Let one process at a time work in a folder. Another waits, or is refused with the message `if_taken`.

    One that has to wait logs the message `if_waiting` first.
    The lock is on a hidden file and not on the folder, which `flock FOLDER mgym ...` would be holding.
    """
    import filelock  # Slow to import, and commands that only read have no use for it.

    lock_file = folder / _LOCK_FILE
    lock = filelock.FileLock(lock_file, poll_interval=0.01, fallback_to_soft=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            if if_taken:
                raise InputError(if_taken, "Wait for it, or write elsewhere.") from None
            if if_waiting:
                _log.info("%s", if_waiting)
            lock.acquire()
    except OSError as error:
        # Some network file systems have no locks, and work goes on without.
        if error.errno not in _NO_LOCK_SUPPORT:
            raise write_error(folder, error) from error
    try:
        yield
    finally:
        # Deleting it before the release is safe: filelock starts again if the file that it locked is gone.
        with suppress(OSError):
            lock_file.unlink()
        lock.release()


def write_error(path: Path, error: OSError) -> MgymError:
    """Return the error to raise for a failed write. A full disk is the machine's fault, and the rest the path's."""
    if error.errno in NO_ROOM:
        return UnavailableError(
            f"There is no room to write {path}: {error.strerror}.",
            "Free some space, or write elsewhere. TMPDIR moves the temporary files.",
        )
    return InputError(f"Cannot write {path}: {error.strerror}.", "Choose another output path.")
