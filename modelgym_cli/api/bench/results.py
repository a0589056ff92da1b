"""What a benchmark measured, and the file that keeps it."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath, read_head
from modelgym_cli.files.json_records import from_record
from modelgym_cli.files.outputs import atomic_write

FORMAT_VERSION = 1
# Past this ratio of p90 to the median, something else is using the machine.
_NOISY_RATIO = 1.25


@dataclass(frozen=True)
class Latency:
    """How long repeated runs took, in milliseconds."""

    median: float
    """The median time."""
    p90: float
    """The 90th percentile."""
    p99: float
    """The 99th percentile."""
    runs: int
    """How many runs were timed."""

    def __post_init__(self) -> None:
        if not 0 <= self.median <= self.p90 <= self.p99:
            raise ValueError(f"{self} is out of order")

    @classmethod
    def of(cls, times: Sequence[float]) -> Self:
        """Summarize these `times`, which are in milliseconds."""
        ordered = sorted(times)
        return cls(
            median=statistics.median(ordered),
            p90=_percentile(ordered, 0.9),
            p99=_percentile(ordered, 0.99),
            runs=len(ordered),
        )

    @property
    def is_noisy(self) -> bool:
        """Whether the times vary so much that something else was probably using the machine."""
        return self.p90 > _NOISY_RATIO * self.median


def _percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[math.ceil(share * len(ordered)) - 1]


@dataclass(frozen=True)
class Timing:
    """The speed of one backend at one batch size."""

    backend: str
    """'onnx', 'trt', 'torch' or 'torch-compile'."""
    name: str
    """The engine's path, ONNX Runtime's provider, or PyTorch's device and type."""
    batch: int
    """The batch size."""
    end_to_end: Latency
    """The time from NumPy arrays to NumPy arrays."""
    gpu: Latency | None
    """The time between CUDA events, without the copies. None on a CPU, or where it cannot be measured apart."""
    memory_bytes: int | None
    """What loading and running added, on the GPU if it uses one."""
    layers: Mapping[str, float] | None = None
    """Median milliseconds by layer."""

    @property
    def throughput(self) -> float:
        """Samples a second, end to end."""
        return 1000 * self.batch / (self.end_to_end.median or math.inf)

    @property
    def is_noisy(self) -> bool:
        """Whether either latency is noisy."""
        return self.end_to_end.is_noisy or (self.gpu is not None and self.gpu.is_noisy)

    def to_json(self) -> dict[str, Any]:
        """Return the timing as a result file holds it."""
        return {**asdict(self), "throughput": self.throughput, "noisy": self.is_noisy}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Read a `record` that `to_json` returned."""
        return from_record(record, cls)


@dataclass(frozen=True)
class BenchResult:
    """The timings of one model, and the machine that gave them."""

    model: str
    """The model as it was named to `bench`."""
    sizes: Mapping[str, int]
    """The size of every dynamic axis but the batch. With real samples, it is the largest that was run."""
    machine: Mapping[str, Any]
    """The `cpu`, `cpu_cores` and `system`, and the `gpu`, `sdk` and `versions` as `doctor --json` gives them."""
    timings: tuple[Timing, ...]
    """One timing for each backend and batch size."""
    notes: tuple[str, ...] = ()
    """Remarks on the run, for the user."""

    def to_json(self) -> dict[str, Any]:
        """Return the content of a result file."""
        timings = [timing.to_json() for timing in self.timings]
        return {"format_version": FORMAT_VERSION, **asdict(self), "timings": timings}

    def save(self, path: StrPath) -> None:
        """Write the result to `path` as JSON, which `read_benchmark` opens."""
        with atomic_write(Path(path)) as file:
            file.write(json.dumps(self.to_json(), indent=2, allow_nan=False).encode() + b"\n")


def read_benchmark(path: StrPath) -> BenchResult:
    """Read a benchmark result.

    Args:
        path: A file that `mgym bench --out` or `BenchResult.save` wrote.
    """
    read_head(Path(path), "benchmark result")
    try:
        record = json.loads(Path(path).read_bytes())
        version = record["format_version"]
        if version <= FORMAT_VERSION:
            return from_record(record, BenchResult)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not a benchmark result ({error!r}).", "Make one with mgym bench --out.") from error
    raise InputError(f"{path} has format {version}; this mgym reads up to {FORMAT_VERSION}.", "Upgrade mgym.")
