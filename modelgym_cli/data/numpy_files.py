"""Reads .npy and .npz files a few rows at a time. Nothing is unpickled."""

import logging
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from modelgym_cli.errors import InputError, first_line, listing
from modelgym_cli.files.outputs import atomic_write
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import fill_batch
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import TensorSpec

_log = logging.getLogger(__name__)

NPY_MAGIC = b"\x93NUMPY"
# NumPy reads a header as Python source.
NPY_FAULTS = (ValueError, TypeError, EOFError, OverflowError, SyntaxError, tokenize.TokenError)


class _ArrayStream:
    def __init__(self, file: IO[bytes]) -> None:
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, is_column_major, self._dtype = read_header(file)
        if self._dtype.hasobject:
            raise ValueError("it holds pickled objects, which mgym never loads")
        self._file = file
        self._taken = 0
        self._whole = self._read(self.shape[::-1]).T if is_column_major or not self.shape else None

    def _read(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self._dtype.itemsize
        data = self._file.read(size)
        if len(data) < size:
            raise ValueError("it is cut short")
        return np.frombuffer(data, self._dtype).reshape(shape)

    def take(self, rows: int | None = None) -> Array:
        """The next rows, or everything."""
        if rows is None:
            return self._read(self.shape) if self._whole is None else self._whole
        start, self._taken = self._taken, min(self._taken + rows, self.shape[0])
        if self._whole is not None:
            return self._whole[start : self._taken]
        return self._read((self._taken - start, *self.shape[1:]))


def read_arrays(path: Path, inputs: Sequence[TensorSpec], batch: AxisRange | None) -> Iterator[Feed]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            if file.peek(6).startswith(NPY_MAGIC):
                streams = {_only_input(path, inputs): _ArrayStream(file)}
            else:
                archive = stack.enter_context(zipfile.ZipFile(file))
                streams = {
                    name.removesuffix(".npy"): _ArrayStream(stack.enter_context(archive.open(name)))
                    for name in archive.namelist()
                }
                if list(streams) == ["arr_0"]:  # What np.savez calls an array given without a name.
                    streams = {_only_input(path, inputs): streams["arr_0"]}
            yield from _batches(path, streams, inputs, batch)
    except InputError:
        raise
    except (*NPY_FAULTS, OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path} as NumPy data: {first_line(error)}.",
            "Save it with numpy.savez(path, INPUT_NAME=array, ...).",
        ) from error


def _only_input(path: Path, inputs: Sequence[TensorSpec]) -> str:
    if len(inputs) != 1:
        raise InputError(
            f"{path} holds one unnamed array, but the model has {len(inputs)} inputs.",
            f"Save a .npz keyed by input name: {listing(spec.name for spec in inputs)}.",
        )
    return inputs[0].name


def _batches(
    path: Path, streams: Mapping[str, _ArrayStream], inputs: Sequence[TensorSpec], batch: AxisRange | None
) -> Iterator[Feed]:
    ranks = {spec.name: len(spec.axes) for spec in inputs}
    if set(ranks) < set(streams):
        _log.warning("%s: ignoring %s, which the model does not take.", path, listing(sorted({*streams} - {*ranks})))
        streams = {name: streams[name] for name in ranks}
    extra_axes = {len(stream.shape) - ranks[name] for name, stream in streams.items() if name in ranks}
    lengths = {stream.shape[0] if stream.shape else None for stream in streams.values()}
    rows = (next(iter(lengths)) or 0) if len(lengths) == 1 else None
    if extra_axes == {1} and rows is not None:
        for _ in range(rows):
            yield {name: stream.take(1)[0] for name, stream in streams.items()}
    elif extra_axes == {-1} and batch:
        yield fill_batch({name: stream.take()[None] for name, stream in streams.items()}, batch)
    elif extra_axes == {0} and batch and rows is not None:
        step = max(1, rows if rows <= batch.max else batch.opt)
        for _ in range(0, rows, step):
            yield fill_batch({name: stream.take(step) for name, stream in streams.items()}, batch)
    else:
        yield {name: stream.take() for name, stream in streams.items()}


def save_arrays(path: Path, arrays: Feed) -> None:
    # Not np.savez, whose own keywords a tensor named `file` would collide with.
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # The .npy format has no bfloat16, and float32 holds it exactly.
                np.save(member, array.astype(np.float32) if array.dtype.kind == "V" else array)
