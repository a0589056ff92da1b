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
from modelgym_cli.tensors.batching import fill_batch, per_sample_inputs
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import TensorSpec

_log = logging.getLogger(__name__)

NPY_MAGIC = b"\x93NUMPY"
# What a damaged file can raise. NumPy parses the header as Python source.
NPY_ERRORS = (ValueError, TypeError, EOFError, OverflowError, SyntaxError, tokenize.TokenError)


class _ArrayStream:
    """One array in the .npy format, whose rows are read as they are asked for."""

    def __init__(self, file: IO[bytes]) -> None:
        version = np.lib.format.read_magic(file)
        if version == (1, 0):
            header = np.lib.format.read_array_header_1_0(file)
        else:
            header = np.lib.format.read_array_header_2_0(file)
        self.shape, is_column_major, self._dtype = header
        if self._dtype.hasobject:
            raise ValueError("it holds pickled objects, which mgym never loads")
        self._file = file
        self._next_row = 0
        # A column-major array has no rows that lie together, and a scalar has none at all.
        self._whole: Array | None = None
        if is_column_major or not self.shape:
            self._whole = self._read(self.shape[::-1]).T

    def _read(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self._dtype.itemsize
        data = self._file.read(size)
        if len(data) < size:
            raise ValueError("it is cut short")
        return np.frombuffer(data, self._dtype).reshape(shape)

    def read_all(self) -> Array:
        """Return the whole array."""
        return self._read(self.shape) if self._whole is None else self._whole

    def read_rows(self, count: int) -> Array:
        """Return the next rows, or as many as are left."""
        start = self._next_row
        self._next_row = min(start + count, self.shape[0])
        if self._whole is not None:
            return self._whole[start : self._next_row]
        return self._read((self._next_row - start, *self.shape[1:]))


def read_arrays(path: Path, inputs: Sequence[TensorSpec], batch: AxisRange | None) -> Iterator[Feed]:
    """Yield the batches in a .npy or .npz file. `batch` is None for a model that has no batch axis.

    An input that holds one number, such as a threshold, goes with every batch.
    """
    try:
        with ExitStack() as stack:
            streams = _without_unused(path, _open_streams(path, inputs, stack), inputs)
            numbers = _take_single_numbers(streams, inputs)
            for feed in _batches(streams, inputs, batch):
                yield feed | numbers
    except InputError:
        raise
    except (*NPY_ERRORS, OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path} as NumPy data: {first_line(error)}.",
            "If it was cut short, copy it again. Otherwise save it with numpy.savez(path, INPUT_NAME=array, ...).",
        ) from error


def _open_streams(path: Path, inputs: Sequence[TensorSpec], stack: ExitStack) -> dict[str, _ArrayStream]:
    file = stack.enter_context(path.open("rb"))
    if file.peek(len(NPY_MAGIC)).startswith(NPY_MAGIC):
        return {_only_input(path, inputs): _ArrayStream(file)}
    archive = stack.enter_context(zipfile.ZipFile(file))
    streams = {}
    for member in archive.namelist():
        streams[member.removesuffix(".npy")] = _ArrayStream(stack.enter_context(archive.open(member)))
    if list(streams) == ["arr_0"]:  # What np.savez calls an array given without a name.
        return {_only_input(path, inputs): streams["arr_0"]}
    return streams


def _only_input(path: Path, inputs: Sequence[TensorSpec]) -> str:
    if len(inputs) != 1:
        raise InputError(
            f"{path} holds one unnamed array, but the model has {len(inputs)} inputs.",
            f"Save a .npz keyed by input name: {listing(spec.name for spec in inputs)}.",
        )
    return inputs[0].name


def _without_unused(
    path: Path, streams: dict[str, _ArrayStream], inputs: Sequence[TensorSpec]
) -> dict[str, _ArrayStream]:
    """Drop arrays such as labels. If an input is missing, they stay, so that the error can point to a misspelling."""
    names = {spec.name for spec in inputs}
    unused = streams.keys() - names
    if not unused or not names.issubset(streams):
        return streams
    _log.warning("%s: ignoring %s, which the model does not take.", path, listing(sorted(unused)))
    return {spec.name: streams[spec.name] for spec in inputs}


def _take_single_numbers(streams: dict[str, _ArrayStream], inputs: Sequence[TensorSpec]) -> Feed:
    """Remove from `streams`, and return, the arrays that hold one number for all samples."""
    per_sample = per_sample_inputs(inputs)
    numbers = {}
    for spec in inputs:
        if spec not in per_sample and spec.name in streams and math.prod(streams[spec.name].shape) == 1:
            numbers[spec.name] = streams.pop(spec.name).read_all().reshape((1,) * len(spec.axes))
    return numbers


def _batches(
    streams: Mapping[str, _ArrayStream], inputs: Sequence[TensorSpec], batch: AxisRange | None
) -> Iterator[Feed]:
    """Split the arrays into batches, going by how their ranks compare with the inputs'."""
    extra_axes = _extra_axes(streams, inputs)
    rows = _row_count(streams)
    if extra_axes == 1 and rows is not None:
        # A stack of whole batches.
        for _ in range(rows):
            yield {name: array[0] for name, array in _read_rows(streams, 1).items()}
    elif extra_axes == -1 and batch:
        # One sample, without its batch axis.
        yield fill_batch({name: array[None] for name, array in _read_all(streams).items()}, batch)
    elif extra_axes == 0 and batch and rows is not None:
        # One sample a row.
        yield from _row_batches(streams, rows, batch)
    else:
        yield _read_all(streams)


def _row_batches(streams: Mapping[str, _ArrayStream], rows: int, batch: AxisRange) -> Iterator[Feed]:
    step = max(1, rows if rows <= batch.max else batch.opt)
    for _ in range(0, rows, step):
        yield fill_batch(_read_rows(streams, step), batch)


def _read_all(streams: Mapping[str, _ArrayStream]) -> Feed:
    return {name: stream.read_all() for name, stream in streams.items()}


def _read_rows(streams: Mapping[str, _ArrayStream], count: int) -> Feed:
    return {name: stream.read_rows(count) for name, stream in streams.items()}


def _extra_axes(streams: Mapping[str, _ArrayStream], inputs: Sequence[TensorSpec]) -> int | None:
    """Return how many more axes the arrays have than their inputs, if that is the same for all."""
    differences = {len(streams[spec.name].shape) - len(spec.axes) for spec in inputs if spec.name in streams}
    return differences.pop() if len(differences) == 1 else None


def _row_count(streams: Mapping[str, _ArrayStream]) -> int | None:
    """Return the length of the first axis, if every array has the same."""
    lengths = {stream.shape[0] if stream.shape else None for stream in streams.values()}
    return lengths.pop() if len(lengths) == 1 else None


def save_arrays(path: Path, arrays: Feed) -> None:
    """Write arrays to a .npz file, keyed by name."""
    # Not np.savez, whose own keywords a tensor named `file` would collide with.
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # The .npy format has no bfloat16, and float32 holds it exactly.
                np.save(member, array.astype(np.float32) if array.dtype.kind == "V" else array)
