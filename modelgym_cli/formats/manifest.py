"""The JSON file beside an engine that says what it is and how it was made."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import sha256_of
from modelgym_cli.files.json_records import from_record
from modelgym_cli.files.outputs import folder_lock, temporary_file_for
from modelgym_cli.formats.engine_processor import (
    ProcessorRecord,
    earlier_processors,
    remove_processor,
    write_processor,
)
from modelgym_cli.formats.rewrite_report import Measurements, PrecisionReport, SdkCapabilities
from modelgym_cli.settings.edits import ModelEdits
from modelgym_cli.settings.precision import PrecisionSettings
from modelgym_cli.tensors.engine_io import EngineIo
from modelgym_cli.tensors.profiles import Profile, profile_to_json
from modelgym_cli.tensors.signature import AxisLimit, TensorSpec, ValueRange
from modelgym_cli.version import __version__

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


# A manifest holds these parts as plain mappings. Their keys that mgym relies on are checked when it is read.
class _SourceKeys(TypedDict):
    path: str
    sha256: str


class _EngineKeys(TypedDict):
    sha256: str
    bytes: int


class _SdkKeys(TypedDict):
    name: str
    version: str


class _SettingsKeys(TypedDict):
    precision: str
    weakly_typed: bool


class _RequiredKeys(TypedDict):
    source: _SourceKeys
    engine: _EngineKeys
    sdk: _SdkKeys
    settings: _SettingsKeys


@dataclass(frozen=True, kw_only=True)
class PackingRecord:
    """How a packed engine's plan differs from the model that the rest of its manifest describes."""

    row_length: int
    """The tokens in a row."""
    max_rows: int
    """The most rows in one run."""
    ladder: tuple[int, ...]
    """The row counts that have a profile of their own."""
    inputs: tuple[TensorSpec, ...]
    """The plan's own inputs."""
    outputs: tuple[TensorSpec, ...]
    """The plan's own outputs."""

    def to_json(self) -> dict[str, Any]:
        """Return the record as a manifest holds it."""
        return {
            "row_length": self.row_length,
            "max_rows": self.max_rows,
            "ladder": list(self.ladder),
            "inputs": [spec.to_json() for spec in self.inputs],
            "outputs": [spec.to_json() for spec in self.outputs],
        }


@dataclass(frozen=True)
class Manifest:
    """What an engine is, and how it was made."""

    source: Mapping[str, Any]
    """The ONNX file's `path`, and the `sha256` of that file followed by its weights files."""
    engine: Mapping[str, Any]
    """The engine file's `sha256` and its size in `bytes`."""
    sdk: Mapping[str, Any]
    """The `name` and `version` of the SDK that built the engine."""
    gpu: Mapping[str, Any] | None
    """The GPU that it was built on, if there was one."""
    settings: Mapping[str, Any]
    """The precision settings, the builder settings as the SDK applied them, and where it fell back."""
    inputs: tuple[TensorSpec, ...]
    """The inputs that `Engine.run` takes."""
    outputs: tuple[TensorSpec, ...]
    """The outputs that it gives."""
    profiles: tuple[Profile, ...]
    """The optimization profiles, each with the range of shapes of every input."""
    precision: PrecisionReport
    """What precision the graph really got."""
    measurements: Measurements
    """What was measured on calibration data, so that `verify` can make the same graph without that data."""
    forms: SdkCapabilities
    """The SDK's capabilities, which the graph was rewritten for."""
    meta: Mapping[str, str] = field(default_factory=dict)
    """The user's own keys and values, from `--meta`."""
    mgym_version: str = __version__
    """The release that built the engine."""
    fingerprint: str | None = None
    """A hash that is equal for two builds from the same inputs. None if those cannot be hashed."""
    packing: PackingRecord | None = None
    """Set for an engine that was built with `--pack`."""
    task: str | None = None
    """The task that the model was exported for, if mgym exported it."""
    processor: ProcessorRecord | None = None
    """The copy of the tokenizer or processor beside the engine."""
    value_ranges: Mapping[str, ValueRange] = field(default_factory=dict)
    """The valid values of integer inputs, such as token ids, by input name."""
    mean: tuple[float, ...] | None = None
    """The build's `--mean`, with which `run` prepares images."""
    std: tuple[float, ...] | None = None
    """The build's `--std`."""
    io: EngineIo = field(default_factory=EngineIo)
    """How `inputs`, `outputs` and `profiles` relate to the source's, after `--uint8-images` or `--io-dtype`."""
    edits: ModelEdits = field(default_factory=ModelEdits)
    """Where the source was cut, and which of its inputs were frozen."""
    axis_limits: Mapping[str, AxisLimit] = field(default_factory=dict)
    """The minimum, maximum and multiple that the source allows on its dynamic axes, by axis name."""

    @property
    def source_profiles(self) -> tuple[Profile, ...]:
        """The profiles, with the axes in the order that the source has them."""
        return self.io.source_profiles(self.profiles)

    @property
    def precision_name(self) -> str:
        """The precision that the engine has, or 'none' if the build was asked to leave the file's types."""
        return "none" if self.settings["precision"] == "none" else self.precision_used

    @property
    def precision_used(self) -> str:
        """The narrowest type that the engine computes in, or 'bf16_fp16' if it computes in both of those."""
        effective = self.precision.effective
        if self.settings["weakly_typed"]:
            # TensorRT chose among the types that it was allowed, and the node counts describe only the file.
            uses_fp16 = self.settings["precision"] == "bf16_fp16"
        else:
            uses_fp16 = "fp16" in self.precision.nodes
        return "bf16_fp16" if effective == "bf16" and uses_fp16 else effective

    def to_json(self) -> dict[str, Any]:
        """Return the content of the manifest file."""
        limits = {axis: asdict(limit) for axis, limit in self.axis_limits.items()}
        value_ranges = {name: asdict(values) for name, values in self.value_ranges.items()}
        return {
            "format_version": FORMAT_VERSION,
            "mgym_version": self.mgym_version,
            "fingerprint": self.fingerprint,
            "source": self.source,
            "engine": self.engine,
            "sdk": self.sdk,
            "gpu": self.gpu,
            "settings": self.settings,
            "inputs": [spec.to_json() for spec in self.inputs],
            "outputs": [spec.to_json() for spec in self.outputs],
            "profiles": [profile_to_json(profile) for profile in self.profiles],
            "meta": self.meta,
            "precision": self.precision.to_json(),
            "measurements": self.measurements.to_json(),
            "forms": asdict(self.forms),
            **({"packing": self.packing.to_json()} if self.packing else {}),
            **({"task": self.task} if self.task else {}),
            **({"processor": asdict(self.processor)} if self.processor else {}),
            **({"value_ranges": value_ranges} if value_ranges else {}),
            **({"mean": list(self.mean), "std": list(self.std)} if self.mean and self.std else {}),
            **({"io": asdict(self.io)} if self.io else {}),
            **({"edits": asdict(self.edits)} if self.edits else {}),
            **({"axis_limits": limits} if limits else {}),
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Read a `record` that `to_json` returned. A damaged record fails here, and not where it is later used."""
        from_record(record, _RequiredKeys)
        PrecisionSettings.from_json(record["settings"])
        profiles = [_with_input_names(profile) for profile in record["profiles"]]
        manifest = from_record({**record, "profiles": profiles}, cls)
        image = manifest.io.image
        if image and any(len(profile[image.name].max) != 4 for profile in manifest.profiles):
            raise ValueError(f"'{image.name}' is not an image.")
        return manifest


def _with_input_names(profile: Mapping[str, Any]) -> dict[str, Any]:
    """Copy each input's name, which the file has only as a key, in among its bounds."""
    return {name: {**bounds, "input_name": name} for name, bounds in profile.items()}


def manifest_path(engine: Path) -> Path:
    """Return where an engine's manifest lies: `model.engine.json` for `model.engine`."""
    return engine.with_name(f"{engine.name}.json")


def _pending_path(engine: Path) -> Path:
    return engine.with_name(f".{engine.name}.json.next")


def describe_plan(plan: memoryview) -> dict[str, Any]:
    """Return a manifest's `engine` record for this plan."""
    return {"sha256": hashlib.sha256(plan).hexdigest(), "bytes": plan.nbytes}


def as_text(manifest: Manifest) -> str:
    """Return indented JSON, but with each list of whole numbers on one line, since smoothing has thousands."""
    text = json.dumps(manifest.to_json(), indent=2, allow_nan=False)
    return re.sub(r"\[\n[-\d,\s]+\]", lambda numbers: "".join(numbers[0].split()), text) + "\n"


def save_engine(
    path: Path, plan: memoryview, manifest: Manifest, processor: Mapping[str, bytes] | None = None
) -> Manifest:
    """Write an engine, its manifest and its processor's files, so that a kill at any moment leaves a matching set.

    Two files cannot be renamed at once. So the new manifest waits under a pending name until the engine is in place,
    and `read_manifest` takes whichever of the two manifests matches the engine. Returns the manifest as saved.
    """
    manifest = replace(manifest, processor=ProcessorRecord.of(path, processor) if processor else None)
    pending = _pending_path(path)
    with temporary_file_for(path) as new_engine, temporary_file_for(pending) as new_manifest:
        new_engine.file.write(plan)
        new_engine.sync()  # The slow part, so it is done before taking the lock.
        new_manifest.file.write(as_text(manifest).encode())
        with folder_lock(path.parent):
            if _pending_manifest(path):
                # An earlier save was killed before its last step.
                pending.replace(manifest_path(path))
            try:
                write_processor(path, processor or {})
                new_manifest.commit()
                new_engine.commit()
                pending.replace(manifest_path(path))
            finally:
                _remove_unused_processors(path)
    return manifest


def _remove_unused_processors(engine: Path) -> None:
    """Delete the processors of earlier builds, except one that a renamed or copied engine beside it still needs."""
    folders = earlier_processors(engine)
    if not folders:
        return
    manifests = [file for file in engine.parent.glob("*.json") if file.with_suffix("").is_file()]
    in_use = set()
    for file in (*manifests, _pending_path(engine)):
        with suppress(*_UNREADABLE):
            record = from_record(json.loads(file.read_bytes())["processor"], ProcessorRecord)
            in_use.add(record.find(engine))
    for folder in folders:
        if folder not in in_use:
            remove_processor(engine, folder)


def processor_folder(engine: Path, manifest: Manifest | None) -> Path | None:
    """Return the folder with the tokenizer or processor that `build` put beside an engine, or None if there is none.

    Files that have changed since are refused, since they would change the answers in silence.
    """
    record = manifest.processor if manifest else None
    if record is None:
        return None
    record.refuse_changes(engine, "Copy the folder again, or give it as --processor to use it as it is.")
    if folder := record.find(engine):
        return folder
    _log.warning("The folder %s is missing or incomplete. Copy it with %s.", engine.parent / record.folder, engine)
    return None


def read_manifest(engine: Path) -> Manifest | None:
    """Return an engine's manifest, or None if that is missing, is damaged or describes another engine."""
    if pending := _pending_manifest(engine):
        return pending
    manifest = _read_manifest_file(manifest_path(engine))
    if manifest is None:
        return None
    size = engine.stat().st_size
    if size == manifest.engine["bytes"] and sha256_of([engine]) == manifest.engine["sha256"]:
        return manifest
    _log.warning(
        "%s describes another engine (%s bytes; this one has %s), so it is ignored. "
        "The engine was replaced, changed or cut short. To make both again: mgym build %s -o %s",
        manifest_path(engine),
        f"{manifest.engine['bytes']:,}",
        f"{size:,}",
        manifest.source["path"],
        engine,
    )
    return None


def recorded_edits(engine: Path) -> ModelEdits:
    """Return how an engine's source was cut and frozen. The engine is hashed only if a manifest tells of any edit."""
    for path in (_pending_path(engine), manifest_path(engine)):
        with suppress(*_UNREADABLE):
            if "edits" in json.loads(path.read_bytes()) and (manifest := read_manifest(engine)):
                return manifest.edits
    return ModelEdits()


def _pending_manifest(engine: Path) -> Manifest | None:
    """Return the manifest that an unfinished save left, if it is that of the engine in place."""
    try:
        manifest = Manifest.from_json(json.loads(_pending_path(engine).read_bytes()))
        return manifest if manifest.engine["sha256"] == sha256_of([engine]) else None
    except _UNREADABLE:
        return None


def _read_manifest_file(path: Path) -> Manifest | None:
    if not path.is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        version = record["format_version"]
        if version <= FORMAT_VERSION:
            return Manifest.from_json(record)
    except _UNREADABLE as error:
        _log.warning("%s is not a readable manifest (%r), so it is ignored.", path, error)
        return None
    raise InputError(f"{path} has manifest format {version}; this mgym reads up to {FORMAT_VERSION}.", "Upgrade mgym.")
