"""Makes text from a user's files safe to show, by writing its control characters as visible escapes."""

import re

_UNSAFE = re.compile(
    "["
    r"\x00-\x1f\x7f-\x9f"  # C0, DEL and C1, which move the cursor and start escape sequences.
    r"\u2028\u2029"  # Unicode's own line breaks.
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # Bidirectional controls, which reorder what is around them.
    r"\ud800-\udfff"  # The bytes of a path that is not UTF-8.
    "]"
)


def printable(text: str) -> str:
    r"""Return the text as one line, with each control character written as Python would: `\n`, `\x1b`, `\u202e`."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_lines(text: str, continuation: str = "") -> str:
    """Escape text whose line breaks may be its own. Each line after the first starts with `continuation`."""
    return f"\n{continuation}".join(printable(line) for line in text.split("\n"))
