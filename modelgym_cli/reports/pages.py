"""Renders a report as one HTML file with no script."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2

from modelgym_cli.compat.python import format_number
from modelgym_cli.files.escapes import printable
from modelgym_cli.files.outputs import atomic_write
from modelgym_cli.reports import charts
from modelgym_cli.version import __version__


def write_page(
    path: Path, template: str, drawn: Iterable[charts.Chart | None], notes: Sequence[str], **values: object
) -> None:
    """Fill in one of the templates and write it.

    Args:
        path: The HTML file.
        template: The template's name, without the suffix.
        drawn: The charts. None stands for one with nothing to show, and is left out.
        notes: The paragraphs under the verdict.
        values: The template's own variables. `order` lists the names of all series, which fixes their colours.
    """
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        autoescape=True,
        finalize=_printable_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters["number"] = _format_number
    page = templates.get_template(f"{template}.html").render(
        charts=[chart for chart in drawn if chart], frame=charts, notes=notes, version=__version__, **values
    )
    with atomic_write(path) as file:
        file.write(page.encode())


def _printable_value(value: object) -> object:
    """Show control characters as escapes. Autoescaping, which comes after this, deals only with markup."""
    if hasattr(value, "__html__"):
        # A macro's output, whose values have been through here already.
        return value
    return printable(str(value))


def _format_number(value: float | None, style: str) -> str:
    return "-" if value is None else format_number(value, style)
