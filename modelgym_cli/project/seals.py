"""Records the hash of what a step made, so that a damaged copy is made again and does not fail every later step.

The steps' folder travels through CI caches, which may bring back only a part of it.
"""

import re
import shutil
from pathlib import Path

from modelgym_cli.files.digests import Digests
from modelgym_cli.files.outputs import atomic_write
from modelgym_cli.project.executor import Step

# `verify` leaves its verdict beside the engine.
_ADDED_LATER = re.compile(r"\.verified$")


def seal(step: Step, digests: Digests) -> None:
    """Record the outputs of a step that has just run."""
    if step.makes:
        with atomic_write(_seal_of(step.makes)) as file:
            file.write(_hash_of(step.makes, digests))


def is_intact(step: Step, digests: Digests) -> bool:
    """Return whether a step's outputs are as it left them. A run that was killed may have left whole ones unsealed."""
    if step.makes is None or not _seal_of(step.makes).exists():
        return True
    return _seal_of(step.makes).read_bytes() == _hash_of(step.makes, digests)


def discard(step: Step) -> None:
    """Delete what an earlier attempt at a step left."""
    if step.makes:
        shutil.rmtree(step.makes.parent, ignore_errors=True)
        _seal_of(step.makes).unlink(missing_ok=True)


def _seal_of(output: Path) -> Path:
    return output.parent.with_suffix(".seal")


def _hash_of(output: Path, digests: Digests) -> bytes:
    return digests.of_path(output.parent, ignored=_ADDED_LATER).encode()
