"""Describes an engine, from its manifest and from the engine itself where it can be loaded."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from modelgym_cli.api.inspect.engine_layers import EngineLayer, Verdicts, judge_layers, read_layers
from modelgym_cli.errors import MgymError, UnavailableError
from modelgym_cli.formats.manifest import Manifest, manifest_path, read_manifest
from modelgym_cli.tensors.profiles import Profile, profile_to_json
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.runtime.engine import Engine
from modelgym_cli.trt.runtime.plan import read_plan


@dataclass(frozen=True)
class EngineInfo:
    kind: ClassVar[Literal["engine"]] = "engine"
    path: Path
    bytes: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...]
    manifest: Manifest | None
    verdicts: Verdicts
    layers: tuple[EngineLayer, ...] | None
    prefix: Any = None
    """The JSON in front of the plan, in a file from Ultralytics."""

    def to_json(self) -> dict[str, Any]:
        record = self.manifest.to_json() if self.manifest else {}
        return {
            "kind": self.kind,
            "path": str(self.path),
            "bytes": self.bytes,
            "inputs": [spec.to_json() for spec in self.inputs],
            "outputs": [spec.to_json() for spec in self.outputs],
            "profiles": [profile_to_json(profile) for profile in self.profiles],
            "precision": self.manifest.precision_name if self.manifest else None,
            "prefix": self.prefix,
            "verdicts": asdict(self.verdicts),
            "layers": self.layers and [asdict(layer) for layer in self.layers],
            "precision_report": record.get("precision"),
            **{key: record.get(key) for key in ("source", "sdk", "gpu", "settings", "meta")},
        }


def describe_engine(path: Path) -> EngineInfo:
    """From its manifest alone, where it has one."""
    if known := read_manifest(path):
        return EngineInfo(
            path, path.stat().st_size, known.inputs, known.outputs, known.profiles, known, Verdicts(None), None
        )
    return inspect_engine(path, list_layers=False)


def inspect_engine(path: Path, list_layers: bool, **loading: Any) -> EngineInfo:
    size, manifest = path.stat().st_size, read_manifest(path)
    attention = manifest.precision.attention if manifest else None
    try:
        with Engine(path, **loading) as engine:
            layers = read_layers(engine.layers())
    except MgymError as error:
        if manifest:
            unknown = Verdicts(attention, note=f"Only a loaded engine tells how it fused. {error.message}")
            return EngineInfo(path, size, manifest.inputs, manifest.outputs, manifest.profiles, manifest, unknown, None)
        if not isinstance(error, UnavailableError):
            raise
        prefix = read_plan(path)[1]
        front = "" if prefix is None else f" In front of the plan it has: {str(prefix)[:400]}"
        raise UnavailableError(
            f"{path} has no manifest of its own, so it must be loaded. {error.message}{front}",
            f"Put its {manifest_path(path).name} beside it. Or: {error.hint}",
        ) from error
    known, verdicts = manifest or engine, judge_layers(layers, attention)
    shown = layers if list_layers else None
    return EngineInfo(path, size, known.inputs, known.outputs, known.profiles, manifest, verdicts, shown, engine.prefix)
