"""Turns a tagger's labels into entities, whether the data gives character spans or a tag for each word."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from modelgym_cli.data.labelled.classes import match_classes
from modelgym_cli.data.labelled.sets import Example
from modelgym_cli.errors import InputError

_OUTSIDE = "O"
_PREFIXED = re.compile(r"([BILUES])-(.+)")
_FORMS = (
    'Give a tag for each word, such as "B-PER I-PER O", or spans, such as [{"label": "PER", "start": 0, "end": 8}].'
)


class Span(NamedTuple):
    """An entity, by its characters in the text."""

    label: str
    start: int
    end: int


def read_entities(examples: Sequence[Example], tags: Sequence[str]) -> list[frozenset[Span]]:
    """Return each text's entities, with the model's own spelling of their types. `tags` are the model's classes."""
    types = list(dict.fromkeys(_split_tag(tag)[1] for tag in tags))
    # A model trained on IOB1 has no B- tags, but can be scored on data that does.
    known_tags = list(dict.fromkeys([*tags, *(f"{prefix}-{name}" for name in types for prefix in "BILUES")]))
    entities = []
    for example in examples:
        items = _items(example)
        if not has_word_tags(example):
            spans = [_given_span(item, example) for item in items]
            numbers = match_classes([(span.label, example.place) for span in spans], types)
            entities.append(frozenset(span._replace(label=types[numbers[span.label]]) for span in spans))
        else:
            words = _words(str(example.sample))
            if len(items) != len(words):
                raise InputError(f"{example.place} has {len(words)} words and {len(items)} tags.", _FORMS)
            entities.append(frozenset(_tagged_spans(words, _tag_names(items, example, tags, known_tags))))
    return entities


def has_word_tags(example: Example) -> bool:
    """Return whether the label is a tag for each word, and not a list of spans."""
    return any(not isinstance(item, dict | list | tuple) for item in _items(example))


def on_whole_words(spans: Sequence[Span], text: str) -> Iterator[Span]:
    """Give each word the tag of its first piece, as taggers are trained and scored, and join the words again."""
    words = _words(text)
    tags = []
    for word in words:
        span = next((span for span in spans if span.start <= word.start() < span.end), None)
        if span is None:
            tags.append(_OUTSIDE)
        else:
            # An entity that starts on a later piece of the word before continues that word's.
            tags.append(f"{'B' if span.start == word.start() else 'I'}-{span.label}")
    return _tagged_spans(words, tags)


def _words(text: str) -> list[re.Match[str]]:
    return list(re.finditer(r"\S+", text))


def _items(example: Example) -> list[Any]:
    label = example.label
    if isinstance(label, str):
        try:
            # pandas saves a list in a CSV cell as Python writes it.
            return list(ast.literal_eval(label)) if label.startswith("[") else label.split()
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            raise InputError(f"{example.place}: the label is not a list.", _FORMS) from None
    if label is None:
        return []
    return label if isinstance(label, list) else [label]


def _given_span(item: Any, example: Example) -> Span:
    match item:
        case {"label": label, "start": int(start), "end": int(end)} | [int(start), int(end), label]:
            if 0 <= start < end <= len(str(example.sample)):
                return Span(str(label), start, end)
            raise InputError(f"{example.place}: {start} to {end} is not in the text.", "Count characters, from 0.")
    raise InputError(f"{example.place}: {json.dumps(item, default=str)} is not an entity.", _FORMS)


def _tag_names(items: Sequence[object], example: Example, tags: Sequence[str], known_tags: Sequence[str]) -> list[str]:
    by_name = {tag.casefold(): tag for tag in known_tags}
    others = [(item, example.place) for item in items if str(item).casefold() not in by_name]
    numbers = match_classes(others, tags)
    return [by_name.get(str(item).casefold()) or tags[numbers[str(item)]] for item in items]


def _tagged_spans(words: Sequence[re.Match[str]], tags: Sequence[str]) -> Iterator[Span]:
    """Join words into entities. As in CoNLL's scorer, an I- tag that continues nothing starts an entity."""
    current, is_open = None, False
    for word, tag in zip(words, tags, strict=True):
        prefix, name = _split_tag(tag)
        if current and is_open and name == current.label and prefix in "ILE":
            current = current._replace(end=word.end())
        else:
            if current:
                yield current
            current = None if name == _OUTSIDE else Span(name, word.start(), word.end())
        is_open = prefix in "BI"
    if current:
        yield current


def _split_tag(tag: str) -> tuple[str, str]:
    match = _PREFIXED.fullmatch(tag)
    return (match[1], match[2]) if match else ("I", tag)
