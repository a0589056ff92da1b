"""Opens an engine or an ONNX file, with its processor and what is known of its task."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelgym_cli.cpu.session import TunedSession
from modelgym_cli.data.pixels.foreign import ultralytics_files
from modelgym_cli.data.processor import Processor
from modelgym_cli.errors import InputError, UnavailableError
from modelgym_cli.files.inputs import is_onnx
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.formats.manifest import Manifest, processor_folder, read_manifest
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.shapes import AxisRange, ShapeSettings
from modelgym_cli.tensors.batching import batch_range, engine_batch
from modelgym_cli.tensors.profiles import axis_ranges
from modelgym_cli.tensors.resolving import known_ranges
from modelgym_cli.tensors.runner import Runner
from modelgym_cli.tensors.signature import AxisLimit, Signature, TensorSpec
from modelgym_cli.trt.runtime.engine import open_engine


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """A runner, with what is needed to feed it and to read its outputs."""

    runner: Runner
    signature: Signature
    processor: Processor
    recorded_task: str | None = None
    """The task that the model was exported for."""
    manifest: Manifest | None = None
    """The record of an engine's build."""

    def with_build_statistics(self, given: DataOptions) -> DataOptions:
        """Return the options with the --mean and --std that the engine was built with, unless they name others."""
        if self.manifest is None:
            return given
        built = replace(given, mean=self.manifest.mean, std=self.manifest.std)
        if self.manifest.io.image and given.mean and given != built:
            raise InputError(
                "The engine normalizes its images itself, so --mean and --std cannot change that.",
                "Drop them, or build it again with them.",
            )
        return given if given.mean or given.processor else built

    def ranges(self) -> Mapping[str, AxisRange]:
        """Return the sizes of the dynamic axes: an engine's own, or those that a build would give them."""
        if self.runner.profiles:
            return axis_ranges(self.signature.inputs, self.runner.profiles[0])
        return known_ranges(self.signature, ShapeSettings())

    def rows(self, asked: int | None, usual: int, inputs: Sequence[TensorSpec] = ()) -> AxisRange | None:
        """Return the fewest and most rows to run at once, or None if the model has no batch axis.

        `usual` is for a model that takes any number. Only `inputs`, if they are given, need to have the axis.
        """
        allowed = AxisRange(1, 1, asked or usual)
        if self.runner.profiles:
            allowed = engine_batch(self.signature, self.runner.profiles[0])
        most = max(allowed.min, min(allowed.max, asked or allowed.max))
        return batch_range(inputs or self.signature.inputs, AxisRange(allowed.min, most, most))


def load_model(
    given: Path | Runner | LoadedModel,
    source: Path | None,
    processor: str | None,
    options: EngineOptions,
    cleanup: ExitStack,
) -> LoadedModel:
    """Load a model, which `cleanup` closes. With a `source`, that file's processor and task stand for its own."""
    if isinstance(given, LoadedModel):
        model = given
    elif not isinstance(given, Path):
        signature = Signature(given.inputs, given.outputs)
        model = LoadedModel(runner=given, signature=signature, processor=Processor.locate(processor, None, None))
    elif is_onnx_model(given):
        onnx_file = Source.open(given)
        session = TunedSession(given, onnx_file.signature, options.device, shapes_vary=True)
        model = described_by(onnx_file, session, processor)
    else:
        model = _load_engine(given, processor, options, cleanup, needs_processor=source is None)
    return model if source is None else described_by(Source.open(source), model.runner, processor)


def is_onnx_model(path: Path) -> bool:
    """Return whether a model is for ONNX Runtime. A damaged file is known by its name."""
    return is_onnx(path) or path.suffix.lower() == ".onnx"


def described_by(source: Source, runner: Runner, processor: str | None) -> LoadedModel:
    """Return a runner with the processor and the task of the ONNX file that it runs."""
    recorded = ExportMetadata.from_properties(source.model.metadata_props)
    return LoadedModel(
        runner=runner,
        signature=replace(source.signature, inputs=runner.inputs, outputs=runner.outputs),
        processor=source.processor(DataOptions(processor=processor)),
        recorded_task=recorded.task if recorded else None,
    )


def _load_engine(
    path: Path, processor: str | None, options: EngineOptions, cleanup: ExitStack, needs_processor: bool
) -> LoadedModel:
    manifest = read_manifest(path)
    located = engine_processor(path, manifest, processor, needs_own=needs_processor)
    try:
        engine = cleanup.enter_context(open_engine(path, options, manifest))
    except UnavailableError as error:
        raise type(error)(error.message, f"{error.hint} The model's ONNX file runs without a GPU.") from error
    return described_engine(engine, engine.axis_limits, engine.prefix, manifest, located)


def engine_processor(path: Path, manifest: Manifest | None, given: str | None, *, needs_own: bool) -> Processor:
    """Return the processor that was given, or else with `needs_own` the one that the build put beside the engine."""
    if given is None and needs_own and (folder := processor_folder(path, manifest)):
        given = str(folder)
    own_folder = manifest.processor.folder if manifest and manifest.processor else None
    return Processor.locate(given, path, own_folder if given else None)


def described_engine(
    runner: Runner, limits: Mapping[str, AxisLimit], prefix: Any, manifest: Manifest | None, processor: Processor
) -> LoadedModel:
    """Return an engine with what its manifest says of it, or the JSON that Ultralytics puts in front of a plan."""
    return LoadedModel(
        runner=runner,
        signature=Signature(runner.inputs, runner.outputs, limits, manifest.value_ranges if manifest else {}),
        processor=replace(processor, embedded=ultralytics_files(prefix or {})),
        recorded_task=manifest.task if manifest else None,
        manifest=manifest,
    )
