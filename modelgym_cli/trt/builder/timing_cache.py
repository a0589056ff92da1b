"""A timing cache file that several builds may share."""

import logging
from pathlib import Path
from typing import Any

from modelgym_cli.errors import InputError
from modelgym_cli.files.outputs import atomic_write
from modelgym_cli.trt.log import Transcript
from modelgym_cli.trt.sdk import Sdk

_log = logging.getLogger(__name__)


class TimingCache:
    """Gives a builder config the kernel timings in a file, and saves those that the build adds."""

    def __init__(self, path: Path, sdk: Sdk, config: Any, log: Transcript) -> None:
        self._path = path
        self._config = config
        # No lock is needed to read, since the file is only ever replaced whole.
        self._cache = self._read()
        if self._cache is None or not config.set_timing_cache(self._cache, ignore_mismatch=False):
            raise InputError(
                f"{sdk} refuses the timing cache {path}: {log.first_error()}",
                "It is from another GPU or TensorRT version, or it is no timing cache. It is left as it is. "
                "Keep one file for each GPU model and version.",
            )

    def _read(self) -> Any:
        content = self._path.read_bytes() if self._path.exists() else b""
        return self._config.create_timing_cache(content)

    def save(self) -> None:
        """Write this build's timings, merged with what other builds have written meanwhile."""
        import filelock  # It is slow to import, and `inspect` loads this module.

        self._path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{self._path}.lock"):
            updated = self._config.get_timing_cache()
            on_disk = self._read()
            if on_disk is None or not updated.combine(on_disk, ignore_mismatch=False):
                _log.warning("%s now holds another GPU's timings, so this build's are not saved.", self._path)
                return
            with atomic_write(self._path) as file:
                file.write(memoryview(updated.serialize()))
