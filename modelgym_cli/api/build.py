"""From an ONNX file to an engine and its manifest."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from modelgym_cli.api.build_weakly_typed import prepare_weak
from modelgym_cli.api.verify import run
from modelgym_cli.api.verify.results import VerifyResult
from modelgym_cli.data.processor import PROCESSOR_FILES
from modelgym_cli.errors import InputError, MgymError, UnavailableError, choices_hint, listing
from modelgym_cli.files.inputs import StrPath, read_head, sha256_of
from modelgym_cli.files.outputs import check_outputs
from modelgym_cli.formats.manifest import Manifest, describe_plan, manifest_path, read_manifest, save_engine
from modelgym_cli.formats.rewrite_report import Measurements
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.io.saving import save_model, temporary_onnx_file
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.pipeline import rewrite
from modelgym_cli.settings.builder import BuilderSettings
from modelgym_cli.settings.data import data_files
from modelgym_cli.settings.precision import Precision, PrecisionSettings
from modelgym_cli.settings.shapes import ShapeProfile, ShapeSettings
from modelgym_cli.tensors.profiles import Profile, profile_to_json, resolve_profiles
from modelgym_cli.tensors.signature import Signature
from modelgym_cli.trt.builder.compiler import Compiler
from modelgym_cli.trt.cuda import find_gpu
from modelgym_cli.trt.sdk import load_sdk
from modelgym_cli.version import __version__

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildResult:
    """It can stand wherever the engine's path can."""

    engine: Path
    manifest: Manifest
    verification: VerifyResult | None = None
    deleted: tuple[Path, ...] = ()
    skipped: bool = False
    """The engine was already there, from the same inputs."""

    def __fspath__(self) -> str:
        return str(self.engine)

    def to_json(self) -> dict[str, Any]:
        record = self.manifest.to_json()
        return {
            "engine": str(self.engine),
            "manifest": str(manifest_path(self.engine)),
            "bytes": self.manifest.engine["bytes"],
            "precision": self.manifest.precision_name,
            "precision_report": record["precision"],
            **{key: record[key] for key in ("inputs", "outputs", "profiles", "sdk", "settings", "meta")},
            "verify": None if self.verification is None else self.verification.to_json(),
            "skipped": self.skipped,
            "deleted": list(map(str, self.deleted)),
        }


class TensorRTBuilder:
    """Rewrites a graph to the precision asked for, and builds it on the installed SDK.

    Each group of settings can be given whole, or as keywords named after the fields of
    `PrecisionSettings`, `ShapeSettings` and `BuilderSettings`. `logger` is a `logging.Logger` or a
    TensorRT logger, and receives TensorRT's messages.
    """

    def __init__(
        self,
        precision: Precision | str | PrecisionSettings | None = None,
        workspace_gb: float | None = None,
        profiles: Iterable[ShapeProfile] | ShapeProfile = (),
        *,
        shapes: ShapeSettings | None = None,
        settings: BuilderSettings | None = None,
        meta: Mapping[str, object] | None = None,
        sdk: str | None = None,
        device: int = 0,
        logger: Any = None,
        **keywords: Any,
    ) -> None:
        if workspace_gb is not None:
            keywords["workspace_gb"] = workspace_gb
        if (size := keywords.pop("batch_size", None)) is not None:
            keywords |= {"min_batch": size, "opt_batch": size, "max_batch": size}
        groups = (PrecisionSettings, ShapeSettings, BuilderSettings)
        known = [field.name for group in groups for field in fields(group)]
        for name in keywords.keys() - set(known):
            raise InputError(f"TensorRTBuilder has no setting '{name}'.", choices_hint(name, known, "Settings"))
        for_precision, for_shapes, for_builder = (
            {field.name: keywords[field.name] for field in fields(group) if keywords.get(field.name) is not None}
            for group in groups
        )
        self.settings = replace(settings or BuilderSettings(), **for_builder)
        if isinstance(precision, PrecisionSettings):
            self.precision = replace(precision, **for_precision)
        else:
            default = Precision.NONE if self.settings.strongly_typed else Precision.FP16
            self.precision = PrecisionSettings(Precision(precision or default), **for_precision)
        if self.settings.dla_core is not None:
            # The rewrites suit a GPU, and would move layers off the DLA.
            self.precision = replace(self.precision, optimize=False)
        shapes = replace(shapes or ShapeSettings(), **for_shapes)
        profiles = [profiles] if isinstance(profiles, ShapeProfile) else profiles
        self.shapes = replace(shapes, profiles=(*shapes.profiles, *profiles))
        self.meta = {str(key): str(value) for key, value in (meta or {}).items()}
        self.sdk, self.device, self.logger = sdk, device, logger

    def build(
        self,
        onnx_path: StrPath,
        engine_path: StrPath | None = None,
        *,
        save_onnx: StrPath | None = None,
        verify: bool = False,
        delete_onnx: bool = False,
        skip_unchanged: bool = False,
    ) -> BuildResult:
        """Write the engine, by default beside the model, and its manifest beside the engine.

        With `verify`, the result holds the check, and the source is deleted only if that passed.
        """
        source = Source.open(onnx_path)
        engine = Path(onnx_path).with_suffix(".engine") if engine_path is None else Path(engine_path)
        if engine.suffix.lower() == ".onnx" and engine.exists() and not engine.samefile(onnx_path):
            raise InputError(f"The engine would replace the model {engine}.", "Give -o a name such as model.engine.")
        extras = [Path(path) for path in (save_onnx, self.settings.timing_cache) if path]
        inputs = [*source.files, *self.precision.files, *map(Path, self.settings.plugin)]
        check_outputs([engine, manifest_path(engine), *extras], inputs)
        source_hash = sha256_of(source.files)
        recipe = self._fingerprint(source, source_hash)
        manifest = read_manifest(engine) if skip_unchanged and recipe and engine.is_file() and not save_onnx else None
        skipped = manifest is not None and manifest.fingerprint == recipe
        if manifest is None or not skipped:
            if skip_unchanged and (save_onnx or not recipe):
                _log.warning("--skip-unchanged has no effect with --save-onnx, or with data that is not in files.")
            plan, manifest = self._compile(source, source_hash, Path(save_onnx) if save_onnx else None)
            save_engine(engine, plan, manifest := replace(manifest, fingerprint=recipe))
            del plan
        verification = self._verify(onnx_path, engine) if verify else None
        deleted = _unshared(source.files) if delete_onnx and (verification is None or verification.passed) else ()
        for file in deleted:
            file.unlink()
        return BuildResult(engine, manifest, verification, deleted, skipped)

    def build_plan(self, onnx_path: StrPath) -> bytes:
        """The plan in memory, for `Engine(plan)` or TensorRT's own runtime. No file is written."""
        return bytes(self._compile(Source.open(onnx_path), "", None)[0])

    def _fingerprint(self, source: Source, source_hash: str) -> str | None:
        """A hash of all that decides the engine: files by their content, settings, the SDK and the GPU."""
        data = self.precision.calib_data
        if data is not None and not data_files(data):
            return None
        if self.precision.calib_table is not None:
            read_head(Path(self.precision.calib_table), "calibration table")
        processor = source.processor(self.precision.data_options)
        files = [*self.precision.files, *map(Path, self.settings.plugin)]
        files += [Path(place, name) for place in processor.places if data for name in PROCESSOR_FILES]
        gpu = find_gpu(self.device)
        facts = {
            "files": [source_hash, *(sha256_of([file]) for file in sorted(files) if file.is_file())],
            "precision": [
                {**self.precision.to_json(), "calib_data": None, "calib_table": None},
                self.precision.data_options,
            ],
            "settings": [replace(self.settings, timing_cache=None), self.meta],
            "profiles": [profile_to_json(each) for each in resolve_profiles(source.signature, self.shapes)],
            "machine": [__version__, str(load_sdk(self.sdk)), gpu and str(gpu)],
        }
        return hashlib.sha256(json.dumps(facts, default=repr, sort_keys=True).encode()).hexdigest()

    def _verify(self, model: StrPath, engine: Path) -> VerifyResult:
        # Host code in the plan is safe here, since this process has just made it.
        try:
            return run.verify(
                model, engine, sdk=self.sdk, device=self.device, plugins=self.settings.plugin, allow_host_code=True
            )
        except MgymError as error:
            raise type(error)(
                f"{engine} is written, but not verified. {error.message}", _verify_later(model, engine, error)
            ) from error

    def _compile(self, source: Source, source_hash: str, save_onnx: Path | None) -> tuple[memoryview, Manifest]:
        profiles = resolve_profiles(source.signature, self.shapes)
        sdk = load_sdk(self.sdk)
        with Compiler(sdk, self.settings, tf32=self.precision.tf32, device=self.device, logger=self.logger) as compiler:
            compiler.check_target(self.precision.precision)
            source_record = {"path": str(source.files[0]), "sha256": source_hash}
            weak = None
            if compiler.is_weak:
                weak, report = prepare_weak(source, self.precision, profiles[0])
                measurements = Measurements()
            else:
                report, measurements = rewrite(source, self.precision, profile=profiles[0], forms=sdk.capabilities)
            if report.effective != self.precision.precision:
                compiler.check_target(report.effective)
            if report.quantization and (caveat := sdk.quantization_caveat(compiler.gpu)):
                _log.warning("%s", caveat)
            if save_onnx:
                save_model(source.model, save_onnx)
            signature = read_signature(source.model)
            _log.info(
                "Building with %s: %s", sdk, _settings_text({"precision": report.effective, **compiler.effective})
            )
            _log_network(signature, profiles)
            operators = {node.name or "": node.op_type for node in source.model.graph.all_nodes()}
            is_fp32_network = report.effective == "fp32" and "Conv" in operators.values()
            if is_fp32_network and (caveat := sdk.fp32_convolution_caveat(compiler.gpu)):
                _log.warning("%s", caveat)
            with temporary_onnx_file(source.model) as path:
                plan = compiler.compile(path, source.signature.inputs, profiles, operators, weak)
        return plan, Manifest(
            source=source_record,
            engine=describe_plan(plan),
            sdk=sdk.to_json(),
            gpu=compiler.gpu.to_json() if compiler.gpu else None,
            settings={**self.precision.to_json(), **compiler.effective},
            inputs=signature.inputs,
            outputs=signature.outputs,
            profiles=tuple(profiles),
            precision=report,
            measurements=measurements,
            forms=sdk.capabilities,
            meta=self.meta,
        )


def _unshared(files: tuple[Path, ...]) -> tuple[Path, ...]:
    """Less the weights files that another model in the folder uses too."""
    used: set[Path] = set()
    for other in files[0].parent.glob("*.onnx") if files[1:] else ():
        with suppress(InputError):
            used.update(load_model(other).files if other != files[0] else ())
    return tuple(file for file in files if file not in used)


def _verify_later(model: StrPath, engine: Path, error: MgymError) -> str:
    return f"Where it can run: mgym verify {model} {engine}" if isinstance(error, UnavailableError) else error.hint


def _settings_text(effective: Mapping[str, Any]) -> str:
    """Switches that are off and lists that are empty are left to the manifest."""
    return ", ".join(
        name if value is True else f"{name}={'+'.join(value) if isinstance(value, list) else value}"
        for name, value in effective.items()
        if name != "no_effect" and value is not False and value not in (None, [])
    )


def _log_network(signature: Signature, profiles: Iterable[Profile]) -> None:
    for role, specs in (("Inputs", signature.inputs), ("Outputs", signature.outputs)):
        _log.info("%s: %s", role, listing(f"{spec.name} {spec.dtype} {spec.shape_text()}" for spec in specs))
    for index, profile in enumerate(profiles):
        names: dict[str, list[str]] = {}
        for name, bounds in profile.items():
            names.setdefault(str(bounds), []).append(name)
        for bounds_text, inputs in names.items():
            _log.info("Profile %d: %s: %s", index, listing(inputs), bounds_text)
