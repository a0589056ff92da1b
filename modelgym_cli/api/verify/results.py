"""What a check found."""

from dataclasses import asdict, dataclass
from typing import Any

from modelgym_cli.compat.python import StrEnum
from modelgym_cli.metrics.results import OutputResult


class StageName(StrEnum):
    """The comparisons that a check can make."""

    SOURCE = "source"
    """The ONNX file against its own source, the PyTorch model."""
    NORMALIZATION = "normalization"
    """What the graph makes of uint8 pixels, against what the source's processor does."""
    DEQUANTIZATION = "dequantization"
    """A file with integer operators, against the same model with its activations left unrounded."""
    GRAPH = "graph"
    """The rewritten graph, simulated on the CPU, against the ONNX file."""
    ENGINE = "engine"
    """The engine against the ONNX file."""
    ONNX = "onnx"
    """A second ONNX file against the first."""
    REPEATS = "repeats"
    """The engine against itself, on the same input."""
    ROWS = "rows"
    """The engine against itself, with every row the same."""
    PADDING = "padding"
    """The engine against itself, with other values under the padding."""
    NEIGHBOURS = "neighbours"
    """A packed engine or graph against itself, with other tokens in the texts that share a row."""
    COMPANY = "company"
    """A packed engine or graph against itself, with each text alone or among other texts."""


class Blame(StrEnum):
    """Where a failure comes from."""

    INPUTS = "inputs"
    """The source model itself gives NaN on them."""
    EXPORT = "export"
    """The ONNX file differs from the PyTorch model."""
    NORMALIZATION = "normalization"
    """The engine normalizes its uint8 images otherwise than the source's processor, or --mean and --std."""
    DEQUANTIZATION = "dequantization"
    """The float form of a file with integer operators differs from it by more than the file's own noise."""
    PRECISION = "precision"
    """The rewritten graph loses too much, whatever runs it."""
    ENGINE = "engine"
    """The engine is further off than its graph explains."""
    ONNX = "onnx"
    """The second ONNX file is further off than its precision explains."""
    PACKING = "packing"
    """A text's result depends on the texts that are packed with it."""


@dataclass(frozen=True)
class StageResult:
    """The outcome of one comparison."""

    name: str
    """Which comparison it was: one of `StageName`'s values."""
    description: str
    """What was compared with what, in words."""
    outputs: tuple[OutputResult, ...]
    """The outcome for each output."""

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)

    def to_json(self) -> dict[str, Any]:
        """Return the stage as `mgym verify --json` prints it."""
        return {
            "name": self.name,
            "description": self.description,
            "passed": self.passed,
            "outputs": [output.to_json() for output in self.outputs],
        }


@dataclass(frozen=True)
class Location:
    """The first node at which the results diverge, and the nodes to keep in fp32."""

    node: str | None
    """The node's name. It is None if none was found, and `remark` then says why."""
    op: str | None
    """The node's operator."""
    trials: int
    """How many graphs were built or simulated."""
    hidden: bool = False
    """Whether exposing tensors made the fault go away, so that `node` is only near it."""
    keep_fp32: tuple[str, ...] = ()
    """The nodes to keep in fp32."""
    suggestion: str = ""
    """`keep_fp32` as flags for `mgym build`."""
    mends: bool = False
    """Whether the suggestion was tried, and fixed the failing input."""
    remark: str = ""
    """Anything else that the user should know."""


@dataclass(frozen=True)
class VerifyResult:
    """The outcome of a check. It is true only if every stage passed."""

    stages: tuple[StageResult, ...]
    """The comparisons that were made, in order."""
    engine_ran: bool
    """Whether an engine was run, and not only a graph on the CPU."""
    precision: str
    """The precision whose tolerances applied."""
    cases: int
    """How many different inputs were run."""
    samples: int
    """How many samples those inputs held."""
    seed: int
    """The seed for generated inputs."""
    blame: tuple[str, ...] = ()
    """Where the failures come from: some of `Blame`'s values."""
    notes: tuple[str, ...] = ()
    """What the user should know about the check itself."""
    location: Location | None = None
    """What `locate` found."""
    saved_to: str | None = None
    """The folder in which `save_failure` kept the failure."""
    inputs: str = "generated"
    """Whether the inputs were 'generated' or 'real'."""
    truncated: int = 0
    """How many texts were cut to fit the engine."""
    stale: bool = False
    """Whether the engine was built from another ONNX file, or from a graph that mgym would no longer make."""
    advice: tuple[str, ...] = ()
    """For each cause in `blame`, what it means and what to try."""

    @property
    def passed(self) -> bool:
        return all(stage.passed for stage in self.stages)

    def __bool__(self) -> bool:
        """Return `passed`, so that `assert verify(...)` cannot let a wrong engine through."""
        return self.passed

    def to_json(self) -> dict[str, Any]:
        """Return what `mgym verify --json` prints."""
        return {
            "passed": self.passed,
            "engine_ran": self.engine_ran,
            "stages": [stage.to_json() for stage in self.stages],
            "precision": self.precision,
            "cases": self.cases,
            "samples": self.samples,
            "seed": self.seed,
            "blame": self.blame,
            "notes": self.notes,
            "advice": self.advice,
            "inputs": self.inputs,
            "truncated": self.truncated,
            "stale": self.stale,
            "saved_to": self.saved_to,
            "location": asdict(self.location) if self.location else None,
        }
