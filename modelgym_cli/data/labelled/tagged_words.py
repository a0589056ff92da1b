"""Reads a tagger's data: CoNLL's columns, and records with a list of tags or spans, as the Hub has them."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from modelgym_cli.data.labelled.sets import Example
from modelgym_cli.data.labelled.text_files import numbered_lines
from modelgym_cli.data.rows.json_rows import parse
from modelgym_cli.errors import InputError, first_line, listing, require

CONLL_SUFFIXES = (".conll", ".bio", ".iob", ".iob2", ".txt")
TAG_COLUMNS = ("label", "labels", "ner_tags", "ner", "tags", "entities", "spans")
_WORD_COLUMNS = ("tokens", "words", "text")


def read_tagged_words(path: Path, column: str | None, label_column: str | None) -> list[Example] | None:
    """Return each sentence with its tags, or None if the file has no lists of tags."""
    suffix = path.suffix.lower()
    if suffix in CONLL_SUFFIXES:
        return list(_conll_sentences(path))
    if suffix == ".parquet":
        records = _parquet_records(path)
    else:
        records = ((place, parse(line)) for place, line in numbered_lines(path) if line)
    word_columns, tag_columns = [column] if column else _WORD_COLUMNS, [label_column] if label_column else TAG_COLUMNS
    examples: list[Example] = []
    for place, record in records:
        words, tags = _first_of(record, word_columns, list | str), _first_of(record, tag_columns, list)
        if not examples and (words is None or (tags is None and isinstance(words, str))):
            return None
        if words is None or tags is None:
            raise InputError(
                f"{place} lacks its words or its list of tags.",
                f"Name their columns with --column and --label-column. The usual ones: {listing(TAG_COLUMNS)}.",
            )
        if words:
            # A text keeps the spaces before it, since its spans count them.
            examples.append(Example(words if isinstance(words, str) else " ".join(map(str, words)), tags, place))
    return examples


def _first_of(record: Any, names: Iterable[str], kind: Any) -> Any:
    if not isinstance(record, Mapping):
        return None
    fitting = {key.casefold(): value for key, value in record.items() if isinstance(value, kind)}
    return next((fitting[name.casefold()] for name in names if name.casefold() in fitting), None)


def _conll_sentences(path: Path) -> Iterator[Example]:
    """Read a word on each line, with its tag in the last column. A blank line ends a sentence."""
    for is_sentence, group in itertools.groupby(numbered_lines(path), key=lambda line: bool(line[1])):
        rows = [(place, line.split()) for place, line in group if is_sentence and not line.startswith("-DOCSTART-")]
        for place, cells in rows:
            if len(cells) < 2:
                raise InputError(f"{place} has no tag.", "Put a word and its tag on each line, as CoNLL does.")
        if rows:
            yield Example(" ".join(cells[0] for _, cells in rows), [cells[-1] for _, cells in rows], rows[0][0])


def _parquet_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row, with tags as the names that the Hub's metadata gives them. A model may number them otherwise."""
    arrow = require("pyarrow", "data", "Reading Parquet")
    try:
        table = require("pyarrow.parquet", "data", "Reading Parquet").read_table(path)
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}", "Download or save it again.") from error
    features = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for number, record in enumerate(table.to_pylist(), start=1):
        for column, feature in features.items():
            match feature:
                case {"feature": {"names": list(names)}} | [{"names": list(names)}]:
                    by_number = dict(enumerate(names))
                    record[column] = [by_number.get(tag, tag) for tag in record.get(column) or ()]
        yield f"{path}, row {number}", record
