"""Replaces several files in one step, so that no failure and no kill leaves some of them old and others new.

A rename changes only one name. So for a moment each file becomes a symbolic link that leads through one shared link:

    m.onnx                      ->  .mgym.switch/current/m.onnx
    m.processor/tokenizer.json  ->  .mgym.switch/current/m.processor/tokenizer.json
    .mgym.switch/current        ->  old, and after one rename, new

Then each link is replaced with the file that it leads to. Links that a killed process left still lead to the right
files, for any program, and the next replacement in that folder tidies them.
"""

import errno
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from modelgym_cli.files.outputs import TemporaryFile

_log = logging.getLogger(__name__)

_SWITCH_FOLDER = ".mgym.switch"
_NO_LINK_SUPPORT = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK)


def replace_together(folder: Path, new_files: Sequence[TemporaryFile], stale: Sequence[Path] = ()) -> None:
    """Commit the new files and delete the stale ones, all or none. All lie under `folder`, whose lock must be held.

    A file system with no links cannot do that. There the old files are deleted first, and the new ones appear in the
    order given, so that an interruption leaves files missing but never mixed.
    """
    for new in new_files:
        new.sync()
    switch = _Switch(folder)
    switch.settle()
    stale = [path for path in stale if path.is_file()]
    if len(new_files) == 1 and not stale:
        new_files[0].commit()
        return
    try:
        switch.replace(new_files, stale)
    except OSError as error:
        if error.errno not in _NO_LINK_SUPPORT:
            raise
        for path in reversed([*stale, *(new.destination for new in new_files)]):
            path.unlink(missing_ok=True)
        for new in new_files:
            new.commit()


class _Switch:
    """The hidden folder that holds both versions of the files while they change."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._root = folder.resolve() / _SWITCH_FOLDER
        self._old = self._root / "old"
        self._new = self._root / "new"
        self._current = self._root / "current"

    def replace(self, new_files: Sequence[TemporaryFile], stale: Sequence[Path]) -> None:
        """Lead every path through the shared link, and then turn that link to the new files."""
        try:
            self._root.mkdir()
            self._current.symlink_to(self._old.name)
            for new in new_files:
                self._keep(new.path, self._new / new.destination.relative_to(self._folder))
            for path in (*stale, *(new.destination for new in new_files)):
                if path.is_file():
                    self._keep(path, self._old / path.relative_to(self._folder))
                self._replace_with_link(path, self._target_for(path))
            self._replace_with_link(self._current, self._new.name)
        finally:
            try:
                self.settle()
            except OSError as error:
                _log.warning("Some outputs are links into %s, so keep it until the next export: %s.", self._root, error)

    def settle(self) -> None:
        """Replace each link with the file that it leads to, whether old or new, and delete the hidden folder."""
        if not self._root.is_dir() or self._root.is_symlink():
            return
        names = {kept.relative_to(side) for side in (self._old, self._new) for kept in side.rglob("*")}
        for name in sorted(names):
            path = self._folder / name
            if not path.is_symlink() or str(path.readlink()) != self._target_for(path):
                continue
            if path.exists():
                (self._current / name).replace(path)
            else:
                path.unlink()
        shutil.rmtree(self._root)

    def _target_for(self, path: Path) -> str:
        # Relative, so that the folder can be moved.
        return os.path.relpath(self._current / path.relative_to(self._folder), path.parent.resolve())

    def _replace_with_link(self, path: Path, target: str) -> None:
        link = self._root / "link"
        link.symlink_to(target)
        link.replace(path)

    @staticmethod
    def _keep(file: Path, place: Path) -> None:
        """Give a file a second name, which takes no room."""
        place.parent.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():
            place.symlink_to(file.resolve())
        else:
            place.hardlink_to(file)
