"""How text, images and audio become a model's inputs."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.errors import InputError

# A path, or an iterable of {input name: array}.
DataSource = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class DataOptions:
    column: str | None = None
    """The CSV column or JSON key that holds the text. Two, with a comma between, make a pair."""
    processor: str | None = None
    """A folder or Hub id. By default, the one that `export` saved beside the model."""
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if (self.mean is None) != (self.std is None):
            raise InputError("--mean and --std go together.", "Give both, such as --mean 0.5 --std 0.25.")
        if not all(map(math.isfinite, self.mean or ())) or not all(0 < each < math.inf for each in self.std or ()):
            raise InputError("--mean must be finite, and --std above 0.", "Give one value, or one for each channel.")


def data_files(source: DataSource | None) -> list[Path]:
    """The path, and for a folder the files in it that could be samples."""
    if not isinstance(source, str | os.PathLike):
        return []
    made_by_mgym = (".cache", ".engine", ".xml")
    inside = (file for file in Path(source).rglob("*") if file.is_file() and not set(file.suffixes) & {*made_by_mgym})
    return [Path(source), *inside]
