"""`verify`, the public function: it reads its arguments, runs the check and writes the reports."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelgym_cli.api.verify.artifacts import FAILURE_FILES, write_junit
from modelgym_cli.api.verify.check import run_check
from modelgym_cli.api.verify.report import write_verify_report
from modelgym_cli.api.verify.request import VerifyRequest
from modelgym_cli.api.verify.results import VerifyResult
from modelgym_cli.errors import InputError, MgymError
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.files.outputs import check_outputs
from modelgym_cli.formats.manifest import manifest_path
from modelgym_cli.graph.io.skeleton import read_model_head
from modelgym_cli.metrics.tensor_error import Tolerance
from modelgym_cli.settings.budget import Budget
from modelgym_cli.settings.data import DataOptions, DataSource, data_files
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.precision import Precision, PrecisionSettings
from modelgym_cli.settings.shapes import ShapeSettings
from modelgym_cli.tensors.runner import Runner

_log = logging.getLogger(__name__)


def verify(
    model: StrPath,
    engine: StrPath | Runner | None = None,
    *,
    no_engine: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
    data: DataSource | None = None,
    data_options: DataOptions | None = None,
    samples: int | None = None,
    seed: int = 0,
    precision: PrecisionSettings | Precision | str | None = None,
    shapes: ShapeSettings | None = None,
    against: Any = None,
    trust_remote_code: bool = False,
    locate: bool = False,
    save_failure: StrPath | None = None,
    junit: StrPath | None = None,
    report: StrPath | None = None,
    sdk: str | None = None,
    device: int = 0,
    plugins: Sequence[StrPath] = (),
    allow_host_code: bool = False,
    max_error: float | None = None,
    min_cosine: float | None = None,
    min_agreement: float | None = None,
    ignore_output: Sequence[str] = (),
) -> VerifyResult:
    """Compare every output of an engine with the source graph's, which ONNX Runtime runs.

    A wrong engine gives a result that is false. An engine that cannot be run raises an error.

    Args:
        model: The source ONNX file.
        engine: An engine's path, a second ONNX file, or any `Runner`. The default is the engine beside the model.
        no_engine: Check only the rewritten graph, simulated on the CPU.
        atol: NumPy's absolute tolerance, which replaces the default tolerances.
        rtol: NumPy's relative tolerance, which replaces the default tolerances.
        data: Real samples, as a path or as an iterable of arrays by input name. The default is generated inputs.
        data_options: How texts, images and audio in `data` become the model's inputs.
        samples: The least number of samples to generate, or about how many to read from `data`.
        seed: The seed for generated inputs.
        precision: The precision to check for, where no manifest says it. The default is fp16.
        shapes: Shape ranges to check in place of the engine's whole range.
        against: A Hub id, a model folder or a PyTorch module, to compare the ONNX file with as well.
        trust_remote_code: Run Python code that comes with that model.
        locate: On a failure, find the first node whose result is off.
        save_failure: A folder for a failure's inputs and outputs, and for a script that repeats it.
        junit: Where to write a JUnit report.
        report: Where to write an HTML report.
        sdk: 'tensorrt', 'rtx' or 'auto'. The default is MGYM_SDK, or else 'auto'.
        device: The index of the GPU.
        plugins: The plugin libraries that the engine needs.
        allow_host_code: Let native code that the engine embeds run.
        max_error: The limit on each sample's relative L2 error, in place of the precision's default.
        min_cosine: The limit on each sample's cosine similarity. For an embedding it replaces the default limit.
        min_agreement: The share of answers that must be the source's, close calls included.
        ignore_output: Globs over the names of outputs that are not to be judged.
    """
    if precision is not None and not isinstance(precision, PrecisionSettings):
        precision = PrecisionSettings(Precision(precision))
    under_test = Path(engine) if isinstance(engine, str | os.PathLike) else engine
    engine_files = [under_test] if isinstance(under_test, Path) else []
    inputs = [Path(model), *engine_files, *map(manifest_path, engine_files), *data_files(data)]
    check_outputs(_output_files(save_failure, junit, report), inputs)
    title = " against ".join(map(str, [*engine_files, model]))

    try:
        if under_test is None:
            under_test = default_engine(Path(model), no_engine=no_engine, has_precision=bool(precision))
        request = VerifyRequest(
            model=Path(model),
            engine=under_test,
            no_engine=no_engine,
            tolerance=_tolerance(atol, rtol),
            budget=Budget(max_error, min_agreement, min_cosine, ignore_output),
            data=data,
            data_options=data_options or DataOptions(),
            samples=samples,
            seed=seed,
            precision=precision,
            shapes=shapes or ShapeSettings(),
            against=against,
            trust_remote_code=trust_remote_code,
            locate=locate,
            save_failure=Path(save_failure) if save_failure else None,
            engine_options=EngineOptions(
                sdk=sdk, device=device, plugins=tuple(plugins), allow_host_code=allow_host_code
            ),
        )
        result = run_check(request)
    except MgymError as error:
        # Overwrite the reports, or an earlier run's would be taken for this one's.
        _write_reports(error, junit, report, title)
        raise
    _write_reports(result, junit, report, title)
    return result


def _output_files(save_failure: StrPath | None, junit: StrPath | None, report: StrPath | None) -> list[Path]:
    files = [Path(path) for path in (junit, report) if path]
    if save_failure:
        files += [Path(save_failure, name) for name in FAILURE_FILES]
    return files


def _write_reports(
    outcome: VerifyResult | Exception, junit: StrPath | None, report: StrPath | None, title: str
) -> None:
    if junit:
        write_junit(Path(junit), outcome)
    if report:
        write_verify_report(Path(report), outcome, title)


def _tolerance(atol: float | None, rtol: float | None) -> Tolerance | None:
    if atol is None and rtol is None:
        return None
    # The one that is not given takes NumPy's default.
    tolerance = Tolerance(atol=1e-8 if atol is None else atol, rtol=1e-5 if rtol is None else rtol)
    if not all(math.isfinite(value) and value >= 0 for value in (tolerance.atol, tolerance.rtol)):
        raise InputError("--atol and --rtol must be finite and not negative.", "Such as --atol 1e-3.")
    return tolerance


def default_engine(model: Path, *, no_engine: bool, has_precision: bool) -> Path | None:
    """Return the engine that a build of this model writes by default, which must exist. `no_engine` gives None."""
    # This raises if the model is missing, which is more use to know than that its engine is.
    read_model_head(model)
    engine = model.with_suffix(".engine")
    if no_engine:
        # A pass in fp16 must not be taken for a pass of the INT8 engine that lies beside the model.
        if engine.exists() and not has_precision:
            _log.warning("This checks the graph of a new build. To check that of %s, name it too.", engine)
        return None
    if not engine.exists():
        raise InputError(
            f"No engine was given, and there is no {engine}.",
            "Give the engine as the second argument, or add --no-engine to check only the rewritten graph.",
        )
    return engine
