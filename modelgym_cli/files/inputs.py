"""Recognising input files."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from modelgym_cli.errors import InputError

StrPath = str | os.PathLike[str]

# Undocumented, so they only steer messages and the choice of SDK: a load is always tried.
PLAN_MAGIC = {b"ftrt": "tensorrt", b"vtrt": "rtx"}

_EXPORT_FIRST = "Make an ONNX file from the model first: mgym export MODEL"
_IMPOSTORS = (
    (b"version https://git-lfs", "a Git LFS pointer", "Fetch the real file with: git lfs pull"),
    (b"<!doctype html", "an HTML page", "The download gave a web page. Use the file's raw link."),
    (b"<html", "an HTML page", "The download gave a web page. Use the file's raw link."),
    (b"pk\x03\x04", "a zip archive, such as a PyTorch checkpoint", _EXPORT_FIRST),
    (b"\x80\x02", "a pickle, such as an old PyTorch checkpoint", _EXPORT_FIRST),
    (b"\x80\x04", "a pickle, such as an old PyTorch checkpoint", _EXPORT_FIRST),
    (b"\x1f\x8b", "a gzip archive", "Unpack it first."),
)


def read_head(path: Path, what: str, size: int = 64) -> bytes:
    """The first bytes of a file that must exist and hold something."""
    try:
        if path.exists() and not path.is_file() and not path.is_dir():
            raise InputError(f"The {what} {path} is a pipe or a device.", "Save it to a file: it is read twice.")
        with path.open("rb") as file:
            head = file.read(size)
    except FileNotFoundError:
        raise InputError(
            f"The {what} {path} does not exist.", f"Check the path. The current folder is {Path.cwd()}."
        ) from None
    except IsADirectoryError:
        raise InputError(f"The {what} {path} is a folder.", "Name the file itself.") from None
    except OSError as error:
        raise InputError(
            f"The {what} {path} cannot be read: {error.strerror}.", "Check the path and its permissions."
        ) from None
    if not head:
        raise InputError(f"The {what} {path} is empty.", "Copy, download or make it again.")
    return head


def plan_start(file: BinaryIO) -> int | None:
    """Where a plan begins: at 0, or after a length and that much JSON, as Ultralytics writes it."""
    head = file.read(5)
    if head[:4] in PLAN_MAGIC:
        return 0
    start = file.seek(4 + int.from_bytes(head[:4], "little"))
    return start if head[4:] == b"{" and file.read(4) in PLAN_MAGIC else None


def is_plan(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return plan_start(file) is not None
    except OSError:
        return False


def refuse_wrong_file_type(path: Path, head: bytes, expected: str) -> None:
    """Name the files that most often turn up in a model's place."""
    start = head.lstrip().lower()
    for magic, kind, hint in _IMPOSTORS:
        if start.startswith(magic):
            raise InputError(f"{path} is {kind}, not {expected}.", hint)
    if head[4:10] == b'\0\0\0\0{"':
        raise InputError(f"{path} is a safetensors checkpoint, not {expected}.", _EXPORT_FIRST)


def sha256_of(paths: Iterable[Path]) -> str:
    """The SHA-256 of these files, one after another."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
