"""Spells settings as command-line flags, for messages and for commands that the user can copy."""

import math
from collections.abc import Mapping

from modelgym_cli.errors import InputError


def flag_name(field: str) -> str:
    """Return the flag of a setting: `--max-batch` for `max_batch`."""
    return f"--{field.replace('_', '-')}"


def check_at_least(field: str, value: float | None, *, least: int) -> None:
    """Refuse a setting that is given, and is under `least` or not finite."""
    if value is not None and not least <= value < math.inf:
        raise InputError(f"{flag_name(field)} is {value}.", f"Give {least} or more.")


def flags_for(values: Mapping[str, object]) -> list[str]:
    """Return the flags for settings given by name.

    None and False give no flag, True gives a switch, and a list or a tuple repeats its flag for each item.
    """
    flags = []
    for name, value in values.items():
        if value is True:
            flags.append(flag_name(name))
        elif isinstance(value, list | tuple):
            flags += [f"{flag_name(name)}={item}" for item in value]
        elif value is not None and value is not False:
            flags.append(f"{flag_name(name)}={value}")
    return flags
