"""Chooses the columns that hold the text and the label, by their headings."""

import logging
import re
import shlex
from collections.abc import Sequence

from modelgym_cli.errors import InputError, choices_hint, listing

_log = logging.getLogger(__name__)

_TEXTS = ("text", "sentence")
_PAIRS = (
    *((f"{stem}{a}", f"{stem}{b}") for stem in ("sentence", "text", "question") for a, b in ("12", "ab")),
    *((first, second) for first in ("query", "question") for second in ("passage", "document", "doc", *_TEXTS)),
    ("premise", "hypothesis"),
)
_LABELS = ("label", "labels", "goldlabel", "class", "target", "score", "sentiment", "category", "relevance")
_IDS = ("id", "idx", "index", "uid", "uuid", "guid", "key")
_METADATA = ("url", "file", "filename", "path", "date", "timestamp", "lang", "language", "source", "split", "type")
_PROSE = ("body", "content", "prompt", "review", "comment", "query", "question", "passage", "document", *_TEXTS)
_USUAL = frozenset([*_TEXTS, *_LABELS, *_IDS, *(name for pair in _PAIRS for name in pair)])


def is_usual_heading(name: str) -> bool:
    """Return whether data sets often give this name to a text, a label or an id."""
    return _plain(name) in _USUAL


def names_prose(name: str) -> bool:
    """Return whether this name says that its column holds text."""
    return _plain(name) in _PROSE


def names_metadata(name: str) -> bool:
    """Return whether this name says that its column holds an id, a label or a note on the sample."""
    last_word = re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name.strip())[-1]
    return "label" in name.casefold() or last_word.casefold() in (*_IDS, *_LABELS, *_METADATA)


def text_columns(names: Sequence[str], column: str | None) -> list[int] | None:
    """Return the index of the text among these names, or the two of a pair. Return None if that is not clear."""
    if column is None:
        plain = [_plain(name) for name in names]
        choices = [[index] for index, name in enumerate(plain) if name in _TEXTS] or _usual_pairs(names)
        return choices[0] if len(choices) == 1 else None
    # A name may hold a comma itself, so it is tried whole before it is tried as a pair.
    for wanted in ([column], column.split(",", 1)):
        indices = [index for name in wanted if (index := _index_of(name, names)) is not None]
        if len(indices) == len(wanted):
            return indices
    return None


def numbered_columns(column: str | None, width: int) -> list[int] | None:
    """Return the indices that an option such as 2 or 2,3 stands for. Columns count from 1."""
    numbers = [part.strip() for part in (column or "").split(",", 1)]
    if all(re.fullmatch(r"[0-9]{1,6}", number) and 1 <= int(number) <= width for number in numbers):
        return [int(number) - 1 for number in numbers]
    return None


def label_index(names: Sequence[str], label_column: str | None) -> int | None:
    """Return the index of the label, or None if that is not clear. "label" also finds the one usual heading."""
    if label_column is None:
        return None
    if (index := _index_of(label_column, names)) is not None:
        return index
    usual = [index for index, name in enumerate(names) if _plain(name) in _LABELS and label_column == "label"]
    found = usual or numbered_columns(label_column, len(names)) or []
    return found[0] if len(found) == 1 else None


def warn_of_half_a_pair(place: str, names: Sequence[str], chosen: Sequence[int]) -> None:
    """Say so if the text that was chosen for the user could be one of a pair, as beside a question."""
    if len(chosen) == 1 and (pairs := _usual_pairs(names)):
        _log.warning("Only '%s' is read from %s. For pairs, add %s.", names[chosen[0]], place, _flag(names, pairs[0]))


def no_text_column(place: str, names: Sequence[str], column: str | None) -> InputError:
    """Return the error for headings among which `text_columns` found nothing."""
    if column is not None:
        return InputError(f"{place} has no one column '{column}'.", choices_hint(column, names, "It has"))
    flags = " or ".join(_flag(names, pair) for pair in _usual_pairs(names))
    hint = f"Add {flags}." if flags else f"Add --column: {listing(names)}. Two, as A,B, make a pair."
    return InputError(f"{place} does not show which column is the text.", hint)


def no_label_column(place: str, names: Sequence[str], label_column: str) -> InputError:
    """Return the error for headings among which `label_index` found nothing."""
    return InputError(f"{place} has no one column '{label_column}'.", f"Add --label-column: {listing(names)}.")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _index_of(wanted: str, names: Sequence[str]) -> int | None:
    matches = [index for index, name in enumerate(names) if name.strip().casefold() == wanted.strip().casefold()]
    if len(matches) > 1:
        matches = [index for index in matches if names[index] == wanted]
    return matches[0] if len(matches) == 1 else None


def _usual_pairs(names: Sequence[str]) -> list[list[int]]:
    plain = [_plain(name) for name in names]
    return [[plain.index(a), plain.index(b)] for a, b in _PAIRS if plain.count(a) == plain.count(b) == 1]


def _flag(names: Sequence[str], indices: Sequence[int]) -> str:
    return "--column " + shlex.quote(",".join(names[index].strip() for index in indices))
