"""Prepares a `Pipeline` for Triton's Python backend, to which clients send texts or encoded images."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from modelgym_cli.api.build.processor import processor_files
from modelgym_cli.api.inspect.engines import describe_engine
from modelgym_cli.api.package.repository import Files, TritonModel
from modelgym_cli.api.pipeline.model import LoadedModel, described_by, described_engine, engine_processor
from modelgym_cli.api.pipeline.pipeline import Pipeline
from modelgym_cli.data.processor_paths import processor_paths
from modelgym_cli.data.sources import Kind
from modelgym_cli.errors import InputError, listing, require
from modelgym_cli.formats.manifest import Manifest, as_text, processor_folder
from modelgym_cli.formats.triton.config import PYTHON, Batching, TritonConfig, Warmup
from modelgym_cli.formats.triton.raw import IMAGE, MODEL_PY, SETTINGS_FILE, TEXT, TEXT_PAIR, PipelineSettings
from modelgym_cli.graph.io.skeleton import read_skeleton
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.serving import Serving
from modelgym_cli.settings.tasks import TaskName
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec

# The pipeline splits a batch to suit the model, so this need not fit an engine's range.
_USUAL_MAX_BATCH = 256
_WARMUP_ROWS = (1, 8)
_PROCESSOR = "processor"
_LABEL = TensorSpec("label", "bytes", ("batch", 1))
_SCORE = TensorSpec("score", "float32", ("batch", 1))
_SCORES = TensorSpec("scores", "float32", ("batch", None))
# Each has the name of a key in the task's records.
_ANSWERS = {
    TaskName.EMBEDDING: [TensorSpec("embedding", "float32", ("batch", None))],
    TaskName.RERANKING: [_SCORE],
    TaskName.TEXT_CLASSIFICATION: [_LABEL, _SCORE, _SCORES],
    TaskName.IMAGE_CLASSIFICATION: [_LABEL, _SCORE, _SCORES],
    TaskName.TOKEN_CLASSIFICATION: [TensorSpec("entities", "bytes", ("batch", 1))],
    TaskName.DETECTION: [TensorSpec("detections", "bytes", ("batch", 1))],
}


@dataclass
class _Interface:
    """A runner that only describes a model, so that its pipeline can be checked on a machine with no GPU."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...] = ()

    def run(self, inputs: Mapping[str, Any], *, poison_outputs: bool = False) -> Feed:
        raise AssertionError("Packaging runs no model.")


@dataclass(frozen=True, kw_only=True)
class _Contents:
    """A model, and its files as a version will hold them."""

    model: LoadedModel
    file_name: str
    files: Files


def raw_model(path: Path, name: str, serving: Serving, options: Mapping[str, Any], *, is_engine: bool) -> TritonModel:
    """Return the pipeline that `Pipeline(path, **options)` would be, as a model of this name."""
    arguments = dict(options)
    loading = arguments.pop("engine_options", None) or EngineOptions()
    given = arguments.pop("processor", None)
    processor = str(given) if given else None
    contents = _engine_contents(path, processor) if is_engine else _onnx_contents(path, processor)
    _check_loading(path, contents.model.manifest, loading)
    with Pipeline(contents.model, processor=processor, **arguments) as pipeline:
        kind = pipeline.kind_of(b"")
        if kind not in (Kind.TEXT, Kind.IMAGES):
            raise InputError(
                f"--raw serves texts and images, and {path} takes {kind}.",
                "Package an engine without --raw, and send it tensors.",
            )
        # This loads the processor, so that a fault in it shows now and not in the server's log.
        pipeline.results([], kind)
        task = arguments["task"] = pipeline.task
    plugins = {f"plugins/{number}/{Path(file).name}": Path(file) for number, file in enumerate(loading.plugins)}
    settings = PipelineSettings(
        **arguments,
        model=contents.file_name,
        processor=_PROCESSOR if any(file.startswith(f"{_PROCESSOR}/") for file in contents.files) else None,
        sdk=loading.sdk,
        plugins=tuple(plugins),
        allow_host_code=loading.allow_host_code,
    )
    config = _config(name, kind, task, _outputs(task, contents.model, settings.output_name), serving)
    config = replace(config, on_gpu=is_engine)
    return TritonModel(
        config=config,
        stamp=replace(config, batching=Batching(max_size=_USUAL_MAX_BATCH)).stamp(),
        files={"model.py": MODEL_PY.encode(), SETTINGS_FILE: settings.to_bytes(), **contents.files, **plugins},
    )


def _onnx_contents(path: Path, processor: str | None) -> _Contents:
    source = Source.open(path)
    # The model has a folder to itself, since its weights files keep the names by which it knows them.
    files: dict[str, bytes | Path] = {f"model/{path.name}": path}
    for location, weights in read_skeleton(path, onnx.ModelProto).weights_files.items():
        files[f"model/{location}"] = weights.path
    for name, content in processor_files(source, DataOptions(processor=processor)).items():
        files[f"{_PROCESSOR}/{name}"] = content
    model = described_by(source, _Interface(source.signature.inputs, source.signature.outputs), processor)
    return _Contents(model=model, file_name=f"model/{path.name}", files=files)


def _engine_contents(path: Path, processor: str | None) -> _Contents:
    info = describe_engine(path)
    located = engine_processor(path, info.manifest, processor, needs_own=True)
    interface = _Interface(info.inputs, info.outputs, info.profiles)
    limits = info.manifest.axis_limits if info.manifest else {}
    model = described_engine(interface, limits, info.prefix, info.manifest, located)
    files: dict[str, bytes | Path] = {"model/model.engine": path}
    record = info.manifest.processor if info.manifest else None
    if record and processor is None and (folder := processor_folder(path, info.manifest)):
        # The server finds it as `mgym run` does, and checks its hashes.
        files |= {f"model/{record.folder}/{name}": folder / name for name in record.files}
    else:
        place = _PROCESSOR if processor else "model"
        files |= {f"{place}/{name}": file for name, file in processor_paths(located).items()}
    if info.manifest:
        files["model/model.engine.json"] = as_text(info.manifest).encode()
    return _Contents(model=model, file_name="model/model.engine", files=files)


def _check_loading(path: Path, manifest: Manifest | None, loading: EngineOptions) -> None:
    """Refuse what the server could not load. Native code runs only if the user names it, never on a manifest's word."""
    if loading.device:
        raise InputError(
            "Triton chooses the GPUs, so --device has no use.", "List them in the config's instance_group."
        )
    if missing := [file for file in loading.plugins if not Path(file).is_file()]:
        raise InputError(f"The plugin {missing[0]} does not exist.", "Check the path.")
    settings = manifest.settings if manifest else {}
    if settings.get("plugin") and not loading.plugins:
        raise InputError(f"{path} was built with {listing(settings['plugin'])}.", "Name each library with --plugin.")
    if settings.get("version_compatible") and not settings.get("exclude_lean_runtime") and not loading.allow_host_code:
        raise InputError(f"{path} embeds native code.", "If you trust the file, add --allow-host-code.")


def _outputs(task: TaskName, model: LoadedModel, output_name: str | None) -> list[TensorSpec]:
    if task in _ANSWERS:
        return _ANSWERS[task]
    outputs = []
    for spec in model.signature.outputs:
        if output_name in (None, spec.name):
            dtype = "float32" if spec.is_float else spec.dtype
            row = (None,) * len(spec.axes[1:]) or (1,)
            shape = None if spec.shape is None else ("batch", *row)
            outputs.append(TensorSpec(spec.name, dtype, shape))
    return outputs


def _config(name: str, kind: Kind, task: TaskName, outputs: list[TensorSpec], serving: Serving) -> TritonConfig:
    required = [IMAGE] if kind is Kind.IMAGES else [TEXT]
    optional = []
    if task is TaskName.RERANKING:
        required.append(TEXT_PAIR)
    elif kind is Kind.TEXT and task is not TaskName.TOKEN_CLASSIFICATION:
        optional.append(TEXT_PAIR)
    max_size = serving.max_batch or _USUAL_MAX_BATCH
    warmups = []
    if serving.warmup:
        contents = dict.fromkeys(required, _warmup_sample(kind))
        for rows in sorted({min(rows, max_size) for rows in _WARMUP_ROWS}):
            warmups.append(Warmup(shapes=dict.fromkeys(required, (rows, 1)), contents=contents))
    return TritonConfig(
        name=name,
        backend=PYTHON,
        inputs=[TensorSpec(each, "bytes", ("batch", 1)) for each in (*required, *optional)],
        outputs=outputs,
        optional_inputs=optional,
        batching=Batching(max_size=max_size),
        instances=serving.instances or 1,
        warmups=warmups,
    )


def _warmup_sample(kind: Kind) -> bytes:
    """Return a sample as Triton stores a string: its length in four bytes, and then its bytes."""
    sample = b"This text warms the model up."
    if kind is Kind.IMAGES:
        file = io.BytesIO()
        require("PIL.Image", "data", "Reading images").new("RGB", (320, 240), "grey").save(file, "JPEG")
        sample = file.getvalue()
    return len(sample).to_bytes(4, "little") + sample
