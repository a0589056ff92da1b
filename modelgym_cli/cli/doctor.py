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
    gpu, sdk = diagnosis.gpu, diagnosis.sdk
    facts = [(name, version or "not installed") for name, version in diagnosis.versions.items()]
    facts.append(("TensorRT", f"{sdk['name']} {sdk['version']}" if sdk else "not installed"))
    facts.append(("GPU", f"{gpu}, {views.size_text(gpu.memory_bytes)}" if gpu else "none"))
    facts.append(("Driver", f"CUDA {gpu.cuda_driver}" if gpu else "none"))
    yield views.table(("", ""), facts)
    yield ""
    rows = [
        (
            ability.name,
            Text("yes", "green") if ability.available else Text("no", "bold red"),
            f"{ability.detail}\n{ability.hint}".strip(),
        )
        for ability in diagnosis.abilities
    ]
    yield views.table(("This machine can", "", ""), rows)
