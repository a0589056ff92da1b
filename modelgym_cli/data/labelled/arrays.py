"""Reads .npz files that hold a model's inputs, with an array of labels beside them."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from modelgym_cli.data.labelled.sets import Example
from modelgym_cli.data.numpy_files import NPY_ERRORS
from modelgym_cli.errors import InputError, first_line, listing
from modelgym_cli.tensors.feeds import Feed


def read_labelled_arrays(path: Path, inputs: Sequence[str], label_names: Sequence[str]) -> Iterator[Example]:
    """Yield each row of the inputs with its label, which is in the first array that has one of `label_names`."""
    hint = f"Save it as numpy.savez(path, {'=..., '.join([*inputs, label_names[0]])}=...), with a row for each sample."
    arrays = _load(path, hint)
    others = {name.casefold(): name for name in arrays if name not in inputs}
    label_name = next((others[name.casefold()] for name in label_names if name.casefold() in others), None)
    if label_name is None:
        raise InputError(
            f"{path} has no array '{label_names[0]}'. It has {listing(arrays)}.", f"Add --label-column. {hint}"
        )
    labels = arrays.pop(label_name)
    if len(inputs) == len(arrays) == 1:
        arrays = dict(zip(inputs, arrays.values(), strict=True))
    if missing := [name for name in inputs if name not in arrays]:
        raise InputError(f"{path} lacks the model's input {listing(missing)}.", hint)
    for name in inputs:
        if not labels.ndim or arrays[name].shape[:1] != labels.shape[:1]:
            shapes = f"'{name}' has the shape {arrays[name].shape}, and '{label_name}' {labels.shape}"
            raise InputError(f"In {path}, {shapes}.", hint)
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="replace")
    for row, label in enumerate(labels.tolist()):
        yield Example({name: arrays[name][row] for name in inputs}, label, f"{path}, row {row}")


def _load(path: Path, hint: str) -> Feed:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a whole .npz file, so it has no labels.", hint)
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(array) for name, array in archive.items()}
    except (*NPY_ERRORS, OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path} as NumPy data: {first_line(error)}.", hint) from error
