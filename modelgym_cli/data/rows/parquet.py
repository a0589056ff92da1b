"""Reads the rows of a Parquet file, a batch at a time."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelgym_cli.data.rows import columns
from modelgym_cli.data.rows.row import ClassLabel, Row, row_of
from modelgym_cli.errors import InputError, first_line, require
from modelgym_cli.files.inputs import read_head, refuse_wrong_file_type

_BATCH_ROWS = 1024
_BUFFER_BYTES = 2**20


def parquet_rows(path: Path, column: str | None, label_column: str | None) -> Iterator[Row]:
    """Yield the rows of a Parquet file. Only the columns that are needed are read."""
    refuse_wrong_file_type(path, read_head(path, "data file"), "Parquet")
    arrow = require("pyarrow", "data", "Reading Parquet")
    parquet = require("pyarrow.parquet", "data", "Reading Parquet")
    try:
        # Without a buffer, a whole row group is held in memory.
        with path.open("rb") as stream:
            file = parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            yield from _rows(file, str(path), column, label_column)
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}", "Download or save it again.") from error


def _rows(file: Any, name: str, column: str | None, label_column: str | None) -> Iterator[Row]:
    schema = file.schema_arrow
    texts = [schema.names[index] for index in _text_columns(schema, name, column)]
    label_at = columns.label_index(schema.names, label_column)
    if label_column is not None and label_at is None:
        raise columns.no_label_column(name, schema.names, label_column)
    label = None if label_at is None else schema.names[label_at]
    classes = _classes(schema, label)
    place, numbers = f"{name}, row", itertools.count(1)
    wanted = list(dict.fromkeys(texts if label is None else [*texts, label]))
    for batch in file.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False):
        values = batch.to_pydict()
        labels = [None] * len(batch) if label is None else values[label]
        if classes:
            labels = [classes.get(each, each) if isinstance(each, int) else each for each in labels]
        for *cells, row_label in zip(*(values[text] for text in texts), labels, strict=True):
            yield row_of(cells, row_label, place, next(numbers))


def _text_columns(schema: Any, name: str, column: str | None) -> list[int]:
    names, types = schema.names, [str(field.type) for field in schema]
    indices = columns.text_columns(names, column) or columns.numbered_columns(column, len(names))
    for index in indices or range(0 if column else len(names)):
        # The Hub stores an image or a sound as {bytes, path}.
        if types[index].startswith("struct<") and "bytes: " in types[index]:
            raise InputError(
                f"The column '{names[index]}' of {name} holds images or audio, and mgym reads only text from Parquet.",
                "Save them as files, and give their folder. To read a text, name it with --column.",
            )
    if indices is None and column is None:
        strings = [index for index, kind in enumerate(types) if "string" in kind]
        if len(strings) == 1 and "<" not in types[strings[0]] and not columns.names_metadata(names[strings[0]]):
            indices = strings
    if indices is None:
        raise columns.no_text_column(name, names, column)
    if column is None:
        columns.warn_of_half_a_pair(name, names, indices)
    return indices


def _classes(schema: Any, label: str | None) -> dict[int, ClassLabel | None]:
    """Return what each number in the label's column stands for, if the Hub's metadata says."""
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][label]["names"]
    except (KeyError, TypeError, ValueError):
        return {}
    # The Hub gives -1 to a row whose label is withheld.
    classes: dict[int, ClassLabel | None] = {-1: None}
    for number, name in enumerate(names):
        classes[number] = named = ClassLabel(number)
        named.name = str(name)
    return classes
