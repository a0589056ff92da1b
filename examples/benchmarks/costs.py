"""Measures what an engine costs besides its runs: build time, size, load time and GPU memory."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from processes import FAILED, PASSED, RouteProcess, log
from routes import Feed

from modelgym_cli import Engine, verify
from modelgym_cli.trt.cuda import Device

MIB = 2**20


class EngineWorker:
    """Builds an engine, verifies it and loads it. A subclass says what is timed on it."""

    def __init__(self, path: Path, build: Callable[[], object], **engine_options: object) -> None:
        self.path = path
        self._engine_options = engine_options
        start = time.perf_counter()
        build()
        self._build_seconds = time.perf_counter() - start
        log(f"{path.name} is built")

    def verify_and_load(self, source: Path, feeds: list[Feed]) -> None:
        """Set `verdict` to what `verify` finds on these inputs, and load `engine`."""
        result = verify(source, self.path, data=feeds)
        self.verdict = PASSED if result.passed else FAILED
        log(f"{self.path.name}: verify {self.verdict}")
        if not result.passed:
            problems = [output.problem for stage in result.stages for output in stage.outputs if output.problem]
            log("; ".join(problems))
        self.engine = self._load()

    def first_feed(self) -> Feed:
        """Return the inputs of the run that ends a load time."""
        raise NotImplementedError

    def run_every_shape(self) -> None:
        """Run `engine` on everything that is timed."""
        raise NotImplementedError

    def cold_start(self) -> float:
        """Return the seconds to load the engine and run it once, with no runtime cache."""
        start = time.perf_counter()
        with self._load(runtime_cache=False) as engine:
            engine.run(self.first_feed())
            return time.perf_counter() - start

    def costs(self) -> tuple[float, float, float, float]:
        """Return the seconds to build, the file's MiB, the seconds to load and run with the cache, and the GPU's MiB.

        The memory is the whole device's, so nothing else may load meanwhile.
        """
        self.engine.close()
        with closing(Device(0)) as gpu:
            before = gpu.used_memory()
            start = time.perf_counter()
            self.engine = self._load()
            self.engine.run(self.first_feed())
            warm_start = time.perf_counter() - start
            self.run_every_shape()
            memory = gpu.used_memory() - before
        return self._build_seconds, self.path.stat().st_size / MIB, warm_start, memory / MIB

    def _load(self, **options: object) -> Engine:
        return Engine(self.path, **self._engine_options, **options)


def print_costs(processes: Sequence[RouteProcess]) -> None:
    """Print a table of the costs of these routes, which hold an `EngineWorker`."""
    processes = [process for process in processes if process.verdict]
    # Each compiles its kernels on a core of its own.
    requests = [process.start("cold_start") for process in processes]
    cold_starts = [process.result(request) for process, request in zip(processes, requests, strict=True)]
    print(
        "\nEngines were built side by side. A load ends with its first result, and memory covers every timed shape.\n"
    )
    print("| Engine | Build s | MiB | Load s, no cache | Load s, cached | GPU MiB |")
    for process, cold_start in zip(processes, cold_starts, strict=True):
        build, size, warm_start, memory = process.call("costs") or (None,) * 4
        cells = [cell(build, ".0f"), cell(size, ".0f"), cell(cold_start, ".1f"), cell(warm_start, ".1f")]
        print(f"| {process.model}, {process.route} | {' | '.join(cells)} | {cell(memory, '.0f')} |", flush=True)


def cell(value: float | None, style: str) -> str:
    """Format a figure, or give a dash for one that could not be measured."""
    return "-" if value is None else format(value, style)
