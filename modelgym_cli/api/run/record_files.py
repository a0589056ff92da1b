"""Writes a record for each sample, as JSON lines or as Parquet."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from modelgym_cli.api.pipeline.results import Results
from modelgym_cli.errors import InputError, require

_BYTES_IN_A_ROW_GROUP = 2**23


class _Records:
    """Numbers the samples across windows, and makes their records."""

    def __init__(self, names: Sequence[Path] | None) -> None:
        self._names = names
        self._count = 0

    def of(self, results: Results) -> Iterator[dict[str, Any]]:
        for answer in results.answers():
            record: dict[str, Any] = {"index": self._count}
            if self._names:
                record["file"] = _valid_unicode(str(self._names[self._count]))
            self._count += 1
            if isinstance(answer, InputError):
                yield record | {"error": _valid_unicode(answer.message)}
            else:
                yield record | results.task.record(answer)


class JsonLinesWriter:
    """Writes one JSON object a line. NaN and infinity become null."""

    def __init__(self, file: IO[bytes], names: Sequence[Path] | None) -> None:
        self._file = file
        self._records = _Records(names)
        self._encoder = msgspec.json.Encoder(enc_hook=lambda array: array.tolist())

    def write(self, results: Results) -> int:
        for record in self._records.of(results):
            self._file.write(self._encoder.encode(record) + b"\n")
        self._file.flush()
        return results.size

    def finish(self) -> None:
        """Do nothing, since each line is whole when it is written."""


class ParquetWriter:
    """Writes a column for each key of the records. `error` is always one, and is null for a good sample."""

    def __init__(self, file: IO[bytes], names: Sequence[Path] | None, cleanup: ExitStack) -> None:
        self._arrow = require("pyarrow", "data", "Writing Parquet")
        self._parquet = require("pyarrow.parquet", "data", "Writing Parquet")
        self._file = file
        self._cleanup = cleanup
        self._records = _Records(names)
        self._writer: Any = None
        self._waiting: list[dict[str, Any]] = []
        """Records that came before the first answer, from which the columns' types are taken."""
        self._row_group: list[Any] = []

    def write(self, results: Results) -> int:
        self._waiting += self._records.of(results)
        if self._writer is None and len(results.problems) < results.size:
            self._open(next(record for record in self._waiting if "error" not in record))
        if self._writer is not None:
            rows = [{key: _as_lists(value) for key, value in record.items()} for record in self._waiting]
            self._row_group.append(self._arrow.Table.from_pylist(rows, self._writer.schema))
            self._waiting = []
        if sum(table.nbytes for table in self._row_group) > _BYTES_IN_A_ROW_GROUP:
            self.finish()
        return results.size

    def finish(self) -> None:
        if self._row_group:
            self._writer.write_table(self._arrow.concat_tables(self._row_group))
            self._row_group = []

    def _open(self, answered: dict[str, Any]) -> None:
        arrow = self._arrow
        scored = [("label", arrow.string()), ("score", arrow.float64())]
        span = [("start", arrow.int64()), ("end", arrow.int64()), ("text", arrow.string())]
        # These lists may be empty in the first answer, which then says nothing of their type.
        stated = {
            "entities": arrow.list_(arrow.struct([*scored, *span])),
            "detections": arrow.list_(arrow.struct([*scored, ("box", arrow.list_(arrow.float64()))])),
        }
        columns = {}
        for key, value in answered.items():
            is_stated = key in stated and isinstance(value, list)
            columns[key] = stated[key] if is_stated else self._type_of(value)
        schema = arrow.schema(columns | {"error": arrow.string()})
        self._writer = self._cleanup.enter_context(self._parquet.ParquetWriter(self._file, schema))

    def _type_of(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            return self._arrow.scalar(value).type
        nested = self._arrow.from_numpy_dtype(_widened(value).dtype)
        for _ in range(value.ndim):
            nested = self._arrow.list_(nested)
        return nested


def _as_lists(value: Any) -> Any:
    """Split an array into lists of vectors, since pyarrow takes no array with more axes."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return list(map(_as_lists, value)) if isinstance(value, np.ndarray) and value.ndim > 1 else _widened(value)


def _widened(array: Any) -> Any:
    """Widen 16-bit floats, which few readers of Parquet know."""
    return array.astype(np.float32) if array.dtype.kind in "fV" and array.itemsize < 4 else array


def _valid_unicode(text: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8."""
    return os.fsencode(text).decode(errors="backslashreplace")
