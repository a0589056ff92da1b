"""Lists the files in a folder. Whatever reads, hashes or sends a folder uses this, so that all see the same files."""

import functools
import logging
from pathlib import Path

_log = logging.getLogger(__name__)


def files_under(path: Path) -> list[Path]:
    """Return a folder's regular files, through links, but no hidden ones such as .git. Any other path gives itself."""
    return _files_under(path, ())


def _files_under(path: Path, above: tuple[Path, ...]) -> list[Path]:
    if not path.is_dir():
        return [path]
    # A link back to a folder that is being listed would give its files over and over.
    if (folder := path.resolve()) in above:
        return []
    try:
        children = [child for child in sorted(path.iterdir()) if not child.name.startswith(".")]
        children = [child for child in children if child.is_file() or child.is_dir()]
    except PermissionError:
        # It is no error, since the top of a mounted disk has a lost+found that only root can read.
        _warn_once(path, folder)
        return []
    return [file for child in children for file in _files_under(child, (*above, folder))]


@functools.cache
def _warn_once(path: Path, _resolved: Path) -> None:
    _log.warning("The folder %s is left out, since you have no permission to read it.", path)
