"""Spells settings as command-line flags, for messages and for commands that the user can copy."""

from collections.abc import Mapping


def flag_name(field: str) -> str:
    """Return the flag of a setting: `--max-batch` for `max_batch`."""
    return f"--{field.replace('_', '-')}"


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
