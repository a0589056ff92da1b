"""`verify`: the source graph against the rewritten graph and the engine, on the same inputs."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from modelgym_cli.api.verify import artifacts
from modelgym_cli.api.verify.cases import Case, data_cases, generated_cases, plan_cases
from modelgym_cli.api.verify.comparison import Comparison
from modelgym_cli.api.verify.expectation import Expectation, expectation_for
from modelgym_cli.api.verify.locate import Locator, simulate
from modelgym_cli.api.verify.report import write_verify_report
from modelgym_cli.api.verify.results import Location, VerifyResult
from modelgym_cli.api.verify.stages import Evidence, judge_stages
from modelgym_cli.api.verify.tolerances import limits_for
from modelgym_cli.api.verify.under_test import open_subject, rebuilder
from modelgym_cli.errors import InputError, MgymError, require
from modelgym_cli.files.inputs import StrPath, read_head
from modelgym_cli.files.outputs import check_outputs
from modelgym_cli.formats.manifest import Manifest, manifest_path, read_manifest
from modelgym_cli.graph.precision.summary import effective_precision
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.tensor_error import Tolerance
from modelgym_cli.settings.data import DataOptions, DataSource, data_files
from modelgym_cli.settings.precision import Precision, PrecisionSettings
from modelgym_cli.settings.shapes import ShapeSettings
from modelgym_cli.tensors.batching import engine_batch
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile, resolve_within
from modelgym_cli.tensors.runner import Runner, check_interface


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
    locate: bool = False,
    save_failure: StrPath | None = None,
    junit: StrPath | None = None,
    report: StrPath | None = None,
    sdk: str | None = None,
    device: int = 0,
    plugins: Sequence[StrPath] = (),
    allow_host_code: bool = False,
) -> VerifyResult:
    """Compare every output with the source graph's in ONNX Runtime.

    `against` is a Hub id, a model folder or a torch module, and adds PyTorch as the first stage.
    A wrong engine gives a result that has not `passed`. One that cannot be run raises.
    """
    if precision is not None and not isinstance(precision, PrecisionSettings):
        precision = PrecisionSettings(Precision(precision))
    engines = [Path(engine)] if isinstance(engine, str | os.PathLike) else []
    inputs = [Path(model), *engines, *map(manifest_path, engines), *data_files(data)]
    failure_files = [Path(save_failure, name) for name in artifacts.FAILURE_FILES] if save_failure else []
    check_outputs([*failure_files, *(Path(each) for each in (junit, report) if each)], inputs)

    def write_reports(outcome: VerifyResult | Exception) -> None:
        if junit:
            artifacts.write_junit(Path(junit), outcome)
        if report:
            write_verify_report(Path(report), outcome, " against ".join(map(str, [*engines, model])))

    try:
        check = _Check(
            model=Path(model),
            engine=_engine_beside(model) if engine is None and not no_engine else engine,
            no_engine=no_engine,
            tolerance=_tolerance(atol, rtol),
            data=data,
            data_options=data_options or DataOptions(),
            samples=samples,
            seed=seed,
            precision=precision,
            shapes=shapes or ShapeSettings(),
            against=against,
            loading={"sdk": sdk, "device": device, "plugins": plugins, "allow_host_code": allow_host_code},
        )
        result = check.run(locate, Path(save_failure) if save_failure else None)
    except MgymError as error:
        write_reports(error)
        raise
    write_reports(result)
    return result


@dataclass
class _Check:
    model: Path
    engine: StrPath | Runner | None
    no_engine: bool
    tolerance: Tolerance | None
    data: DataSource | None
    data_options: DataOptions
    samples: int | None
    seed: int
    precision: PrecisionSettings | None
    shapes: ShapeSettings
    against: Any
    loading: dict[str, Any] = field(default_factory=dict)

    def run(self, locate: bool, failure_folder: Path | None) -> VerifyResult:
        if self.seed < 0 or (self.samples is not None and self.samples < 1):
            raise InputError("--seed cannot be negative, and --samples must be 1 or more.", "Change the value.")
        source = Source.open(self.model)
        with ExitStack() as cleanup:
            subject = (
                None if self.no_engine or self.engine is None else open_subject(self.engine, cleanup, **self.loading)
            )
            manifest = subject.manifest if subject else _manifest_of(self.engine)
            if subject:
                check_interface(source.signature, subject.runner, subject.description)
            built_for = manifest.profiles if manifest else subject.runner.profiles if subject else ()
            profiles = resolve_within(source.signature, self.shapes, built_for)
            expectation = expectation_for(source, subject, manifest, self.precision, profiles[0], self.loading["sdk"])
            source_limit = limits_for(effective_precision(source.model), tf32=False).loss
            pytorch = self._pytorch(source)
            comparison = Comparison(
                source, expectation, subject, pytorch, self.tolerance, self.seed, bool(failure_folder)
            )
            comparison.run(*self._cases(source, profiles))
        stages, blame = judge_stages(
            comparison.stages, expectation.limits, source_limit, expectation.recipe is not None
        )
        if comparison.reference_gave_nan:
            blame = ["inputs"]
        result = VerifyResult(
            tuple(stages),
            engine_ran=subject is not None and subject.is_engine,
            precision=expectation.precision,
            cases=comparison.cases,
            samples=comparison.samples,
            seed=self.seed,
            blame=tuple(blame),
            notes=(*expectation.notes, *comparison.notes),
        )
        failures = [(stage.name, output) for stage in stages for output in stage.outputs if not output.passed]
        if not failures:
            return result
        stage, output = failures[0]
        evidence = comparison.stages[stage].evidence(output.name)
        if failure_folder:
            artifacts.save_failure(failure_folder, evidence, self._arguments())
            result = replace(result, saved_to=str(failure_folder))
        if locate:
            limit = output.limit or expectation.limits.noise
            cases = self._cases(source, profiles)[0] if self.data is None or data_files(self.data) else iter(())
            result = replace(
                result, location=self._locate(stage, output.name, limit, evidence, expectation, manifest, cases)
            )
        return result

    def _pytorch(self, source: Source) -> Callable[[Feed], Feed] | None:
        if self.against is None:
            return None
        require("torch", "export", "--against")
        from modelgym_cli.export.original import pytorch_runner

        return pytorch_runner(self.against, source)

    def _cases(self, source: Source, profiles: Sequence[Profile]) -> tuple[Iterator[Case], int | None]:
        signature = source.signature
        if self.data is None:
            planned = plan_cases(signature, profiles, self.samples)
            return generated_cases(signature, planned, self.seed), len(planned)
        reader = source.reader(self.data_options, profiles[0], engine_batch(signature, profiles[0]))
        return data_cases(signature, reader.read(self.data, self.samples), profiles), None

    def _locate(
        self,
        stage: str,
        output: str,
        limit: float,
        evidence: Evidence,
        expectation: Expectation,
        manifest: Manifest | None,
        cases: Iterator[Case],
    ) -> Location:
        if expectation.recipe is None or stage not in ("graph", "engine"):
            return Location(
                None,
                None,
                0,
                remark="--locate needs a result that differs from the model's on every run, "
                "from a graph or an engine that mgym made from this very file.",
            )
        if stage == "graph":
            return Locator(expectation.recipe, simulate, evidence.case, output, limit).locate(cases, is_engine=False)
        run = rebuilder(manifest, expectation.recipe.profile, expectation.recipe.settings.tf32, self.loading)
        return Locator(expectation.recipe, run, evidence.case, output, limit).locate(cases, is_engine=True)

    def _arguments(self) -> list[str]:
        """The words after `mgym verify` that repeat this check from any folder, less the data."""
        files = [self.model, *([Path(self.engine)] if isinstance(self.engine, str | os.PathLike) else [])]
        words = [str(path.absolute()) for path in files]
        words += ["--no-engine"] if self.no_engine else []
        words += [f"--atol={self.tolerance.atol}", f"--rtol={self.tolerance.rtol}"] if self.tolerance else []
        words += self.precision.to_flags() if self.precision else []
        words += [f"--against={self.against}"] if isinstance(self.against, str | os.PathLike) else []
        words += [f"--sdk={self.loading['sdk']}"] if self.loading["sdk"] else []
        words += [f"--device={self.loading['device']}"] if self.loading["device"] else []
        words += [f"--plugin={Path(path).absolute()}" for path in self.loading["plugins"]]
        words += ["--allow-host-code"] if self.loading["allow_host_code"] else []
        return words + self.shapes.to_flags()


def _tolerance(atol: float | None, rtol: float | None) -> Tolerance | None:
    if atol is None and rtol is None:
        return None
    # The one left unsaid takes NumPy's default.
    tolerance = Tolerance(1e-8 if atol is None else atol, 1e-5 if rtol is None else rtol)
    if not all(math.isfinite(value) and value >= 0 for value in (tolerance.atol, tolerance.rtol)):
        raise InputError("--atol and --rtol must be finite and not negative.", "Such as --atol 1e-3.")
    return tolerance


def _engine_beside(model: StrPath) -> Path:
    read_head(Path(model), "model")
    engine = Path(model).with_suffix(".engine")
    if not engine.exists():
        raise InputError(
            f"No engine was given, and there is no {engine}.",
            "Name the engine after the model, or add --no-engine to check only the rewritten graph.",
        )
    return engine


def _manifest_of(engine: StrPath | Runner | None) -> Manifest | None:
    if engine is None or isinstance(engine, Runner):
        return None
    read_head(Path(engine), "engine")
    if manifest := read_manifest(Path(engine)):
        return manifest
    raise InputError(
        f"{engine} has no manifest of its own, so --no-engine cannot tell which graph it came from.",
        "Leave the engine out and give the precision flags, or drop --no-engine.",
    )
