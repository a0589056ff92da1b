"""On a cluster's node, a step's files lie in a mirror: a folder under which each has the path that the driver knows."""

import os
from pathlib import Path

# This environment variable names the mirror. It is unset where a step runs beside the user's own files.
MIRROR_VARIABLE = "MGYM_MIRROR"


def as_on_driver(name: str) -> str:
    """Return a path as the user knows it, for a record that outlasts the step. Any other text is unchanged."""
    return name.removeprefix(os.environ.get(MIRROR_VARIABLE, ""))


def as_here(path: Path) -> Path:
    """Return where a path that is written inside one of the user's files leads on this machine."""
    return Path(f"{os.environ.get(MIRROR_VARIABLE, '')}{path}") if path.is_absolute() else path
