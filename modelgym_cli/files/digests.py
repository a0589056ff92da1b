"""Hashes files by their content, and remembers the hashes so that a large file is read only after it has changed."""

import hashlib
import json
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelgym_cli.errors import InputError
from modelgym_cli.files.folders import files_under
from modelgym_cli.files.inputs import sha256_of
from modelgym_cli.files.outputs import atomic_write

# A file this young could be written again within one tick of the file system's clock, so its hash is not stored.
_SETTLED_NANOSECONDS = 2 * 10**9


def digest_of(*facts: object) -> str:
    """Return a hash of JSON values. Any other value counts by its repr."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()


class Digests:
    """The hashes of files. One is trusted while its file keeps its inode, size, and times of write and change."""

    def __init__(self, store: Path | None = None) -> None:
        self._store = store
        self._stored: dict[str, Any] = {}
        self._seen: dict[str, Any] = {}
        self._settled_before = time.time_ns() - _SETTLED_NANOSECONDS
        if store:
            with suppress(OSError, ValueError, TypeError):
                self._stored = dict(json.loads(store.read_bytes()))

    def of_file(self, path: Path) -> str:
        """Return the SHA-256 of a file."""
        name = str(path)
        try:
            status = path.stat()
            stamp = [status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino]
            known = self._seen.get(name) or self._stored.get(name)
            digest: str = known[1] if known and known[0] == stamp else sha256_of([path])
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None
        self._seen[name] = [stamp, digest]
        return digest

    def of_files(self, files: Iterable[Path]) -> list[str]:
        """Return the SHA-256 of each file."""
        return [self.of_file(file) for file in files]

    def of_path(self, path: Path, ignored: re.Pattern[str] | None = None) -> str:
        """Return a hash of a file or a folder. Names inside a folder count, and so does a file's suffix.

        A file whose path inside the folder holds the pattern `ignored` does not count.
        """
        files = {str(file.relative_to(path)): file for file in files_under(path)}
        counted = [name for name in files if not (ignored and ignored.search(name))]
        return digest_of(path.suffix, [(name, self.of_file(files[name])) for name in counted])

    def save(self, *, drop_unused: bool) -> None:
        """Store the hashes for the next run."""
        settled = {name: entry for name, entry in self._seen.items() if entry[0][0] < self._settled_before}
        kept = settled if drop_unused else self._stored | settled
        if self._store and kept != self._stored:
            with atomic_write(self._store) as file:
                file.write(json.dumps(kept).encode())
