"""The JSON file beside an engine that says what it is and how it was made."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import sha256_of
from modelgym_cli.files.outputs import drafted, folder_lock
from modelgym_cli.formats.rewrite_report import Measurements, PrecisionReport, SdkCapabilities
from modelgym_cli.settings.precision import PrecisionSettings
from modelgym_cli.tensors.profiles import Profile, profile_from_json, profile_to_json
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.version import __version__

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Manifest:
    source: Mapping[str, Any]
    """`path`, and the `sha256` of the ONNX file followed by its weights files."""
    engine: Mapping[str, Any]
    """`sha256` and `bytes`."""
    sdk: Mapping[str, Any]
    gpu: Mapping[str, Any] | None
    settings: Mapping[str, Any]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...]
    precision: PrecisionReport
    measurements: Measurements
    forms: SdkCapabilities
    meta: Mapping[str, str] = field(default_factory=dict)
    mgym_version: str = __version__
    fingerprint: str | None = None
    """Equal for two builds from the same inputs. None if those cannot be told."""

    @property
    def precision_name(self) -> str:
        """The precision asked for, unless the graph turned out to have another."""
        asked: str = self.settings["precision"]
        is_open = asked == "none" or (asked == "bf16_fp16" and self.precision.effective in ("bf16", "fp16"))
        return asked if is_open else self.precision.effective

    def to_json(self) -> dict[str, Any]:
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
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        # Read here, so that a damaged file shows as one.
        _ = record["source"]["path"], record["source"]["sha256"], record["sdk"]["name"], record["sdk"]["version"]
        _ = PrecisionSettings.from_json(record["settings"]), record["settings"]["weakly_typed"]
        return cls(
            source=record["source"],
            engine=record["engine"],
            sdk=record["sdk"],
            gpu=record["gpu"],
            settings=record["settings"],
            inputs=tuple(map(TensorSpec.from_json, record["inputs"])),
            outputs=tuple(map(TensorSpec.from_json, record["outputs"])),
            profiles=tuple(map(profile_from_json, record["profiles"])),
            precision=PrecisionReport.from_json(record["precision"]),
            measurements=Measurements.from_json(record["measurements"]),
            forms=SdkCapabilities(**record["forms"]),
            fingerprint=record["fingerprint"],
            meta=record["meta"],
            mgym_version=record["mgym_version"],
        )


def manifest_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def describe_plan(plan: memoryview) -> dict[str, Any]:
    return {"sha256": hashlib.sha256(plan).hexdigest(), "bytes": plan.nbytes}


def _pending_path(engine: Path) -> Path:
    return engine.with_name(f".{engine.name}.json.next")


def save_engine(path: Path, plan: memoryview, manifest: Manifest) -> None:
    """Two files cannot take their names at once, so the manifest waits under another until the engine has its own.

    Whenever this is killed, one of the two manifests is that of the engine in place.
    """
    pending = _pending_path(path)
    with drafted(path) as (engine_file, publish_engine), drafted(pending) as (manifest_file, publish_manifest):
        engine_file.write(plan)
        engine_file.flush()
        os.fsync(engine_file.fileno())
        manifest_file.write(as_text(manifest).encode())
        with folder_lock(path.parent):
            if _pending_manifest(path):
                pending.replace(manifest_path(path))
            publish_manifest()
            publish_engine()
            pending.replace(manifest_path(path))


def _pending_manifest(engine: Path) -> Manifest | None:
    try:
        manifest = Manifest.from_json(json.loads(_pending_path(engine).read_bytes()))
        return manifest if manifest.engine["sha256"] == sha256_of([engine]) else None
    except _UNREADABLE:
        return None


def as_text(manifest: Manifest) -> str:
    """Indented, but with each list of whole numbers on one line: smoothing has thousands."""
    text = json.dumps(manifest.to_json(), indent=2, allow_nan=False)
    return re.sub(r"\[\n[-\d,\s]+\]", lambda numbers: "".join(numbers[0].split()), text) + "\n"


def read_manifest(engine: Path) -> Manifest | None:
    """The engine's own manifest. One that is damaged or belongs to another engine is not used."""
    path = manifest_path(engine)
    if (pending := _pending_manifest(engine)) or not path.is_file():
        return pending
    try:
        record = json.loads(path.read_bytes())
        version = record["format_version"]
        manifest = Manifest.from_json(record) if version <= FORMAT_VERSION else None
        expected = manifest and (manifest.engine["bytes"], manifest.engine["sha256"])
    except _UNREADABLE as error:
        _log.warning("%s is not a readable manifest (%r), so it is ignored.", path, error)
        return None
    if not manifest or not expected:
        raise InputError(
            f"{path} has manifest format {version}; this mgym reads up to {FORMAT_VERSION}.", "Upgrade mgym."
        )
    size = engine.stat().st_size
    if (size, sha256_of([engine])) != expected:
        _log.warning(
            "%s describes another engine (%s bytes; this one has %s), so it is ignored. "
            "The engine was replaced, changed or cut short. To make both again: mgym build %s -o %s",
            *(path, f"{expected[0]:,}", f"{size:,}", manifest.source.get("path"), engine),
        )
        return None
    return manifest
