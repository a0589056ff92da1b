"""Turns parsed JSON into dataclasses."""

from typing import Any, TypeVar

T = TypeVar("T")


def from_record(record: Any, kind: type[T]) -> T:
    """Build a `kind` from parsed JSON, ignoring unknown keys.

    Raises ValueError, which names the key, if a value is missing or has the wrong type.
    """
    import msgspec  # `mgym --help` loads dataclasses that call this.

    try:
        return msgspec.convert(record, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
