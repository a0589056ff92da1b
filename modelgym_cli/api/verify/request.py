"""Everything that a user can ask of one check, as one value."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelgym_cli.metrics.tensor_error import Tolerance
from modelgym_cli.settings.budget import Budget
from modelgym_cli.settings.data import DataOptions, DataSource
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.flags import check_at_least
from modelgym_cli.settings.precision import PrecisionSettings
from modelgym_cli.settings.shapes import ShapeSettings
from modelgym_cli.tensors.runner import Runner


@dataclass(frozen=True, kw_only=True)
class VerifyRequest:
    """The arguments of `verify`, which documents them, with their defaults filled in."""

    model: Path
    engine: Path | Runner | None
    no_engine: bool = False
    tolerance: Tolerance | None = None
    budget: Budget = field(default_factory=Budget)
    data: DataSource | None = None
    data_options: DataOptions = field(default_factory=DataOptions)
    samples: int | None = None
    seed: int = 0
    precision: PrecisionSettings | None = None
    shapes: ShapeSettings = field(default_factory=ShapeSettings)
    against: Any = None
    trust_remote_code: bool = False
    locate: bool = False
    save_failure: Path | None = None
    engine_options: EngineOptions = field(default_factory=EngineOptions)

    def __post_init__(self) -> None:
        check_at_least("seed", self.seed, least=0)
        check_at_least("samples", self.samples, least=1)

    def to_arguments(self) -> list[str]:
        """Return the words after `mgym verify` that repeat this check from any folder, without its data."""
        words = [str(self.model.absolute())]
        if isinstance(self.engine, Path):
            words.append(str(self.engine.absolute()))
        if self.no_engine:
            words.append("--no-engine")
        if self.tolerance:
            words += [f"--atol={self.tolerance.atol}", f"--rtol={self.tolerance.rtol}"]
        words += self.budget.to_flags()
        if self.seed:
            words.append(f"--seed={self.seed}")
        if self.precision:
            words += self.precision.to_flags()
        if isinstance(self.against, str | os.PathLike):
            words.append(f"--against={self.against}")
            if self.trust_remote_code:
                words.append("--trust-remote-code")
        return words + self.engine_options.to_flags() + self.shapes.to_flags()
