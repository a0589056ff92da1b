"""The steps of a search, each of which runs as a job of its own: `python -m modelgym_cli.tuning.trial JOB.json`.

The job file holds a step's name and its arguments. The result is one JSON document on stdout, which has `error` if
the step failed. Any machine that sees the job's files can run it.

The names of the steps and of their arguments are a stored format. Each step imports only what it needs, since a
search starts dozens of these processes.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelgym_cli.jobs.command import command
from modelgym_cli.jobs.worker import Step, serve
from modelgym_cli.settings.budget import Budget
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.export import ExportSettings
from modelgym_cli.settings.gate import Gate

if TYPE_CHECKING:
    from modelgym_cli.trt.runtime.engine import Engine


def export(model: str, output: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Export a model to ONNX. `settings` has the fields of `ExportSettings`."""
    from modelgym_cli.api.export import OnnxExporter

    return OnnxExporter.from_huggingface(model, output_path=output, **vars(ExportSettings(**settings))).to_json()


def reference(model: str, inputs: str, outputs: str, with_shapes: bool = False) -> dict[str, Any]:
    """Run the model on the CPU for each batch in the folder `inputs`, and save the results in the folder `outputs`.

    `with_shapes` also saves the inner shapes that `check` needs when it is given the model.
    """
    from modelgym_cli.cpu.model import CpuModel
    from modelgym_cli.cpu.reference import Reference
    from modelgym_cli.graph.source import Source
    from modelgym_cli.tuning.workload import load_feeds, save_feeds

    source = Source.open(model)
    session = Reference(source, noise=0).session if with_shapes else CpuModel.exact(source.model)
    save_feeds(Path(outputs), map(session.run, load_feeds(Path(inputs))))
    return {}


def sensitivity(model: str, inputs: str, max_error: float) -> dict[str, Any]:
    """Find sets of nodes to keep in fp32 that bring fp16 within `max_error` on the first batch in `inputs`."""
    from modelgym_cli.tuning.sensitivity import nodes_to_keep
    from modelgym_cli.tuning.workload import load_feeds

    first_batch = next(load_feeds(Path(inputs)))
    return {"keep": nodes_to_keep(Path(model), [first_batch], max_error)}


def build(model: str, engine: str, spec: Mapping[str, Any]) -> dict[str, Any]:
    """Build an engine. `spec` is what `BuildSpec.to_json` returns."""
    from modelgym_cli.api.build import build_engine
    from modelgym_cli.api.build.refusals.inquiry import LIMIT_VARIABLE

    # A search expects some of its candidates to fail, and has better uses for its time than to find out why.
    os.environ.setdefault(LIMIT_VARIABLE, "0")
    return build_engine(BuildSpec.from_json(spec), model, engine).to_json()


def check(
    engine: str,
    inputs: str,
    outputs: str,
    mask: str | None,
    loading: Mapping[str, Any],
    model: str | None = None,
    budget: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Measure an engine's error against the results of `reference`. `mask` names the padding mask, if any.

    With `model`, each output is judged by what it holds. `budget` has the fields of `Budget`.
    """
    from modelgym_cli.cpu.reference import Reference
    from modelgym_cli.formats.manifest import read_manifest
    from modelgym_cli.graph.source import Source
    from modelgym_cli.metrics.scorecard import Criteria
    from modelgym_cli.metrics.tolerances import tolerances_for
    from modelgym_cli.tensors.engine_io import EngineIo
    from modelgym_cli.tuning.accuracy import measure_accuracy
    from modelgym_cli.tuning.timing import compile_timed_shapes
    from modelgym_cli.tuning.workload import load_feeds

    manifest = read_manifest(Path(engine))
    io = manifest.io if manifest else EngineIo()
    tolerances = tolerances_for(manifest.precision.effective if manifest else "fp16", tf32=True)
    criteria = Criteria(tolerances=tolerances, budget=Budget(**budget or {}))
    source = Reference(Source.open(model), tolerances.noise, criteria.budget) if model else None
    with _open(engine, loading) as loaded:
        feeds = list(load_feeds(Path(inputs)))
        accuracy = measure_accuracy(loaded, feeds, load_feeds(Path(outputs)), mask, criteria, source, io)
        # Checks run side by side. Compiling here lets timing have the GPU to itself only briefly.
        compile_timed_shapes(loaded, io.to_engine(feeds[0]))
    return vars(accuracy)


def score(
    model: str,
    data: str,
    engine: str | None = None,
    gate: Mapping[str, Any] | None = None,
    spec: Mapping[str, Any] | None = None,
    reading: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Score an engine, or with none the model, on labelled data. `spec` gives the shapes, the SDK and the GPU."""
    from modelgym_cli.api.evaluate.alone import score_alone
    from modelgym_cli.api.verify.request import VerifyRequest

    built = BuildSpec.from_json(spec or {})
    request = VerifyRequest(
        model=Path(model),
        engine=Path(engine) if engine else None,
        data_options=DataOptions(**reading or {}),
        shapes=built.shapes,
        engine_options=built.engine_options,
    )
    return vars(score_alone(request, Path(data), Gate(**gate or {})))


def time(engine: str, inputs: str, mask: str | None, loading: Mapping[str, Any]) -> dict[str, Any]:
    """Measure an engine's speed. With `mask`, each batch is split and padded as `Engine.run_ragged` would."""
    from modelgym_cli.formats.manifest import read_manifest
    from modelgym_cli.tuning.timing import measure_latency, measure_throughput
    from modelgym_cli.tuning.workload import load_feeds

    manifest = read_manifest(Path(engine))
    with _open(engine, loading) as loaded:
        feeds = [manifest.io.to_engine(feed) if manifest else feed for feed in load_feeds(Path(inputs))]
        return {"latency_ms": measure_latency(loaded, feeds, mask), "throughput": measure_throughput(loaded, feeds[0])}


def verify(
    model: str,
    engine: str,
    loading: Mapping[str, Any],
    ignore_output: Sequence[str] = (),
    reading: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Verify an engine over its whole profile. The result's `passed` says whether it is right.

    `reading` has the fields of `DataOptions`, which say how a uint8 image ought to be normalized.
    """
    from modelgym_cli.api.verify import run

    return run.verify(
        model,
        engine,
        ignore_output=ignore_output,
        data_options=DataOptions(**reading or {}),
        **vars(EngineOptions(**loading)),
    ).to_json()


def machine(sdk: str | None = None, device: int = 0) -> dict[str, Any]:
    """Say what a search must know about the SDK and the GPU of the machine that builds."""
    from modelgym_cli.trt.cuda import describe_gpu
    from modelgym_cli.trt.sdk import load_sdk

    installed = load_sdk(sdk)
    return {
        "description": f"{describe_gpu(device)}, {installed}",
        "sdk": installed.name,
        "times_kernels": installed.times_kernels,
        "fits_gelu": installed.capabilities.fitted_gelu,
    }


def _open(engine: str, loading: Mapping[str, Any]) -> "Engine":
    from modelgym_cli.trt.runtime.engine import Engine, open_engine

    if loading.keys() <= {field.name for field in fields(EngineOptions)}:
        return open_engine(Path(engine), EngineOptions(**loading), None)
    # A job written by hand may give any other keyword of Engine, such as `cuda_graphs`.
    return Engine(engine, **loading)


STEPS: dict[str, Step] = {
    "export": export,
    "reference": reference,
    "sensitivity": sensitivity,
    "build": build,
    "check": check,
    "score": score,
    "time": time,
    "verify": verify,
    "machine": machine,
    "command": command,
}

if __name__ == "__main__":
    serve(STEPS)
