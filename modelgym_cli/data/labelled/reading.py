"""Recognises which form of labelled data a path holds, and reads it."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from modelgym_cli.data.labelled.arrays import read_labelled_arrays
from modelgym_cli.data.labelled.beir import collection_files, find_judgements, read_beir
from modelgym_cli.data.labelled.coco import is_coco, read_coco
from modelgym_cli.data.labelled.folders import by_class_folder, with_transcripts
from modelgym_cli.data.labelled.sets import Example, LabelledData
from modelgym_cli.data.labelled.tagged_words import CONLL_SUFFIXES, TAG_COLUMNS, read_tagged_words
from modelgym_cli.data.rows import BlankTextError, Row, read_rows
from modelgym_cli.data.sources import Kind, find_samples
from modelgym_cli.data.text import takes_tokens
from modelgym_cli.errors import InputError, listing
from modelgym_cli.files.mirror import as_here
from modelgym_cli.files.stdin import STDIN
from modelgym_cli.settings.tasks import TaskName
from modelgym_cli.tensors.signature import Signature

_log = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
# Each list of columns is tried in order, where the user names none.
_FILE_COLUMNS = ("file_name", "file", "filename", "path", "audio_filepath", "image", "audio")
_LABEL_COLUMNS = {
    TaskName.CTC: ("transcription", "transcript", "text", "sentence", "label"),
    TaskName.TOKEN_CLASSIFICATION: TAG_COLUMNS,
}


def read_labelled(
    path: Path, task: TaskName, signature: Signature, column: str | None, label_column: str | None
) -> LabelledData:
    """Read all of the data for a model. `column` and `label_column` are those flags' values."""
    if qrels := find_judgements(path):
        return read_beir(qrels)
    examples = list(_examples(path, task, signature, column, label_column))
    if not examples:
        raise InputError(f"{path} holds no samples.", "Give at least one, with its label.")
    return examples


def files_named_by(file: Path, column: str | None) -> Iterator[Path]:
    """Yield the other files that reading this one can lead to: COCO's images, BEIR's texts, or those a table lists."""
    if find_judgements(file):
        yield from collection_files(file)
    elif file.suffix.lower() == ".json" and is_coco(file):
        yield from filter(Path.is_file, (Path(str(example.sample)) for example in read_coco(file)))
    elif file.suffix.lower() in (*_TABLE_SUFFIXES, ".json"):
        for heading in [column] if column else _FILE_COLUMNS:
            # A column of texts ends this at its first row. Whatever else is wrong is for the reader to tell.
            with suppress(InputError, OSError):
                for row in read_rows(file, heading):
                    if not row.problem:
                        yield _listed_file(file, row.texts[0], "")


def _examples(
    path: Path, task: TaskName, signature: Signature, column: str | None, label_column: str | None
) -> Iterator[Example]:
    if task is TaskName.DETECTION:
        return iter(read_coco(_coco_file(path)))
    if task is TaskName.TOKEN_CLASSIFICATION and path.is_file() and path.suffix.lower() in CONLL_SUFFIXES:
        return _rows(path, task, signature, column, label_column)
    kind, files = find_samples(path)
    if kind is Kind.ARRAYS:
        inputs = [spec.name for spec in signature.inputs]
        names = [label_column] if label_column else ["label", "labels", "y"]
        return itertools.chain.from_iterable(read_labelled_arrays(file, inputs, names) for file in files)
    if path.is_dir() and kind is not Kind.TEXT:
        # The Hub's image and audio folders list their labels in such a file.
        listed = [file for file in sorted(path.iterdir()) if file.stem.casefold() in ("metadata", "labels", "manifest")]
        tables = [file for file in listed if file.suffix.lower() in _TABLE_SUFFIXES]
        if not tables:
            return with_transcripts(files) if task is TaskName.CTC else by_class_folder(path, files)
        files = tables[:1]
    elif path.is_dir() and all(file.suffix.lower() == ".txt" and file.parent != path for file in files):
        return by_class_folder(path, files)
    elif kind is not Kind.TEXT:
        raise InputError(
            f"{path} has no labels that mgym can read for the task {task}.",
            "Give labelled rows, a .npz file or a folder for each class. COCO's JSON needs --task object-detection.",
        )
    return itertools.chain.from_iterable(_rows(file, task, signature, column, label_column) for file in files)


def _coco_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    files = [*path.glob("*.json"), *path.glob("annotations/*.json")]
    found = sorted(file for file in files if is_coco(file))
    if len(found) != 1:
        raise InputError(
            f"A detector needs one COCO JSON file, and {path} has {listing(found)}.", "Give that file as the data."
        )
    return found[0]


def _rows(
    path: Path, task: TaskName, signature: Signature, column: str | None, label_column: str | None
) -> Iterator[Example]:
    """Read a table whose samples are texts or, for a model that takes none, the paths of files."""
    is_tagged = task is TaskName.TOKEN_CLASSIFICATION and path != STDIN
    if is_tagged and (sentences := read_tagged_words(path, column, label_column)) is not None:
        yield from sentences
        return
    has_texts = takes_tokens(signature)
    columns = [column] if column or has_texts else list(_FILE_COLUMNS)
    label_columns = [label_column] if label_column else _LABEL_COLUMNS.get(task, ["label"])
    unit = "row" if path.suffix.lower() == ".parquet" else "line"
    name = "standard input" if path == STDIN else path
    blank = []
    for row in _first_that_reads(path, columns, label_columns):
        if isinstance(row.problem, BlankTextError):
            blank.append(row.line)
            continue
        if row.problem:
            raise row.problem
        place = f"{name}, {unit} {row.line}"
        if not all(row.texts):
            raise InputError(f"{place} has only one text of a pair.", "Fill in the other, or remove the row.")
        if has_texts:
            yield Example(row.texts[0] if len(row.texts) == 1 else row.texts, row.label, place)
        else:
            yield Example(_listed_file(path, row.texts[0], place), row.label, place)
    if blank:
        _log.warning("%s: leaving out the rows whose text is blank: %s %s.", name, unit, listing(blank))


def _first_that_reads(path: Path, columns: Sequence[str | None], label_columns: Sequence[str]) -> list[Row]:
    """Return the rows under the first headings that the file has. If it has none, the error is for the most usual."""
    errors = []
    for column, label_column in itertools.product(columns, label_columns):
        try:
            return list(read_rows(path, column, label_column=label_column))
        except InputError as error:
            if path == STDIN:
                raise
            errors.append((column, error))
    # An error that does not name the sample's column shows that it was found.
    raise next((error for column, error in errors if f"'{column}'" not in error.message), errors[0][1])


def _listed_file(table: Path, name: str, place: str) -> Path:
    relative = as_here(Path(name.replace("\\", "/")))
    # Common Voice keeps its recordings in clips/.
    for folder in (table.parent, table.parent / "clips", Path()):
        if (folder / relative).is_file():
            return folder / relative
    raise InputError(f"{place} names the file {name}, which does not exist.", f"Give paths from {table.parent}.")
