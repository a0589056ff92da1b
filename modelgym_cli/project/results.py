"""What `make` did."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from modelgym_cli.compat.python import StrEnum

FORMAT_VERSION = 1


class Status(StrEnum):
    """How a target ended. Only a dry run has outdated ones."""

    BUILT = "built"
    UNCHANGED = "unchanged"
    FAILED = "failed"
    OUTDATED = "outdated"


@dataclass(frozen=True, kw_only=True)
class TargetResult:
    """The outcome for one model in one precision, on one kind of GPU."""

    name: str
    """The model's name in the project file."""
    precision: str
    """The precision that was asked for."""
    engine: str
    """Where the engine belongs. After a failure that is the last good one, or nothing."""
    status: Status
    """'built', 'unchanged' or 'failed', or in a dry run 'outdated'."""
    gpu: str | None = None
    """The entry of `gpus` that it is for."""
    gpu_name: str | None = None
    """The GPU's full name, or None on a machine that has none."""
    onnx: str | None = None
    """The ONNX file that was built."""
    steps: tuple[str, ...] = ()
    """The steps that ran in this run, or that would."""
    problem: str | None = None
    """Why it failed."""
    error: float | None = None
    """The worst relative L2 error against the source that `verify` found."""
    metric: str | None = None
    """The name of the metric that `eval` took."""
    score: float | None = None
    """The engine's value of that metric."""
    lower_is_better: bool = False
    """Whether the metric counts errors."""
    latency_ms: Mapping[str, float] = field(default_factory=dict)
    """The median time by batch size, on the GPU alone where that can be measured."""
    engine_ran: bool = False
    """Whether a check ran the engine, and not only its graph on the CPU."""

    @property
    def label(self) -> str:
        """The target as its folder names it, such as 'embedder/H100/fp16'."""
        return "/".join(filter(None, (self.name, self.gpu, self.precision)))


@dataclass(frozen=True, kw_only=True)
class MakeResult:
    """The outcome of a run. It is true if no target failed."""

    targets: tuple[TargetResult, ...]
    """Each target, in the order of the project file."""
    notes: tuple[str, ...] = ()
    """What else the user should know."""

    @property
    def passed(self) -> bool:
        """Whether no target failed."""
        return all(target.status is not Status.FAILED for target in self.targets)

    @property
    def summary(self) -> str:
        """How many targets have each status, in words."""
        statuses = [target.status for target in self.targets]
        return ", ".join(f"{statuses.count(status)} {status}" for status in Status if status in statuses)

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> dict[str, Any]:
        """Return what `mgym make --json` prints, and `--baseline` reads."""
        targets = [dict(vars(target)) for target in self.targets]
        return {"format_version": FORMAT_VERSION, "passed": self.passed, "targets": targets, "notes": self.notes}
