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

_MOST_FILES = 64
_DIGEST_BYTES = 32
# Kernels are looked up by what they compute, so two plans that share a file lose nothing.
_PLAN_BYTES_HASHED = 1 << 20


def cache_folder(choice: bool | StrPath) -> Path | None:
    if not isinstance(choice, bool):
        return Path(choice)
    stated = os.environ.get("MGYM_CACHE")
    if not choice or stated == "off":
        return None
    return Path(stated) if stated else Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mgym").expanduser()


class RuntimeCache:
    """Shared by an engine's contexts. It only saves time, so nothing that goes wrong with its file is an error."""

    def __init__(self, config: Any, folder: Path | None, machine: str, plan: bytes) -> None:
        self.native = config.create_runtime_cache()
        ends = plan[:_PLAN_BYTES_HASHED] + plan[-_PLAN_BYTES_HASHED:]
        key = hashlib.sha256(f"{machine} {len(plan)}".encode() + ends).hexdigest()[:32]
        self._path = folder and folder / f"{key}.kernels"
        self._saved_digest = b""
        with suppress(OSError):
            if self._path:
                stored = self._path.read_bytes()
                digest, kernels = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
                if hashlib.sha256(kernels).digest() == digest and self.native.deserialize(kernels):
                    self._saved_digest = digest
                    self._path.touch()

    def save(self) -> None:
        if self._path is None or (kernels := self.native.serialize()) is None:
            return
        digest = hashlib.sha256(kernels).digest()
        if digest == self._saved_digest:
            return
        try:
            with atomic_write(self._path) as file:
                file.write(digest)
                file.write(kernels)
            self._saved_digest = digest
            files = sorted(self._path.parent.glob(f"{'[0-9a-f]' * 32}.kernels"), key=lambda each: each.stat().st_mtime)
            for old in files[:-_MOST_FILES]:
                old.unlink()
        except (OSError, MgymError) as error:
            _log.debug("The runtime cache was not saved: %s", error)
