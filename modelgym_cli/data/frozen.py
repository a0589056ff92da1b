"""Holds the arrays in .npz files to the values at which a model's inputs are frozen."""

import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from modelgym_cli.data.numpy_files import NPY_ERRORS
from modelgym_cli.errors import InputError, first_line
from modelgym_cli.tensors.frozen import RemovedInputs


def check_frozen_arrays(files: Iterable[Path], removed: RemovedInputs) -> None:
    """Refuse a file that gives a frozen input another value. Its reader would pass over that array."""
    if not removed.frozen:
        return
    for file in filter(zipfile.is_zipfile, files):
        try:
            with np.load(file, allow_pickle=False) as arrays:
                removed.check(arrays)
        except InputError as error:
            raise InputError(f"{file}: {error.message}", error.hint) from None
        except (*NPY_ERRORS, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"Cannot read {file} as NumPy data: {first_line(error)}.", "Save it again.") from error
