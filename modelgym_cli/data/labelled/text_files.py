"""Reads the small text formats that labels come in."""

from collections.abc import Iterator
from pathlib import Path

from modelgym_cli.errors import InputError
from modelgym_cli.files.text import open_text


def numbered_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each line's place, for a message, and its text without the space around it."""
    try:
        with open_text(path) as file:
            for number, line in enumerate(file, start=1):
                yield f"{path}, line {number}", line.strip()
    except UnicodeError as error:
        raise InputError(f"{path} is not text in an encoding that mgym knows.", "Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Check the path and its permissions.") from error


def read_text(path: Path) -> str:
    """Return a file's lines, joined by spaces."""
    return " ".join(line for _, line in numbered_lines(path) if line)
