"""Recognises input files by their first bytes, and says what is wrong with those that cannot be used."""

import glob
import hashlib
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from modelgym_cli.errors import InputError, listing

StrPath = str | os.PathLike[str]

# Undocumented, so they only steer messages and the choice of SDK: a load is always tried.
PLAN_MAGIC = {b"ftrt": "tensorrt", b"vtrt": "rtx"}

_EXPORT_FIRST = "Make an ONNX file from the model first: mgym export MODEL"
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_SUFFIX_AND_COMMAND = {
    "calibration table": (".cache", "mgym calibrate MODEL.onnx --data SAMPLES -o TABLE"),
    "engine": (".engine", "mgym build MODEL.onnx"),
    "model": (".onnx", ""),
}


@dataclass(frozen=True, kw_only=True)
class _WrongFileType:
    prefixes: tuple[bytes, ...]
    """How such a file starts, in lower case."""
    description: str
    hint: str


_WRONG_FILE_TYPES = (
    _WrongFileType(
        prefixes=(b"version https://git-lfs",),
        description="a Git LFS pointer",
        hint="Fetch the real file with: git lfs pull",
    ),
    _WrongFileType(
        prefixes=(b"<!doctype html", b"<html"),
        description="an HTML page",
        hint="The download gave a web page. Use the file's raw link.",
    ),
    _WrongFileType(
        prefixes=(b"pk\x03\x04",), description="a zip archive, such as a PyTorch checkpoint", hint=_EXPORT_FIRST
    ),
    _WrongFileType(
        prefixes=(b"\x80\x02", b"\x80\x04"),
        description="a pickle, such as an old PyTorch checkpoint",
        hint=_EXPORT_FIRST,
    ),
    _WrongFileType(prefixes=(b"\x1f\x8b",), description="a gzip archive", hint="Unpack it first."),
)


def read_head(path: Path, what: str, size: int = 64) -> bytes:
    """Return the first bytes of a file that must exist and hold something. `what` names it in errors."""
    try:
        if path.exists() and not path.is_file() and not path.is_dir():
            raise InputError(f"The {what} {path} is a pipe or a device.", "Save it to a file: it is read twice.")
        with path.open("rb") as file:
            head = file.read(size)
    except FileNotFoundError:
        raise InputError(f"The {what} {path} does not exist.", _hint_for_missing(path, what)) from None
    except IsADirectoryError:
        raise InputError(f"The {what} {path} is a folder.", "Name the file itself.") from None
    except OSError as error:
        raise InputError(
            f"The {what} {path} cannot be read: {error.strerror}.", "Check the path and its permissions."
        ) from None
    if not head:
        raise InputError(f"The {what} {path} is empty.", "Copy, download or make it again.")
    return head


def _hint_for_missing(path: Path, what: str) -> str:
    # An encoder-decoder that was exported as w.onnx is in w.encoder.onnx and w.decoder.onnx.
    parts = sorted(path.parent.glob(f"{glob.escape(path.stem)}.*{glob.escape(path.suffix)}")) if path.suffix else []
    if parts:
        return f"Name one of these instead: {listing(map(str, parts))}."
    suffix, command = _SUFFIX_AND_COMMAND.get(what, ("", ""))
    if suffix and (whole := Path(f"{path}{suffix}")).is_file():
        return f"Did you mean {whole}?"
    if what == "model" and _HUB_ID.fullmatch(str(path)) and path.suffix.lower() != suffix and not path.parent.exists():
        return f"If it is a Hub id, make an ONNX file first: mgym export {shlex.quote(str(path))}"
    hint = f"Check the path. The current folder is {Path.cwd()}."
    return f"{hint} To make one: {command}" if command else hint


def plan_start(file: BinaryIO) -> int | None:
    """Return the offset of the TensorRT plan in a file, or None if it holds none.

    That is 0, except where a 4-byte length and that much JSON come first, as Ultralytics writes them.
    """
    head = file.read(5)
    if head[:4] in PLAN_MAGIC:
        return 0
    if head[4:] != b"{":
        return None
    json_length = int.from_bytes(head[:4], "little")
    start = file.seek(4 + json_length)
    return start if file.read(4) in PLAN_MAGIC else None


def is_plan(path: Path) -> bool:
    """Return whether the path is a readable file that holds a TensorRT plan."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return plan_start(file) is not None
    except OSError:
        return False


def refuse_wrong_file_type(path: Path, head: bytes, expected: str) -> None:
    """Raise InputError if the file is of a type that often turns up in a model's place."""
    start = head.lstrip().lower()
    for wrong in _WRONG_FILE_TYPES:
        if start.startswith(wrong.prefixes):
            raise InputError(f"{path} is {wrong.description}, not {expected}.", wrong.hint)
    # A safetensors file starts with the 8-byte length of its JSON header.
    if head[4:10] == b'\0\0\0\0{"':
        raise InputError(f"{path} is a safetensors checkpoint, not {expected}.", _EXPORT_FIRST)


def sha256_of(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of these files' contents, one after another."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def is_onnx(path: Path, what: str = "model") -> bool:
    """Return whether a file that is either an ONNX file or an engine is the former. Errors call it `what`."""
    # An ONNX file starts with the tag of its `ir_version` field.
    return read_head(path, what)[0] == 0x08 and not is_plan(path)
