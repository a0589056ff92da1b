"""What a benchmark measured, and the file that keeps it."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath, read_head
from modelgym_cli.files.outputs import atomic_write

FORMAT_VERSION = 1
# Past this ratio of p90 to the median, something else is using the machine.
_NOISY = 1.25


@dataclass(frozen=True)
class Latency:
    """In milliseconds."""

    median: float
    p90: float
    p99: float
    runs: int

    def __post_init__(self) -> None:
        if not 0 <= self.median <= self.p90 <= self.p99:
            raise ValueError(f"{self} is out of order")

    @classmethod
    def of(cls, times: Sequence[float]) -> Self:
        ordered = sorted(times)
        p90, p99 = (ordered[math.ceil(share * len(ordered)) - 1] for share in (0.9, 0.99))
        return cls(statistics.median(ordered), p90, p99, len(ordered))

    @property
    def is_noisy(self) -> bool:
        return self.p90 > _NOISY * self.median


@dataclass(frozen=True)
class Timing:
    backend: str
    """'onnx', 'trt', 'torch' or 'torch-compile'."""
    name: str
    """The engine's path, ONNX Runtime's provider, or PyTorch's device and type."""
    batch: int
    end_to_end: Latency
    """From NumPy arrays to NumPy arrays."""
    gpu: Latency | None
    """Between CUDA events, without the copies. None where it does not run on a GPU, or cannot be told apart."""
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
        return self.end_to_end.is_noisy or (self.gpu is not None and self.gpu.is_noisy)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "throughput": self.throughput, "noisy": self.is_noisy}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        plain = {key: record[key] for key in ("backend", "name", "memory_bytes", "layers")}
        gpu = None if record["gpu"] is None else Latency(**record["gpu"])
        return cls(batch=int(record["batch"]), end_to_end=Latency(**record["end_to_end"]), gpu=gpu, **plain)


@dataclass(frozen=True)
class BenchResult:
    model: str
    sizes: Mapping[str, int]
    """Every dynamic axis but the batch."""
    machine: Mapping[str, Any]
    """The hardware and the versions."""
    timings: tuple[Timing, ...]
    notes: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self), "timings": [each.to_json() for each in self.timings]}

    def save(self, path: StrPath) -> None:
        with atomic_write(Path(path)) as file:
            file.write(json.dumps(self.to_json(), indent=2, allow_nan=False).encode() + b"\n")


def read_benchmark(path: StrPath) -> BenchResult:
    """Open what `mgym bench --out` wrote."""
    read_head(Path(path), "benchmark result")
    try:
        record = json.loads(Path(path).read_bytes())
        if (version := record["format_version"]) <= FORMAT_VERSION:
            timings = tuple(map(Timing.from_json, record["timings"]))
            return BenchResult(record["model"], record["sizes"], record["machine"], timings, tuple(record["notes"]))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not a benchmark result ({error!r}).", "Make one with mgym bench --out.") from error
    raise InputError(f"{path} has format {version}; this mgym reads up to {FORMAT_VERSION}.", "Upgrade mgym.")
