"""The forms that labelled data takes, once it has been read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from modelgym_cli.tensors.feeds import Feed


class Example(NamedTuple):
    """One sample with its label."""

    sample: str | tuple[str, ...] | Path | Feed
    """A text, a pair of texts, an image or audio file, or a row of each input's array."""
    label: Any
    """As the data has it. What it means depends on the model's task."""
    place: str
    """Where the user can find it, such as 'dev.csv, line 12'."""


@dataclass(frozen=True, kw_only=True)
class Collection:
    """Documents, and queries with the documents that answer them. All are keyed by their ids."""

    documents: Mapping[str, str]
    queries: Mapping[str, str]
    judgements: Mapping[str, Mapping[str, float]]
    """For each query, the relevance of the documents that were judged. At least one is above 0."""


LabelledData = Sequence[Example] | Collection
