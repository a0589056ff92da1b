"""One engine that a project asks for."""

import re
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
    def inputs(self) -> list[Path]:
        """The local files and folders that its entry names."""
        values = [value for settings in self.steps.values() for value in settings.values()]
        items = [item for value in values for item in (value if isinstance(value, tuple) else [value])]
        # A reference is a text, which may end in a function's name.
        paths = [Path(re.sub(r"(?<=\.py):\w+$", "", str(item))) for item in (self.source, *items)]
        return [path for path in paths if path.is_absolute()]

    @property
    def folder(self) -> Path:
        """Where its engine goes, inside the output folder."""
        return Path(self.name, self.gpu or "", self.precision)
