"""Cuts a stream of samples into windows, and warns at its end of what happened in them."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from modelgym_cli.api.pipeline.results import Results

_log = logging.getLogger(__name__)

# Windows start small and double, so that every stage soon has work and the first answers come early.
_FIRST_WINDOW = 256


def windows_of(samples: Iterable[Any], largest: int) -> Iterator[list[Any]]:
    """Yield consecutive samples. Only those in one window share a batch, so the cuts decide an answer's last bits."""
    remaining = iter(samples)
    size = min(_FIRST_WINDOW, largest)
    while window := list(itertools.islice(remaining, size)):
        yield window
        size = min(2 * size, largest)


def with_warnings(finished: Iterable[Results], truncation_note: str | None) -> Iterator[Results]:
    """Pass the results on, and after the last say how many samples gave NaN, and with a note, how many were cut."""
    count = truncated = not_finite = 0
    for results in finished:
        count += results.size
        truncated += results.truncated
        not_finite += int(results.not_finite().sum())
        yield results
    if truncated and truncation_note is not None:
        _log.warning("%d of %d samples were cut to %s", truncated, count, truncation_note)
    if not_finite:
        _log.warning(
            "The model gave NaN or infinity for %d of %d samples. Check it on them with mgym verify --data.",
            not_finite,
            count,
        )
