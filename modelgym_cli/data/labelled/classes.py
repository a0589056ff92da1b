"""Matches the labels in a user's data with a model's classes."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from modelgym_cli.data.rows import ClassLabel
from modelgym_cli.errors import InputError, choices_hint, listing

_log = logging.getLogger(__name__)

_WHOLE_NUMBER = re.compile(r"(\d{1,9})([.,]0*)?", re.ASCII)
_NO_NAMES = (
    "The model does not name its classes. Label the data with their numbers, from 0 to {last}, "
    "or add --processor with a Hub id or a folder whose config.json has id2label."
)


def numbered_names(count: int) -> tuple[str, ...]:
    """Return the names that transformers gives to classes that have none."""
    return tuple(f"LABEL_{number}" for number in range(count))


def match_classes(labels: Iterable[tuple[object, str]], names: Sequence[str]) -> dict[str, int]:
    """Return the class number of each distinct label, keyed by the label's `str`. Each label comes with its place.

    A label is a class's name, in any letter case, or its number.
    """
    places: dict[str, str] = {}
    given_names = {}
    for label, place in labels:
        places.setdefault(str(label), place)
        if isinstance(label, ClassLabel):
            given_names[str(label)] = _key(label.name)
    by_name = _numbers_by_name(names)
    if given_names and all(len(by_name.get(given_names.get(label, ""), ())) == 1 for label in places):
        # The data set names its numbers, and the model may give those names other numbers.
        return {label: by_name[name][0] for label, name in given_names.items()}
    # Names may be digits themselves, as for ratings of 1 to 5. All labels must then be read in the same way.
    are_all_names = all(_key(label) in by_name for label in places)
    matched = {}
    for label, place in places.items():
        number = _as_number(label, len(names))
        if number is None or are_all_names:
            matched[label] = _named_class(label, place, names, by_name.get(_key(label), []))
        else:
            matched[label] = number
    for label, number in matched.items():
        if _as_number(label, len(names)) not in (None, number):
            _log.warning("The label %s is taken as the name of class %d, and not as a class number.", label, number)
            break
    return matched


def _key(name: str) -> str:
    """Return a name without what differs between a folder, a spreadsheet and a config."""
    return " ".join(name.casefold().replace("_", " ").split())


def _numbers_by_name(names: Sequence[str]) -> dict[str, list[int]]:
    whole, synonyms = defaultdict(list), defaultdict(list)
    for number, name in enumerate(names):
        whole[_key(name)].append(number)
        # ImageNet's names are lists, such as "tabby, tabby cat".
        for synonym in {_key(part) for part in name.split(",")}:
            synonyms[synonym].append(number)
    return {**synonyms, **whole}


def _as_number(label: str, classes: int) -> int | None:
    text = _key(label)
    match = _WHOLE_NUMBER.fullmatch({"false": "0", "true": "1"}.get(text, text) if classes == 2 else text)
    return int(match[1]) if match and int(match[1]) < classes else None


def _named_class(label: str, place: str, names: Sequence[str], numbers: Sequence[int]) -> int:
    if len(numbers) == 1:
        return numbers[0]
    if numbers:
        raise InputError(
            f"{place}: the model has several classes named '{label}'.", f"Use the number of one: {listing(numbers)}."
        )
    last = len(names) - 1
    if tuple(names) == numbered_names(len(names)):
        hint = _NO_NAMES.format(last=last)
    else:
        hint = f"Use a class's name, or its number from 0 to {last}. {choices_hint(label, names, 'The classes')}"
    raise InputError(f"{place}: '{label}' is not one of the model's classes.", hint)
