"""What the self-test's workers do: `python -m modelgym_cli.api.selftest.steps JOB.json`."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from modelgym_cli.api.bench.measuring import on_gpu
from modelgym_cli.api.build import build_engine
from modelgym_cli.api.build.refusals.inquiry import LIMIT_VARIABLE
from modelgym_cli.api.selftest.graphs import GRAPHS
from modelgym_cli.api.verify.results import StageName, VerifyResult
from modelgym_cli.api.verify.run import verify
from modelgym_cli.data.synthetic import generate
from modelgym_cli.formats.rewrite_report import PrecisionReport
from modelgym_cli.formats.self_test import SelfTestRow, Status
from modelgym_cli.graph.source import Source
from modelgym_cli.jobs.worker import serve
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.precision import CalibrationMethod, Precision, PrecisionSettings
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.resolving import resolve_profiles
from modelgym_cli.trt.runtime.engine import Engine

_MODEL = "model.onnx"
_ENGINE = "model.engine"
_TIMED_INPUTS = "inputs.npz"
# Attention gives its largest values on the shortest texts, where it averages nothing.
_CALIBRATION_SHAPES = ("opt",) * 4 + ("min",) * 32
_TIMED_RUNS = 100


def check(
    folder: str, graph: str, precision: str, rewrites: bool, sdk: str, device: int, has_gpu: bool, seed: int
) -> dict[str, Any]:
    """Build one engine in a new folder, verify it, and return its row. With no GPU, only its graph is verified."""
    model, engine = Path(folder, _MODEL), Path(folder, _ENGINE)
    model.parent.mkdir()
    # These kernels would push the user's own out of the usual cache.
    os.environ["MGYM_CACHE"] = folder
    # Explaining a refusal takes many trial builds.
    os.environ[LIMIT_VARIABLE] = "0"
    onnx.save(GRAPHS[graph].make(seed), model)

    # The first feed is the one that `verify` starts with, so its kernels are compiled before it is timed.
    (timed,) = feeds_at(model, graph, seed, ["opt"])
    np.savez(Path(folder, _TIMED_INPUTS), **timed)  # type: ignore[arg-type]
    settings = settings_for(model, graph, Precision(precision), rewrites, seed)
    spec = BuildSpec(precision=settings, shapes=GRAPHS[graph].shapes, sdk=sdk, device=device)
    built = build_engine(spec, model, engine)
    result = verify(model, engine, no_engine=not has_gpu, seed=seed, sdk=sdk, device=device)

    status = Status.PASSED if has_gpu else Status.BUILT
    row = SelfTestRow(graph, precision, rewrites, status, detail=_float_layers(built.manifest.precision))
    return {"row": asdict(_with_verdict(row, result))}


def settings_for(model: Path, graph: str, precision: Precision, rewrites: bool, seed: int) -> PrecisionSettings:
    """Return one row's settings. An 8-bit row is calibrated on other inputs than it is verified on."""
    if not precision.is_quantized:
        return PrecisionSettings(precision, optimize=rewrites)
    samples = feeds_at(model, graph, seed + 1, _CALIBRATION_SHAPES)
    # With nothing clipped the graph's own error is small, and so is the limit that follows from it.
    return PrecisionSettings(precision, samples, calib_method=CalibrationMethod.MINMAX, optimize=rewrites)


def feeds_at(model: Path, graph: str, seed: int, bounds: Sequence[str]) -> list[Feed]:
    """Return inputs at each of these bounds of the general profile, which are 'min', 'opt' or 'max'."""
    signature = Source.open(model).signature
    general = resolve_profiles(signature, GRAPHS[graph].shapes)[0]
    feeds = []
    for index, bound in enumerate(bounds):
        shapes = {name: getattr(allowed, bound) for name, allowed in general.items()}
        feeds.append(generate(signature, shapes, np.random.default_rng([seed, index])))
    return feeds


def _float_layers(report: PrecisionReport) -> str:
    """Say what an 8-bit engine computes in float, so that its row claims no more than was tested."""
    quantization = report.quantization
    if quantization is None or not quantization.left:
        return ""
    reasons = "; ".join(dict.fromkeys(layer.reason for layer in quantization.left))
    return f"{len(quantization.left)} of {quantization.products} layers compute in float: {reasons}"


def _with_verdict(row: SelfTestRow, result: VerifyResult) -> SelfTestRow:
    """Add the error of the output that is nearest to its limit, and the first problem if there is one."""
    subject = StageName.ENGINE if result.engine_ran else StageName.GRAPH
    outputs = next(stage.outputs for stage in result.stages if stage.name == subject)
    worst = max(outputs, key=lambda output: (not output.passed, (output.relative_l2 or 0) / (output.limit or 1)))
    error = worst.relative_l2 if np.isfinite(worst.relative_l2 or 0) else None
    row = replace(row, engine_ran=result.engine_ran, error=error, limit=worst.limit)
    for stage in result.stages:
        for output in stage.outputs:
            if not output.passed:
                problem = f"{stage.name}, '{output.name}', {output.worst_case}: {output.problem}"
                return replace(row, status=Status.FAILED, detail=problem)
    return row


def time(folders: Sequence[str], sdk: str, device: int) -> dict[str, Any]:
    """Return the median GPU milliseconds of the engine that `check` left in each folder."""
    medians = []
    for folder in folders:
        with Engine(Path(folder, _ENGINE), sdk=sdk, device=device, runtime_cache=folder) as engine:
            feed = dict(np.load(Path(folder, _TIMED_INPUTS)))
            medians.append(on_gpu(engine.gpu_times, [feed], _TIMED_RUNS).median)
    return {"gpu_ms": medians}


if __name__ == "__main__":
    serve({"check": check, "time": time})
