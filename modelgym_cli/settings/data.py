"""How text, images and audio become a model's inputs."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.errors import InputError
from modelgym_cli.files.folders import files_under

# A path, "-" for standard input, or an iterable of {input name: array}.
DataSource = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

# mgym writes files with these suffixes, so in a data folder they are not samples.
_OUTPUT_SUFFIXES = frozenset({".cache", ".engine", ".verified", ".xml"})


@dataclass(frozen=True)
class DataOptions:
    """The settings for reading samples that are not arrays already."""

    column: str | None = None
    """The column or JSON key that holds the text, or the column's number. Two, with a comma between, make a pair."""
    processor: str | None = None
    """The tokenizer or processor, as a folder, a Hub id or `ID@REVISION`. None means the one that `export` saved."""
    mean: tuple[float, ...] | None = None
    """What is subtracted from the pixels of an image with no processor: one value, or one for each channel."""
    std: tuple[float, ...] | None = None
    """What those pixels are then divided by. It goes with `mean`."""

    def __post_init__(self) -> None:
        if (self.mean is None) != (self.std is None):
            raise InputError("--mean and --std go together.", "Give both, such as --mean 0.5 --std 0.25.")
        is_mean_finite = all(math.isfinite(value) for value in self.mean or ())
        is_std_positive = all(0 < value < math.inf for value in self.std or ())
        if not (is_mean_finite and is_std_positive):
            raise InputError("--mean must be finite, and --std above 0.", "Give one value, or one for each channel.")


def data_files(source: DataSource | None) -> list[Path]:
    """Return the source's path, and for a folder also the files in it that could be samples.

    A Python iterable has no files, and nor has standard input.
    """
    if not isinstance(source, str | os.PathLike) or os.fspath(source) == "-":
        return []
    path = Path(source)
    inside = files_under(path) if path.is_dir() else []
    return [path, *(file for file in inside if _OUTPUT_SUFFIXES.isdisjoint(file.suffixes))]
