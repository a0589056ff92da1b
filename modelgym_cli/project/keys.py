"""The keys of a project file, each of which is a command's flag."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.errors import InputError

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a text", Path: "a path"}

# A command's settings by key, as `Key.read` returns them.
Settings = Mapping[str, Any]


def in_folder(path: str, folder: Path) -> Path:
    """Return the path that a project file in `folder` means. A ~ that names no user stays, as in a shell."""
    return folder / os.path.expanduser(path)  # noqa: PTH111


@dataclass(frozen=True, kw_only=True)
class Key:
    """What one flag takes."""

    flag: str
    kind: type
    """The type of its value, or of each value if it is repeatable."""
    is_repeatable: bool = False
    joins_pairs: bool = False
    """Whether one value holds several pairs, as in `--pin batch=1,sequence=32`. A table is then one value."""
    off_flag: str | None = None
    """For a switch, the flag that turns it off, if it has one."""

    def read(self, value: Any, folder: Path) -> Any:
        """Return a TOML value as the command would get it. Paths are relative to `folder`."""
        if not self.is_repeatable:
            return self._read_one(value, folder)
        values = []
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict) and self.kind is str:
                pairs = [f"{name}={self._read_pair_value(inner, folder)}" for name, inner in item.items()]
                values += [",".join(pairs)] if self.joins_pairs else pairs
            else:
                values.append(self._read_one(item, folder))
        return tuple(values)

    def _read_pair_value(self, value: Any, folder: Path) -> Any:
        return str(value).lower() if isinstance(value, bool) else self._read_one(value, folder)

    def _read_one(self, value: Any, folder: Path) -> Any:
        if self.kind is str and isinstance(value, list):
            return ",".join(self._read_one(item, folder) for item in value)
        accepted = {str: (str, int, float), float: (int, float), Path: (str,)}.get(self.kind, (self.kind,))
        if type(value) not in accepted or value == "" or "\0" in str(value):
            raise InputError(f"{value!r} is not {_KINDS[self.kind]}.", f"Give what {self.flag} takes.")
        return in_folder(value, folder) if self.kind is Path else self.kind(value)

    def words(self, value: Any) -> list[str]:
        """Return the command-line words that give this value."""
        if self.kind is not bool:
            return [f"{self.flag}={item}" for item in (value if self.is_repeatable else [value])]
        flag = self.flag if value else self.off_flag
        return [flag] if flag else []


@dataclass(frozen=True, kw_only=True)
class Command:
    """The keys of one command. The command line supplies them, since its flags are their one declaration."""

    keys: Mapping[str, Key]
    check: Callable[[Settings], None]
    """Raises the InputError that the command would raise for these flags, before it opens any file."""

    def words(self, settings: Settings) -> list[str]:
        """Return the flags that give these settings."""
        return [word for name, value in settings.items() for word in self.keys[name].words(value)]
