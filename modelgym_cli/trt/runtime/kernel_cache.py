"""Keeps the kernels that TensorRT-RTX compiles at load, so that the next load skips that work."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelgym_cli.errors import MgymError
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.files.outputs import atomic_write

_log = logging.getLogger(__name__)

_MAX_FILES = 64
_KEY_DIGITS = 32
# A file is the SHA-256 digest of the kernels, then the kernels.
_DIGEST_BYTES = 32
# Kernels are looked up by what they compute, so two plans that share a file lose nothing.
_PLAN_BYTES_HASHED = 1 << 20


def cache_folder(choice: bool | StrPath) -> Path | None:
    """Return the folder that `Engine`'s `runtime_cache` argument stands for, or None if the cache is off."""
    if not isinstance(choice, bool):
        return Path(choice)
    from_environment = os.environ.get("MGYM_CACHE")
    if not choice or from_environment == "off":
        return None
    if from_environment:
        return Path(from_environment)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mgym").expanduser()


class RuntimeCache:
    """The compiled kernels that an engine's contexts share, and the file that keeps them.

    It only saves time, so nothing that goes wrong with the file is an error.
    """

    def __init__(self, config: Any, folder: Path | None, machine: str, plan: bytes) -> None:
        self.native = config.create_runtime_cache()
        self._path = folder / _file_name(machine, plan) if folder else None
        self._saved_digest = b""
        if self._path:
            with suppress(OSError):
                self._load(self._path)

    def _load(self, path: Path) -> None:
        stored = path.read_bytes()
        digest, kernels = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(kernels).digest() == digest and self.native.deserialize(kernels):
            self._saved_digest = digest
            # Eviction goes by the modification time.
            path.touch()

    def save(self) -> None:
        """Write the kernels to the file, if they have changed."""
        if self._path is None:
            return
        kernels = self.native.serialize()
        if kernels is None:
            return
        digest = hashlib.sha256(kernels).digest()
        if digest == self._saved_digest:
            return
        try:
            with atomic_write(self._path) as file:
                file.write(digest)
                file.write(kernels)
            self._saved_digest = digest
            _evict_oldest(self._path.parent)
        except (OSError, MgymError) as error:
            _log.debug("The runtime cache was not saved: %s", error)


def _file_name(machine: str, plan: bytes) -> str:
    ends = plan[:_PLAN_BYTES_HASHED] + plan[-_PLAN_BYTES_HASHED:]
    key = hashlib.sha256(f"{machine} {len(plan)}".encode() + ends).hexdigest()
    return f"{key[:_KEY_DIGITS]}.kernels"


def _evict_oldest(folder: Path) -> None:
    """Delete all but the newest cache files. The folder may be the user's, so no other name is touched."""
    files = folder.glob("[0-9a-f]" * _KEY_DIGITS + ".kernels")
    oldest_first = sorted(files, key=lambda file: file.stat().st_mtime)
    for file in oldest_first[:-_MAX_FILES]:
        file.unlink()
