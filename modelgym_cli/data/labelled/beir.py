"""Reads a retrieval data set in BEIR's layout: corpus.jsonl, queries.jsonl and qrels/test.tsv."""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from modelgym_cli.data.labelled.sets import Collection
from modelgym_cli.data.labelled.text_files import numbered_lines
from modelgym_cli.errors import InputError, listing

_log = logging.getLogger(__name__)

_CORPUS = "corpus.jsonl"
_SPLITS = ("test", "dev", "validation", "train")
_HEADINGS = (("queryid", "qid", "query"), ("corpusid", "docid", "docno", "pid"), ("score", "relevance", "rel", "label"))
_JUDGEMENT_FORM = "It needs the columns query-id, corpus-id and score, with tabs between."


def find_judgements(path: Path) -> Path | None:
    """Return the qrels file of a BEIR folder, or the path itself if it is one. Other data gives None."""
    if path.is_file():
        return path if path.absolute().parent.name == "qrels" else None
    if not (path / _CORPUS).is_file():
        return None
    splits = {file.stem.casefold(): file for file in sorted(path.glob("qrels/*.tsv")) + sorted(path.glob("qrels.tsv"))}
    for name in (*_SPLITS, *splits):
        if name in splits:
            if len(splits) > 1:
                _log.info("Judging by %s. For another split, give its file as the data.", splits[name])
            return splits[name]
    raise InputError(f"{path} has {_CORPUS}, but no qrels/test.tsv.", _JUDGEMENT_FORM)


def collection_files(qrels: Path) -> list[Path]:
    """Return those of the corpus and the queries that lie where a qrels file's belong."""
    return [file for file in _texts_of(qrels) if file.is_file()]


def _texts_of(qrels: Path) -> tuple[Path, Path]:
    folder = qrels.absolute().parent
    if folder.name == "qrels":
        folder = folder.parent
    return folder / _CORPUS, folder / "queries.jsonl"


def read_beir(qrels: Path) -> Collection:
    """Return the corpus, and the queries that have a relevant document."""
    documents, queries = map(_read_texts, _texts_of(qrels))
    judgements = {query: judged for query, judged in _read_judgements(qrels).items() if max(judged.values()) > 0}
    if not judgements:
        raise InputError(f"{qrels} marks no document as relevant.", _JUDGEMENT_FORM)
    if unknown := [query for query in judgements if query not in queries]:
        raise InputError(f"{qrels} judges queries that queries.jsonl lacks: {listing(unknown)}.", _JUDGEMENT_FORM)
    relevant = {name for judged in judgements.values() for name, relevance in judged.items() if relevance > 0}
    absent = sorted(relevant - documents.keys())
    if len(absent) == len(relevant):
        raise InputError(f"{_CORPUS} has none of the documents in {qrels}: {listing(absent)}.", _JUDGEMENT_FORM)
    if absent:
        _log.warning("%s lacks relevant documents, which count as not found: %s.", _CORPUS, listing(absent))
    return Collection(documents=documents, queries={name: queries[name] for name in judgements}, judgements=judgements)


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each line that is not blank."""
    return ((f"{place},", line) for place, line in numbered_lines(path) if line.strip("\t,;"))


def _read_texts(path: Path) -> dict[str, str]:
    texts: dict[str, str] = {}
    for place, line in _lines(path):
        try:
            record = {key.casefold(): value for key, value in json.loads(line).items()}
            name = str(record["_id"] if "_id" in record else record["id"])
            # As BEIR's own dense retriever joins them.
            text = " ".join([record.get("title") or "", record["text"] or ""]).strip()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InputError(
                f"{place} is not a record with an id and a text.", 'Write {"_id": "1", "text": "..."}.'
            ) from None
        if texts.setdefault(name, text) != text:
            raise InputError(f"{place} has the id {name} again, with another text.", "Give each its own id.")
    return texts


def _read_judgements(path: Path) -> dict[str, dict[str, float]]:
    rows = [(place, _cells(line)) for place, line in _lines(path)]
    header = next((index for index, (_, cells) in enumerate(rows) if _columns(cells)), None)
    # With no header, these are BEIR's order and also TREC's, which has a column of zeros after the query.
    columns = (0, -2, -1) if header is None else _columns(rows[header][1])
    judgements: dict[str, dict[str, float]] = defaultdict(dict)
    # What is above a header is a title, and files that were joined together repeat it.
    for place, cells in rows[header:]:
        if _columns(cells):
            continue
        is_whole = len(cells) in (3, 4) if header is None else len(cells) > max(columns)
        query, document, grade = (cells[index] if is_whole else "" for index in columns)
        relevance = _number(grade)
        if relevance is None or not query or not document:
            raise InputError(f"{place} is not a judgement.", _JUDGEMENT_FORM)
        judgements[query][document] = relevance
    return judgements


def _cells(line: str) -> list[str]:
    delimiter = next((each for each in "\t;,|" if each in line), None)
    return [cell.strip(' "') for cell in line.split(delimiter)]


def _columns(cells: list[str]) -> tuple[int, ...]:
    """Return the indices of the query, the document and the relevance if this line is a header, and else none."""
    names = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
    found = [[index for index, name in enumerate(names) if name in usual] for usual in _HEADINGS]
    return tuple(indices[0] for indices in found) if all(found) else ()


def _number(text: str) -> float | None:
    try:
        return float(text) if math.isfinite(float(text)) else None
    except ValueError:
        return None
