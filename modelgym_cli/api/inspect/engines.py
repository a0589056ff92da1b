"""Describes an engine, from its manifest and from the engine itself where it can be loaded."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from modelgym_cli.api.inspect.engine_layers import EngineLayer, Verdicts, judge_layers, read_layers
from modelgym_cli.errors import MgymError, UnavailableError
from modelgym_cli.formats.manifest import Manifest, manifest_path, read_manifest
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.tensors.profiles import Profile, profile_to_json
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.runtime.engine import open_engine
from modelgym_cli.trt.runtime.plan import read_plan


@dataclass(frozen=True)
class EngineInfo:
    """What `inspect_file` finds in a TensorRT engine."""

    kind: ClassVar[Literal["engine"]] = "engine"
    """Which kind of file was inspected."""
    path: Path
    """The engine file."""
    bytes: int
    """Its size."""
    inputs: tuple[TensorSpec, ...]
    """The name, type and shape of each input."""
    outputs: tuple[TensorSpec, ...]
    """The name, type and shape of each output."""
    profiles: tuple[Profile, ...]
    """The ranges of input shapes that it was built for."""
    manifest: Manifest | None
    """The record of its build, if that lies beside it."""
    verdicts: Verdicts
    """How it was fused and typed."""
    layers: tuple[EngineLayer, ...] | None
    """Its layers, if they were asked for and it could be loaded."""
    prefix: Any = None
    """The JSON in front of the plan, in a file from Ultralytics."""
    row_length: int | None = None
    """The tokens in each row of a packed engine. None for any other."""
    ladder: tuple[int, ...] = ()
    """The row counts for which a packed engine has a profile of its own."""

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        recorded = self.manifest.to_json() if self.manifest else {}
        return {
            "kind": self.kind,
            "path": str(self.path),
            "bytes": self.bytes,
            "inputs": [spec.to_json() for spec in self.inputs],
            "outputs": [spec.to_json() for spec in self.outputs],
            "profiles": [profile_to_json(profile) for profile in self.profiles],
            "precision": self.manifest.precision_name if self.manifest else None,
            "packing": {"row_length": self.row_length, "ladder": list(self.ladder)} if self.row_length else None,
            "prefix": self.prefix,
            "verdicts": asdict(self.verdicts),
            "layers": None if self.layers is None else [asdict(layer) for layer in self.layers],
            "precision_report": recorded.get("precision"),
            **{
                key: recorded.get(key)
                for key in ("source", "sdk", "gpu", "settings", "meta", "task", "processor", "io", "edits")
            },
        }


def describe_engine(path: Path) -> EngineInfo:
    """Describe an engine from its manifest alone, and load it only if it has none."""
    if manifest := read_manifest(path):
        return _from_manifest(path, manifest, Verdicts(None))
    return inspect_engine(path, EngineOptions(), list_layers=False)


def inspect_engine(path: Path, options: EngineOptions, *, list_layers: bool) -> EngineInfo:
    """Load an engine and describe it. One that does not load is described from its manifest."""
    manifest = read_manifest(path)
    attention_blocks = manifest.precision.attention if manifest else None
    try:
        with open_engine(path, options, manifest) as engine:
            layers = read_layers(engine.layers())
    except MgymError as error:
        if manifest:
            note = f"Only a loaded engine tells how it fused. {error.message}"
            return _from_manifest(path, manifest, Verdicts(attention_blocks, note=note))
        if isinstance(error, UnavailableError):
            raise _needs_manifest(path, error) from error
        raise
    # A manifest has the axes' names, which a plan does not keep.
    interface = manifest or engine
    return EngineInfo(
        path=path,
        bytes=path.stat().st_size,
        inputs=interface.inputs,
        outputs=interface.outputs,
        profiles=interface.profiles,
        manifest=manifest,
        verdicts=judge_layers(layers, attention_blocks),
        layers=layers if list_layers else None,
        prefix=engine.prefix,
        row_length=engine.packing.row_length if engine.packing else None,
        ladder=engine.packing.ladder if engine.packing else (),
    )


def _from_manifest(path: Path, manifest: Manifest, verdicts: Verdicts) -> EngineInfo:
    return EngineInfo(
        path=path,
        bytes=path.stat().st_size,
        inputs=manifest.inputs,
        outputs=manifest.outputs,
        profiles=manifest.profiles,
        manifest=manifest,
        verdicts=verdicts,
        layers=None,
        row_length=manifest.packing.row_length if manifest.packing else None,
        ladder=manifest.packing.ladder if manifest.packing else (),
    )


def _needs_manifest(path: Path, error: UnavailableError) -> UnavailableError:
    """Return the error for an engine that has no manifest and that this machine cannot load."""
    message = f"{path} has no manifest of its own, so it must be loaded. {error.message}"
    _, prefix = read_plan(path)
    if prefix is not None:
        message += f" In front of the plan it has: {str(prefix)[:400]}"
    return UnavailableError(message, f"Put its {manifest_path(path).name} beside it. Or: {error.hint}")
