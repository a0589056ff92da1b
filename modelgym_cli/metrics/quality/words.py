"""The word error rate, for speech. It equals jiwer's on the same words."""

import unicodedata
from collections.abc import Sequence

from modelgym_cli.metrics.quality.metric import WeightedScore, ratio_of


def word_error_rate(labels: Sequence[str], answers: Sequence[str]) -> WeightedScore:
    """Score the words that were substituted, left out or added, as a share of all the transcripts' words."""
    spoken = [words_of(label) for label in labels]
    errors = [_edit_distance(words, words_of(answer)) for words, answer in zip(spoken, answers, strict=True)]
    return ratio_of(errors, [len(words) for words in spoken])


def words_of(text: str) -> list[str]:
    """Split a text into words, without the letter case and punctuation that most speech models do not write."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    spaced = "".join(" " if unicodedata.category(char)[0] == "P" and char != "'" else char for char in text)
    # An apostrophe inside a word is part of it, and around one it is a quotation mark.
    return [word for part in spaced.split() if (word := part.strip("'"))]


def _edit_distance(wanted: Sequence[str], given: Sequence[str]) -> int:
    previous = list(range(len(given) + 1))
    for row, word in enumerate(wanted, start=1):
        current = [row]
        for column, other in enumerate(given):
            current.append(min(previous[column] + (word != other), previous[column + 1] + 1, current[column] + 1))
        previous = current
    return previous[-1]
