"""Keeps a bounded number of samples from a stream that can be read only once."""

import math

import numpy as np

from modelgym_cli.tensors.feeds import Feed

# However large they are, fewer samples than this say too little.
_FEWEST = 4


class Reservoir:
    """Samples drawn evenly from all that were offered, by reservoir sampling."""

    def __init__(self, capacity: int, most_bytes: float = math.inf) -> None:
        self.samples: list[Feed] = []
        self._capacity = capacity
        self._most_bytes = most_bytes
        self._offered = 0
        self._rng = np.random.default_rng(0)

    def offer(self, feed: Feed) -> None:
        """Perhaps keep a copy of the feed, whose arrays its maker may fill again."""
        self._offered += 1
        if len(self.samples) < self._capacity:
            self.samples.append(_copy(feed))
        elif (slot := int(self._rng.integers(self._offered))) < self._capacity:
            self.samples[slot] = _copy(feed)
        else:
            return
        while len(self.samples) > _FEWEST and sum(map(bytes_in, self.samples)) > self._most_bytes:
            del self.samples[int(self._rng.integers(len(self.samples)))]
            self._capacity = len(self.samples)


def bytes_in(feed: Feed) -> int:
    """Return the size of all the feed's arrays."""
    return sum(array.nbytes for array in feed.values())


def _copy(feed: Feed) -> Feed:
    return {name: array.copy() for name, array in feed.items()}
