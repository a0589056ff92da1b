"""`mgym doctor`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.text import Text

from modelgym_cli.cli import views
from modelgym_cli.cli.options import TargetOptions, TerminalOptions

if TYPE_CHECKING:
    from modelgym_cli.api.doctor import Diagnosis


def doctor(*, target: TargetOptions, terminal: TerminalOptions) -> None:
    """Show what this machine can do, and how to install what it cannot."""
    from modelgym_cli.api.doctor import diagnose

    with terminal.watching():
        diagnosis = diagnose(sdk=target.sdk, device=target.device)
    terminal.show(diagnosis, _render)


def _render(diagnosis: "Diagnosis") -> Iterator[RenderableType]:
    yield views.facts(_machine_facts(diagnosis))
    rows = []
    for ability in diagnosis.abilities:
        answer = Text("yes", "green") if ability.available else Text("no", "bold red")
        rows.append((ability.name, answer, views.lines(filter(None, (ability.detail, ability.hint)))))
    yield ""
    yield views.table(("This machine can", "", ""), rows)


def _machine_facts(diagnosis: "Diagnosis") -> Iterator[tuple[str, str]]:
    for name, version in diagnosis.versions.items():
        yield name, version or "not installed"
    if sdk := diagnosis.sdk:
        yield "TensorRT", f"{sdk['name']} {sdk['version']}"
    else:
        yield "TensorRT", "not installed"
    if gpu := diagnosis.gpu:
        yield "GPU", f"{gpu}, {views.size_text(gpu.memory_bytes)}"
        yield "Driver", f"CUDA {gpu.cuda_driver}"
    else:
        yield "GPU", "none"
        yield "Driver", "none"
