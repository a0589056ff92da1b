"""`bench`: the same inputs through each back end, one at a time."""

import functools
import os
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from modelgym_cli import progress
from modelgym_cli.api.bench.backends import Backend, engine_backend, onnx_backend, torch_backend
from modelgym_cli.api.bench.measuring import end_to_end, on_gpu
from modelgym_cli.api.bench.report import write_bench_report
from modelgym_cli.api.bench.results import BenchResult, Timing
from modelgym_cli.api.doctor import diagnose
from modelgym_cli.data.synthetic import generate
from modelgym_cli.errors import InputError, ToolError, choices_hint, listing
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.files.outputs import check_outputs
from modelgym_cli.formats.manifest import manifest_path, read_manifest
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.shapes import LARGEST_SIZE, ShapeSettings
from modelgym_cli.tensors.batching import batch_size, shapes_at
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile, axis_ranges, axis_roles, resolve_within
from modelgym_cli.trt.cuda import describe_gpu
from modelgym_cli.trt.runtime.plan import check_is_plan

BACKENDS = ("onnx", "trt", "torch")
_USUAL_BATCHES = (1, 8, 32)
_INPUTS_ROTATED = 4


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
    out: StrPath | None = None,
    report: StrPath | None = None,
    sdk: str | None = None,
    device: int = 0,
    plugins: Sequence[StrPath] = (),
    allow_host_code: bool = False,
) -> BenchResult:
    """With no `backends`, times ONNX Runtime and any engine given or lying beside the model.

    `torch_model` is a Hub id, a folder or a module. By default it is what the file was exported from.
    """
    source = Source.open(model)
    paths = [Path(each) for each in ([engines] if isinstance(engines, str | os.PathLike) else engines)]
    chosen, paths = _choose(backends, paths, Path(model).with_suffix(".engine"))
    if runs < 1 or (layers and "trt" not in chosen):
        raise InputError("--runs must be 1 or more, and --layers needs an engine.", "Change or drop the flag.")
    check_outputs([Path(each) for each in (out, report) if each], [*source.files, *paths, *map(manifest_path, paths)])
    for path in paths:
        check_is_plan(path)
        describe_gpu(device)
    manifest = read_manifest(paths[0]) if paths else None
    is_pair = manifest and {spec.name for spec in manifest.inputs} == {spec.name for spec in source.signature.inputs}
    built_for = manifest.profiles if manifest and is_pair else ()
    profile = resolve_within(source.signature, shapes or ShapeSettings(), built_for)[0]
    sizes, feeds = _inputs(source, profile, list(batch_sizes))
    loading = {"sdk": sdk, "device": device, "plugins": plugins, "allow_host_code": allow_host_code}
    openers: dict[str, list[Callable[[], AbstractContextManager[Backend]]]] = {
        "trt": [functools.partial(engine_backend, source, path, loading) for path in paths],
        "torch": [functools.partial(torch_backend, source, torch_model, device, flag) for flag in (False, True)],
        "onnx": [functools.partial(onnx_backend, source, device)],
    }
    timings: list[Timing] = []
    notes = []
    for opener in (opener for name, each in openers.items() if name in chosen for opener in each):
        with opener() as backend:
            try:
                timings += _time(backend, feeds, runs, layers)
            except ToolError as error:
                if backend.kind != "torch-compile":
                    raise
                notes.append(error.message)
    if noisy := [f"{each.backend} at batch {each.batch}" for each in timings if each.is_noisy]:
        notes.append(f"The runs of {listing(noisy)} vary widely. Something else may be using the machine.")
    if any(each.name == "CPUExecutionProvider" for each in timings):
        notes.append("ONNX Runtime ran on the CPU. For the GPU, install onnxruntime-gpu in its place.")
    result = BenchResult(str(model), sizes, _machine(sdk, device), tuple(timings), tuple(notes))
    if out:
        result.save(out)
    if report:
        write_bench_report(Path(report), result)
    return result


def _choose(backends: Iterable[str], engines: list[Path], beside: Path) -> tuple[set[str], list[Path]]:
    words = [backends] if isinstance(backends, str) else backends
    chosen = {name.strip().lower() for word in words for name in word.split(",")}
    for name in chosen - set(BACKENDS):
        raise InputError(f"'{name}' is not a back end.", choices_hint(name, BACKENDS, "Back ends"))
    if chosen and "trt" not in chosen:
        if engines:
            raise InputError("An engine is given, but --backends leaves out trt.", "Add trt, or drop the engine.")
        return chosen, []
    engines = engines or ([beside] if beside.exists() else [])
    if chosen and not engines:
        raise InputError(f"No engine was given, and there is no {beside}.", "Name one, or make one with: mgym build")
    return chosen or ({"onnx", "trt"} if engines else {"onnx"}), engines


def _inputs(source: Source, profile: Profile, asked: list[int]) -> tuple[dict[str, int], dict[int, list[Feed]]]:
    signature = source.signature
    ranges, roles = axis_ranges(signature.inputs, profile), axis_roles(signature.inputs)
    sizes = {axis: given.opt for axis, given in ranges.items() if roles[axis] != "batch"}
    batch_axes = [axis for axis in ranges if axis not in sizes]
    own = batch_size(signature, {name: bounds.opt for name, bounds in profile.items()}) or 1
    if not all(1 <= size <= LARGEST_SIZE for size in asked) or (not batch_axes and set(asked) - {own}):
        allowed = "Give sizes of 1 or more." if batch_axes else f"The model's batch is fixed at {own}."
        raise InputError(f"--batch-sizes is {listing(asked)}.", allowed)
    usual = [size for size in _USUAL_BATCHES for axis in batch_axes[:1] if ranges[axis].min <= size <= ranges[axis].max]
    rng = np.random.default_rng(0)
    return sizes, {
        batch: [
            generate(signature, shapes_at(signature, profile, sizes | dict.fromkeys(batch_axes, batch)), rng)
            for _ in range(_INPUTS_ROTATED)
        ]
        for batch in asked or usual or [own]
    }


def _time(backend: Backend, feeds: Mapping[int, Sequence[Feed]], runs: int, layers: bool) -> list[Timing]:
    timings, dtypes = [], backend.dtypes or {}
    with progress.task(f"Timing {backend.kind} ({backend.name})", len(feeds)) as advance:
        for batch, given in feeds.items():
            typed = [{n: a.astype(dtypes.get(n, a.dtype), copy=False) for n, a in feed.items()} for feed in given]
            whole = end_to_end(backend.run, typed, runs)
            gpu = on_gpu(backend.gpu_times, typed, whole.runs) if backend.gpu_times else None
            timing = Timing(backend.kind, backend.name, batch, whole, gpu, backend.memory())
            by_layer = backend.layer_times(typed[0]) if layers and backend.layer_times else None
            timings.append(replace(timing, layers=by_layer))
            advance(1)
    return timings


def _machine(sdk: str | None, device: int) -> dict[str, Any]:
    found = diagnose(sdk=sdk, device=device).to_json()
    hardware = {"cpu": platform.machine(), "cpu_cores": len(os.sched_getaffinity(0)), "system": platform.platform()}
    return {**hardware, **{key: found[key] for key in ("gpu", "sdk", "versions")}}
