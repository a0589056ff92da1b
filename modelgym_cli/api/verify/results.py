"""What a check found."""

from dataclasses import asdict, dataclass
from typing import Any

from modelgym_cli.metrics.tensor_error import OutputResult


@dataclass(frozen=True)
class StageResult:
    name: str
    """'source', 'graph', 'engine' ('onnx' for a second ONNX file), 'repeats', 'rows' or 'padding'."""
    description: str
    outputs: tuple[OutputResult, ...]

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "description": self.description,
            "passed": self.passed,
            "outputs": [output.to_json() for output in self.outputs],
        }


@dataclass(frozen=True)
class Location:
    """Where the results first part."""

    node: str | None
    op: str | None
    trials: int
    """How many graphs were built or simulated."""
    hidden: bool = False
    """Exposing tensors made the fault go away, so `node` is only near it."""
    keep_fp32: tuple[str, ...] = ()
    suggestion: str = ""
    """`keep_fp32` as flags for `mgym build`."""
    mends: bool = False
    """The suggestion was tried, and the failing input then passed."""
    remark: str = ""


@dataclass(frozen=True)
class VerifyResult:
    stages: tuple[StageResult, ...]
    engine_ran: bool
    precision: str
    cases: int
    samples: int
    seed: int
    blame: tuple[str, ...] = ()
    """Where a failure comes from: 'inputs', 'export', 'precision', 'engine' or 'onnx'."""
    notes: tuple[str, ...] = ()
    location: Location | None = None
    saved_to: str | None = None

    @property
    def passed(self) -> bool:
        return all(stage.passed for stage in self.stages)

    def __bool__(self) -> bool:
        """So that `assert verify(...)` cannot pass a wrong engine."""
        return self.passed

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "engine_ran": self.engine_ran,
            "stages": [stage.to_json() for stage in self.stages],
            **{
                key: getattr(self, key)
                for key in ("precision", "cases", "samples", "seed", "blame", "notes", "saved_to")
            },
            "location": self.location and asdict(self.location),
        }
