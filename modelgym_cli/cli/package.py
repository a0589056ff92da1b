"""`mgym package`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from modelgym_cli.cli import views
from modelgym_cli.cli.options import TerminalOptions, option

if TYPE_CHECKING:
    from modelgym_cli.api.package import PackageResult


def package(
    *,
    engine: Annotated[Path, typer.Argument(metavar="ENGINE", help="The engine.", show_default=False)],
    triton: Annotated[Path, option(None, "--triton", metavar="DIR", help="The model repository.")],
    name: Annotated[
        str | None, option(None, "--name", metavar="NAME", help="The model's name there.", default="the engine's")
    ] = None,
    config: Annotated[
        str | None, option(None, "--config", metavar="CHOICE", help="keep or replace an existing config.pbtxt.")
    ] = None,
    terminal: TerminalOptions,
) -> None:
    """Add an engine to a Triton model repository, as a new version."""
    from modelgym_cli.api.package import package as add_to_repository

    with terminal.watching():
        result = add_to_repository(engine, triton, name=name, config=config)
    terminal.show(result, _render)


def _render(result: "PackageResult") -> Iterator[RenderableType]:
    outcome = "Packaged" if result.is_new else "Already there:"
    yield views.headline(outcome, f"{result.folder}, version {result.version}")
    if not result.config_written:
        yield "config.pbtxt is left as it was."
    elif result.max_batch_size:
        yield f"config.pbtxt batches requests up to {result.max_batch_size}."
    else:
        yield "config.pbtxt has no batching: no one named axis that can be 1 leads every input and output."
