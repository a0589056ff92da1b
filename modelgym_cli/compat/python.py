"""What Python 3.10 lacks. JetPack 6 and Ubuntu 22.04 come with that release."""

import sys

if sys.version_info >= (3, 11):
    from enum import StrEnum
    from typing import Self

    import tomllib
else:
    from enum import Enum

    import tomli as tomllib
    from typing_extensions import Self

    class StrEnum(str, Enum):
        """An enum whose members are strings, and print as their values."""

        __str__ = str.__str__

        @staticmethod
        def _generate_next_value_(name: str, *_: object) -> str:
            return name.lower()


__all__ = ["Self", "StrEnum", "format_number", "tomllib"]


def format_number(value: float, style: str) -> str:
    """Format as the `z` option of Python 3.11 does: a number that rounds to zero has no minus sign."""
    text = format(value, style)
    return text.removeprefix("-") if float(text.replace(",", "").rstrip("%")) == 0 else text
