"""The little Markdown that the generated parts need."""

import inspect


def table(header, rows):
    """Return a table. A bar in a cell stays text."""
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def link(heading):
    """Return a link to a heading of the same page."""
    return f"[{heading}](#{heading.lower().replace(' ', '-')})"


def summary(documented):
    """Return the first paragraph of a docstring, on one line."""
    return " ".join(inspect.getdoc(documented).split("\n\n")[0].split())
