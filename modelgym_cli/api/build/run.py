"""The steps of a build that touch the user's files: check the outputs, skip or build, save, verify and delete."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from modelgym_cli.api.build.fingerprint import fingerprint_of
from modelgym_cli.api.build.plan import build_plan
from modelgym_cli.api.build.processor import processor_files
from modelgym_cli.api.build.results import BuildResult
from modelgym_cli.api.verify.check import run_check
from modelgym_cli.api.verify.request import VerifyRequest
from modelgym_cli.api.verify.results import VerifyResult
from modelgym_cli.errors import InputError, MgymError, UnavailableError
from modelgym_cli.files.inputs import StrPath, sha256_of
from modelgym_cli.files.outputs import check_outputs
from modelgym_cli.formats.engine_processor import check_processor_place, write_processor
from modelgym_cli.formats.manifest import Manifest, manifest_path, read_manifest, save_engine
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.budget import Budget
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.data import DataSource, data_files
from modelgym_cli.trt.runtime.plan import HostCodeError

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PostBuildCheck:
    """How `--verify` checks the engine once it is built."""

    data: DataSource | None = None
    no_engine: bool = False
    budget: Budget = field(default_factory=Budget)

    def given_flags(self) -> list[str]:
        """Return the names of the flags that differ from their defaults."""
        flags = [flag.partition("=")[0] for flag in self.budget.to_flags()]
        if self.data is not None:
            flags.append("--verify-data")
        if self.no_engine:
            flags.append("--no-engine")
        return flags


def build_engine(
    spec: BuildSpec,
    onnx_path: StrPath,
    engine_path: StrPath | None = None,
    *,
    save_onnx: Path | None = None,
    check: PostBuildCheck | None = None,
    delete_onnx: bool = False,
    skip_unchanged: bool = False,
    logger: Any = None,
) -> BuildResult:
    """Build an engine to `spec`, and save it with its manifest. `TensorRTBuilder.build` documents the arguments."""
    source = Source.open(onnx_path).edited(spec.edits)
    engine = Path(onnx_path).with_suffix(".engine") if engine_path is None else Path(engine_path)
    _check_outputs(spec, source, engine, save_onnx, data_files(check.data) if check else [])
    if delete_onnx and spec.edits:
        raise InputError(
            f"--delete-onnx would remove a model of which {spec.edits.to_flags()[0]} builds only a part.",
            "Drop --delete-onnx.",
        )
    if check:
        _validate_check(check, source, delete_onnx)
    source_hash = sha256_of(source.files)
    processor = processor_files(source, spec.precision.data_options)
    check_processor_place(engine, processor)
    fingerprint = fingerprint_of(spec, source, source_hash, processor)

    manifest = _manifest_if_unchanged(engine, fingerprint, save_onnx) if skip_unchanged else None
    skipped = manifest is not None
    if manifest is None:
        plan, manifest = build_plan(spec, source, source_hash=source_hash, save_onnx=save_onnx, logger=logger)
        manifest = save_engine(engine, plan, replace(manifest, fingerprint=fingerprint), processor)
        # The plan is as large as the weights, and verifying loads it again.
        del plan
    else:
        # The engine may have been copied without its processor.
        write_processor(engine, processor)

    verification = _verify(spec, check, Path(onnx_path), engine, just_built=not skipped) if check else None
    deleted: tuple[Path, ...] = ()
    if delete_onnx and (verification is None or verification.passed):
        deleted = _delete_model(source)
    return BuildResult(engine, manifest, verification, deleted, skipped)


def _check_outputs(spec: BuildSpec, source: Source, engine: Path, save_onnx: Path | None, samples: list[Path]) -> None:
    """Refuse an output path that cannot be written, or that would overwrite an input."""
    is_another_model = engine.suffix.lower() == ".onnx" and engine.is_file() and not engine.samefile(source.files[0])
    if is_another_model:
        raise InputError(f"The engine would replace the model {engine}.", "Give -o a name such as model.engine.")
    outputs = [engine, manifest_path(engine)]
    if save_onnx:
        outputs.append(save_onnx)
    if spec.builder.timing_cache:
        outputs.append(Path(spec.builder.timing_cache))
    check_outputs(outputs, [*source.files, *samples, *spec.precision.files, *map(Path, spec.builder.plugin)])


def _manifest_if_unchanged(engine: Path, fingerprint: str | None, save_onnx: Path | None) -> Manifest | None:
    """Return the existing engine's manifest, if that engine was built from the same inputs."""
    if save_onnx or fingerprint is None:
        _log.warning("--skip-unchanged has no effect with --save-onnx, or with data that is not in files.")
        return None
    manifest = read_manifest(engine) if engine.is_file() else None
    if manifest is not None and manifest.fingerprint == fingerprint:
        return manifest
    return None


def _validate_check(check: PostBuildCheck, source: Source, delete_onnx: bool) -> None:
    """Refuse now what `verify` would refuse only after the build."""
    # This raises on a bad --ignore-output glob.
    check.budget.judged_outputs([output.name for output in source.signature.outputs])
    files = data_files(check.data)
    if files and not files[0].exists():
        raise InputError(f"The data {files[0]} does not exist.", "Check the path given to --verify-data.")
    if delete_onnx and check.no_engine:
        raise InputError(
            "--delete-onnx would remove the model before its engine has ever been run against it.",
            "Drop --no-engine or --delete-onnx.",
        )


def _verify(spec: BuildSpec, check: PostBuildCheck, model: Path, engine: Path, just_built: bool) -> VerifyResult:
    request = VerifyRequest(
        model=model,
        engine=engine,
        no_engine=check.no_engine,
        budget=check.budget,
        data=check.data,
        data_options=spec.precision.data_options,
        # Host code is safe only in a plan that this process has just made. Anyone may have written an older one.
        engine_options=replace(spec.engine_options, allow_host_code=just_built),
    )
    try:
        return run_check(request)
    except MgymError as error:
        hint = error.hint
        if isinstance(error, UnavailableError):
            hint = f"Where it can run: mgym verify {model} {engine}. To check only the graph here, add --no-engine."
        elif isinstance(error, HostCodeError):
            hint = (
                f"Build it without --skip-unchanged, or if you trust it: mgym verify {model} {engine} --allow-host-code"
            )
        raise type(error)(f"{engine} is written, but not verified. {error.message}", hint) from error


def _delete_model(source: Source) -> tuple[Path, ...]:
    """Delete the ONNX file and those of its weights files that no other model in the folder uses."""
    model, *weights_files = source.files
    shared: set[Path] = set()
    if weights_files:
        for other in set(model.parent.glob("*.onnx")) - {model}:
            with suppress(InputError):
                shared.update(load_model(other).files)
    deleted = tuple(file for file in source.files if file not in shared)
    for file in deleted:
        file.unlink()
    return deleted
