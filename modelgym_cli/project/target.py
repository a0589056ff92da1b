"""One engine that a project asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from modelgym_cli.project.keys import Settings


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """How much worse than in the baseline a target may get."""

    error: float = 0.25
    """As a share of the baseline's relative L2 error."""
    metric: float = 0.005
    """In the metric's own units."""
    latency: float = 0.1
    """As a share of the baseline's median."""


@dataclass(frozen=True, kw_only=True)
class Target:
    """A model in one precision, for one kind of GPU."""

    name: str
    precision: str
    gpu: str | None
    """The name that `gpus` gives. None means the kind of this machine's first GPU."""
    source: str
    steps: Mapping[str, Settings]
    """The settings of each command that it needs."""
    allowance: Allowance

    @property
    def folder(self) -> Path:
        """Where its engine goes, inside the output folder."""
        return Path(self.name, self.gpu or "", self.precision)
