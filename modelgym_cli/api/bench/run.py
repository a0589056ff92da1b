"""`bench`: the same inputs through each back end, one at a time."""

import os
import platform
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from modelgym_cli import progress
from modelgym_cli.api.bench.backends import Backend, BackendKind, engine_backend, onnx_backend, torch_backend
from modelgym_cli.api.bench.measuring import end_to_end, on_gpu
from modelgym_cli.api.bench.report import write_bench_report
from modelgym_cli.api.bench.results import BenchResult, Timing
from modelgym_cli.api.bench.workload import Workload, make_workload
from modelgym_cli.api.doctor import diagnose
from modelgym_cli.errors import InputError, ToolError, UnavailableError, listing
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.files.outputs import check_outputs
from modelgym_cli.formats.manifest import manifest_path
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.bench import backend_names
from modelgym_cli.settings.data import DataOptions, DataSource, data_files
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.shapes import ShapeSettings
from modelgym_cli.tensors.feeds import cast_feed
from modelgym_cli.trt.cuda import describe_gpu
from modelgym_cli.trt.runtime.plan import check_is_plan


def bench(
    model: StrPath,
    engines: Iterable[StrPath] | StrPath = (),
    *,
    backends: Iterable[str] = (),
    batch_sizes: Iterable[int] = (),
    shapes: ShapeSettings | None = None,
    runs: int = 200,
    layers: bool = False,
    torch_model: Any = None,
    trust_remote_code: bool = False,
    out: StrPath | None = None,
    report: StrPath | None = None,
    sdk: str | None = None,
    device: int = 0,
    plugins: Sequence[StrPath] = (),
    allow_host_code: bool = False,
    data: DataSource | None = None,
    data_options: DataOptions | None = None,
) -> BenchResult:
    """Time a model on ONNX Runtime, TensorRT and PyTorch, with the same inputs.

    Args:
        model: The ONNX file.
        engines: Engines built from it. By default it is MODEL.engine, if that exists.
        backends: Any of 'onnx', 'trt' and 'torch'. By default they are 'onnx', and 'trt' if there is an engine.
        batch_sizes: The batch sizes to time. By default they are those of 1, 8 and 32 that the profile allows.
        shapes: The sizes of the other axes, each of which is timed at its opt size.
        runs: How many runs to time for each back end and batch size. A slow one stops after three seconds.
        layers: Also time each layer of an engine.
        torch_model: A Hub id, a folder or a module for 'torch'. By default it is what the file was exported from.
        trust_remote_code: Run Python code that comes with that model.
        out: A JSON file for the results, which `read_benchmark` opens.
        report: An HTML file for a report with charts.
        sdk: 'tensorrt', 'rtx' or 'auto'. None leaves the choice to MGYM_SDK.
        device: The index of the GPU.
        plugins: The plugin libraries that the engines need.
        allow_host_code: Run native code that an engine embeds.
        data: Real samples, as a path or as an iterable of arrays by input name. The default is generated inputs.
        data_options: How texts, images and audio in `data` become the model's inputs.
    """
    options = EngineOptions(sdk=sdk, device=device, plugins=tuple(plugins), allow_host_code=allow_host_code)
    source = Source.open(model)
    asked = backend_names(backends)
    engine_paths = _find_engines(engines, asked, Path(model).with_suffix(".engine"))
    if engine_paths:
        source = source.as_built(engine_paths[0])
    if runs < 1 or (layers and not engine_paths):
        raise InputError("--runs must be 1 or more, and --layers needs an engine.", "Change or drop the flag.")
    _check_files([*source.files, *data_files(data)], engine_paths, [out, report], device)
    workload = make_workload(
        source,
        source.without_removed(shapes or ShapeSettings()),
        engine_paths,
        list(batch_sizes),
        data,
        data_options or DataOptions(),
    )

    unopened = _backends(source, asked or {"onnx"}, engine_paths, torch_model, options, trust_remote_code)
    timings, notes = _time_all(unopened, workload, runs, layers)
    notes.extend(_caveats(timings, workload))

    result = BenchResult(str(model), workload.sizes, _machine(options), tuple(timings), tuple(notes))
    if out:
        result.save(out)
    if report:
        write_bench_report(Path(report), result)
    return result


def _find_engines(engines: Iterable[StrPath] | StrPath, asked: Collection[str], default: Path) -> list[Path]:
    """Return the engines to time: those given, or else `default`, and none if `asked` leaves out 'trt'."""
    if isinstance(engines, str | os.PathLike):
        engines = [engines]
    given = [Path(engine) for engine in engines]
    if asked and "trt" not in asked:
        if given:
            raise InputError("An engine is given, but --backends leaves out trt.", "Add trt, or drop the engine.")
        return []
    if given:
        return given
    if default.exists():
        return [default]
    if "trt" in asked:
        raise InputError(f"No engine was given, and there is no {default}.", "Name one, or make one with: mgym build")
    return []


def _check_files(read: Sequence[Path], engines: Sequence[Path], outputs: Iterable[StrPath | None], device: int) -> None:
    """Fail before anything is timed if an output cannot be written or an engine cannot be run."""
    inputs = [*read, *engines, *map(manifest_path, engines)]
    check_outputs([Path(output) for output in outputs if output], inputs)
    for engine in engines:
        check_is_plan(engine)
        try:
            describe_gpu(device)
        except UnavailableError as error:
            hint = f"{error.hint} To time only the ONNX file here, give --backends onnx and no engine."
            raise type(error)(error.message, hint) from error


def _backends(
    source: Source,
    names: Collection[str],
    engines: Sequence[Path],
    torch_model: Any,
    options: EngineOptions,
    trust_remote_code: bool,
) -> Iterator[AbstractContextManager[Backend]]:
    """Yield the back ends unopened, so that only one is in memory at a time."""
    for engine in engines:
        yield engine_backend(source, engine, options)
    if "torch" in names:
        yield torch_backend(source, torch_model, options.device, compiled=False, trust_remote_code=trust_remote_code)
        yield torch_backend(source, torch_model, options.device, compiled=True, trust_remote_code=trust_remote_code)
    if "onnx" in names:
        yield onnx_backend(source, options.device)


def _time_all(
    backends: Iterable[AbstractContextManager[Backend]], workload: Workload, runs: int, layers: bool
) -> tuple[list[Timing], list[str]]:
    """Return the timings, and a note if torch.compile failed. Any other back end's failure is raised."""
    timings = []
    notes = []
    for unopened in backends:
        with unopened as backend:
            try:
                timings.extend(_time(backend, workload, runs, layers))
            except ToolError as error:
                if backend.kind is not BackendKind.TORCH_COMPILE:
                    raise
                notes.append(error.message)
    return timings, notes


def _time(backend: Backend, workload: Workload, runs: int, layers: bool) -> list[Timing]:
    timings = []
    with progress.task(f"Timing {backend.kind} ({backend.name})", len(workload.feeds)) as advance:
        for batch, source_feeds in workload.feeds.items():
            feeds = [cast_feed(backend.io.to_engine(feed), backend.runner.inputs) for feed in source_feeds]
            # Real batches differ in shape, and on a GPU each shape is compiled and recorded when it is first met.
            warm_each = workload.data_note is not None and backend.gpu_times is not None
            latency = end_to_end(backend.runner.run, feeds, runs, warm_each=warm_each)
            gpu_latency = on_gpu(backend.gpu_times, feeds, latency.runs) if backend.gpu_times else None
            # Timing the layers takes a context of its own, so memory is read first.
            memory = backend.memory()
            by_layer = backend.layer_times(feeds[0]) if layers and backend.layer_times else None
            timings.append(Timing(backend.kind.value, backend.name, batch, latency, gpu_latency, memory, by_layer))
            advance(1)
    return timings


def _caveats(timings: Sequence[Timing], workload: Workload) -> Iterator[str]:
    cause = "Something else may be using the machine."
    if workload.data_note:
        yield workload.data_note
        cause = "The batches may differ in size, or something else may be using the machine."
    if noisy := [f"{timing.backend} at batch {timing.batch}" for timing in timings if timing.is_noisy]:
        yield f"The runs of {listing(noisy)} vary widely. {cause}"
    if any(timing.name == "CPUExecutionProvider" for timing in timings):
        yield "ONNX Runtime ran on the CPU. For the GPU, install onnxruntime-gpu in its place."


def _machine(options: EngineOptions) -> dict[str, Any]:
    diagnosis = diagnose(sdk=options.sdk, device=options.device).to_json()
    return {
        "cpu": platform.machine(),
        "cpu_cores": len(os.sched_getaffinity(0)),
        "system": platform.platform(),
        "gpu": diagnosis["gpu"],
        "sdk": diagnosis["sdk"],
        "versions": diagnosis["versions"],
    }
