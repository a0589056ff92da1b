"""Writing outputs whole or not at all."""

import errno
import fcntl
import glob
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from modelgym_cli.errors import InputError, MgymError, UnavailableError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SCRATCH = "mgym-scratch-"
_SECONDS_TO_LOCK = 2
_LONGEST_WAIT = 60


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path] = ()) -> None:
    """Fail now, not after minutes of work, if an output cannot be written or would replace an input."""
    taken = dict.fromkeys(inputs, "an input")
    for output in outputs:
        for other, role in taken.items():
            if _same_file(output, other):
                raise InputError(f"The output {output} is also {role}.", "Choose another name for it.")
        if output.is_dir():
            raise InputError(f"The output {output} is a folder.", "Give a file name inside it.")
        if output.exists() and not output.is_file():
            raise InputError(f"The output {output} is a device or a pipe.", "Give the name of a plain file.")
        folder = next(parent for parent in output.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(
                f"Cannot write {output}: {folder} is not a writable folder.", "Choose another output path."
            )
        taken[output] = "another output"


def _same_file(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else one.resolve() == other.resolve()


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes its name only once it is whole and on disk."""
    with drafted(path) as (file, publish):
        yield file
        publish()


@contextmanager
def drafted(path: Path) -> Iterator[tuple[BinaryIO, Callable[[], None]]]:
    """A hidden file, and the function that gives it its name. Drafts that a killed process left are removed."""
    stem = f".{path.name[:50]}."
    partial = path.with_name(f"{stem}{secrets.token_hex(4)}.partial")

    def publish() -> None:
        file.flush()
        os.fsync(file.fileno())
        partial.replace(path)

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent.glob(f"{glob.escape(stem)}????????.partial"))
        try:
            with partial.open("xb") as file:
                _try_lock(file.fileno(), fcntl.LOCK_EX)
                yield file, publish
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise write_error(path, error) from error


def _try_lock(descriptor: int, how: int) -> bool:
    """Some network file systems have no locks, and work goes on without."""
    try:
        fcntl.flock(descriptor, how)
    except OSError:
        return False
    return True


def _is_locked(descriptor: int) -> bool:
    """By another. If not, this takes the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _remove_abandoned(paths: Iterable[Path]) -> None:
    """A live owner holds its lock from a moment after making the file. The kernel frees a dead one's."""
    for path in paths:
        with suppress(OSError), _opened(path) as descriptor:
            facts = os.fstat(descriptor)
            is_ours = facts.st_uid == os.getuid() and time.time() - facts.st_mtime > _SECONDS_TO_LOCK
            if is_ours and _try_lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def folder_lock(folder: Path, if_taken: str | None = None) -> Iterator[None]:
    """One process at a time in this folder. Another waits, or with `if_taken` is refused in those words."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(folder, error) from error
    with _opened(folder) as descriptor:
        # A longer holder is some other program, such as flock(1) around this very command.
        deadline = time.monotonic() + _LONGEST_WAIT
        while _is_locked(descriptor) and time.monotonic() < deadline:
            if if_taken:
                raise InputError(if_taken, "Wait for it, or write elsewhere.")
            time.sleep(0.01)
        yield


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. Those that killed processes left are removed, since each can hold a whole model."""
    try:
        _remove_abandoned(Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"))
        folder = tempfile.TemporaryDirectory(prefix=_SCRATCH, ignore_cleanup_errors=True)
    except OSError as error:
        raise UnavailableError(f"There is no room for temporary files: {error.strerror}.", "Set TMPDIR.") from error
    with folder as name, _opened(Path(name)) as descriptor:
        _try_lock(descriptor, fcntl.LOCK_SH)
        yield Path(name)


def write_error(path: Path, error: OSError) -> MgymError:
    if error.errno in NO_ROOM:
        return UnavailableError(
            f"There is no room to write {path}: {error.strerror}.",
            "Free some space, or write elsewhere. TMPDIR moves the temporary files.",
        )
    return InputError(f"Cannot write {path}: {error.strerror}.", "Choose another output path.")
