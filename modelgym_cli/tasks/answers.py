"""The answers that have several parts. The others are plain: an array, a float, a string or a dict of arrays."""

from dataclasses import dataclass, field

from modelgym_cli.tensors.feeds import Array


@dataclass(frozen=True, kw_only=True, slots=True)
class Classification:
    """The most likely class of a text or an image."""

    label: str
    """The class's name."""
    score: float
    """Its probability."""
    class_id: int
    """Its number."""
    scores: Array = field(repr=False, compare=False)
    """The probability of every class, by number."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Entity:
    """A run of tokens with one label."""

    label: str
    """The label, without its B- or I- prefix."""
    score: float
    """The mean probability of the tokens' labels."""
    start: int
    """The index of its first character in the text."""
    end: int
    """The index after its last character."""
    text: str
    """The characters from `start` to `end`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Detection:
    """An object in an image."""

    label: str
    """The name of its class."""
    score: float
    """The probability of that class."""
    class_id: int
    """The number of that class."""
    box: tuple[float, float, float, float]
    """Its corners as x1, y1, x2, y2, in the original image's pixels."""
