"""Writes .npy and .npz files whose number of rows is not known until the end."""

import math
import os
import shutil
import struct
import sys
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from modelgym_cli.api.pipeline.results import Results, missing_value
from modelgym_cli.errors import InputError, listing
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.feeds import Array

# Room for any shape, and a multiple of 64 as the format asks.
_HEADER_BYTES = 256


class _GrowingArray:
    """One array in the .npy format, to which rows are added. Smaller rows are padded with zeros to the largest."""

    def __init__(self, file: IO[bytes], missing_rows: int) -> None:
        self.file = file
        self._dtype: np.dtype[Any] = np.dtype(np.float32)
        self._blocks: list[tuple[int, Shape | None]] = [(missing_rows, None)] if missing_rows else []
        """The rows of each write, and their shape. Rows with no result have none, and are not in the file yet."""
        file.seek(_HEADER_BYTES)

    def add(self, array: Array) -> None:
        # NumPy could not load a type that only ml_dtypes knows.
        array = np.ascontiguousarray(array, np.float32 if array.dtype.kind == "V" else None)
        self._dtype = array.dtype
        self._blocks.append((len(array), array.shape[1:]))
        self.file.write(array.data)
        if sys.platform == "linux":
            # This starts the writing to disk, which the final sync would wait for, and frees pages for the next rows.
            os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def add_missing(self, rows: int) -> None:
        self._blocks.append((rows, None))

    def finish(self) -> None:
        shapes = {shape for _, shape in self._blocks if shape is not None}
        if len({len(shape) for shape in shapes}) > 1:
            raise InputError("An output's rank differs between samples, so it is no one array.", "Write .jsonl.")
        widest = tuple(max(sizes) for sizes in zip(*shapes, strict=True))
        rows = sum(count for count, _ in self._blocks)
        if any(shape != widest for _, shape in self._blocks):
            self._spread(rows, widest)
        header = repr({"descr": self._dtype.str, "fortran_order": False, "shape": (rows, *widest)})
        prefix = np.lib.format.magic(1, 0) + struct.pack("<H", _HEADER_BYTES - 10)
        self.file.seek(0)
        self.file.write((prefix + header.encode()).ljust(_HEADER_BYTES - 1) + b"\n")

    def _spread(self, rows: int, widest: Shape) -> None:
        """Pad every block in place. The last moves first, so that none is overwritten before it is read."""
        old_start = self.file.tell()
        for count, shape in reversed(self._blocks):
            padded = np.full((count, *widest), missing_value(self._dtype) if shape is None else 0, self._dtype)
            if shape is not None:
                size = count * math.prod(shape) * self._dtype.itemsize
                old_start -= size
                self.file.seek(old_start)
                block = np.frombuffer(self.file.read(size), self._dtype).reshape(count, *shape)
                padded[tuple(map(slice, block.shape))] = block
            rows -= count
            self.file.seek(_HEADER_BYTES + rows * math.prod(widest) * self._dtype.itemsize)
            self.file.write(padded.data)


class NpyWriter:
    """Writes the one output that the answers come from."""

    def __init__(self, file: IO[bytes]) -> None:
        self._array = _GrowingArray(file, 0)

    def write(self, results: Results) -> int:
        arrays = results.arrays()
        name = results.task.output
        if not arrays:
            self._array.add_missing(results.size)
        elif name is None and len(arrays) > 1:
            raise InputError(
                f"A .npy file holds one array, and the model gives {listing(arrays)}.",
                "Pick one with --output-name, or write .npz.",
            )
        else:
            self._array.add(arrays[name or next(iter(arrays))])
        return results.size

    def finish(self) -> None:
        self._array.finish()


class NpzWriter:
    """Writes every output. A zip file takes one member at a time, so each grows in a file of its own until the end."""

    def __init__(self, file: IO[bytes], folder: Path, cleanup: ExitStack) -> None:
        self._file = file
        self._folder = folder
        self._cleanup = cleanup
        self._arrays: dict[str, _GrowingArray] = {}
        self._rows = 0

    def write(self, results: Results) -> int:
        arrays = results.arrays()
        for name, array in arrays.items():
            if name not in self._arrays:
                # Beside the output, since the folder for temporary files may be in memory.
                spool = self._cleanup.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
                self._arrays[name] = _GrowingArray(spool, self._rows)
            self._arrays[name].add(array)
        if not arrays:
            for growing in self._arrays.values():
                growing.add_missing(results.size)
        self._rows += results.size
        return results.size

    def finish(self) -> None:
        with zipfile.ZipFile(self._file, "w") as archive:
            for name, array in self._arrays.items():
                array.finish()
                array.file.seek(0)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    shutil.copyfileobj(array.file, member)
