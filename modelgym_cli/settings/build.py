"""Everything that a user can ask of one build, as one value."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError, first_line
from modelgym_cli.settings.builder import BuilderSettings
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.edits import ModelEdits
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.flags import flags_for
from modelgym_cli.settings.io import IoSettings
from modelgym_cli.settings.precision import PrecisionSettings
from modelgym_cli.settings.shapes import AxisRange, ShapeProfile, ShapeSettings


@dataclass(frozen=True, kw_only=True)
class BuildSpec:
    """The settings of one build. With an ONNX file, an SDK and a GPU, they decide the engine."""

    precision: PrecisionSettings = field(default_factory=PrecisionSettings)
    """The precision, and how the graph is rewritten to it."""
    shapes: ShapeSettings = field(default_factory=ShapeSettings)
    """The input shapes that the engine accepts."""
    builder: BuilderSettings = field(default_factory=BuilderSettings)
    """The settings of TensorRT's builder."""
    io: IoSettings = field(default_factory=IoSettings)
    """The types of the engine's inputs and outputs."""
    edits: ModelEdits = field(default_factory=ModelEdits)
    """Where the model is cut, and which of its inputs are frozen."""
    meta: Mapping[str, str] = field(default_factory=dict)
    """Notes of the user's own, which the manifest records."""
    sdk: str | None = None
    """'tensorrt', 'rtx' or 'auto'. None leaves the choice to MGYM_SDK."""
    device: int = 0
    """The index of the GPU."""

    def __post_init__(self) -> None:
        # Paths are held as text, so that a spec is equal to itself read back from JSON or from flags.
        object.__setattr__(self, "precision", _with_text_paths(self.precision, "calib_data", "calib_table"))
        object.__setattr__(self, "builder", _with_text_paths(self.builder, "timing_cache"))

    @property
    def engine_options(self) -> EngineOptions:
        """The options that load the engine which this spec builds."""
        return EngineOptions(sdk=self.sdk, device=self.device, plugins=tuple(self.builder.plugin))

    def to_json(self) -> dict[str, Any]:
        """Return every setting as plain JSON values, which `from_json` reads back exactly."""
        if not isinstance(self.precision.calib_data, str | None):
            raise InputError(
                "The calibration data is a Python iterable, which cannot be saved with a build's settings.",
                "Save the samples to an .npz file, and give its path.",
            )
        record: dict[str, Any] = json.loads(json.dumps(asdict(self), default=_plain))
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Read a spec that `to_json` wrote.

        Args:
            record: The JSON values. A setting that is left out has its default.
        """
        try:
            groups = {
                "precision": _read_precision(record.get("precision", {})),
                "shapes": _read_shapes(record.get("shapes", {})),
                "builder": BuilderSettings(**record.get("builder", {})),
                "io": IoSettings(**record.get("io", {})),
                "edits": ModelEdits(**record.get("edits", {})),
            }
            return cls(**{**record, **groups})
        except (TypeError, AttributeError) as error:
            raise InputError(
                f"Cannot read the build's settings: {first_line(error)}", "Write them with BuildSpec.to_json."
            ) from error

    def to_flags(self) -> list[str]:
        """Return the flags of `mgym build` that give this spec, for showing to the user. Paths stay as given."""
        own = {
            "meta": [f"{key}={value}" for key, value in self.meta.items()],
            "sdk": self.sdk,
            "device": self.device or None,
        }
        return [
            *self.precision.to_flags(absolute_paths=False),
            *self.shapes.to_flags(),
            *self.io.to_flags(),
            *self.edits.to_flags(),
            *self.builder.to_flags(),
            *flags_for(own),
        ]


def _plain(value: Any) -> Any:
    """Return the JSON value of a setting that was given as a path, or as NumPy's number or array."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()


def _with_text_paths(settings: Any, *names: str) -> Any:
    values = {name: getattr(settings, name) for name in names}
    paths = {name: os.fspath(value) for name, value in values.items() if isinstance(value, os.PathLike)}
    return replace(settings, **paths) if paths else settings


def _read_precision(record: Mapping[str, Any]) -> PrecisionSettings:
    options = dict(record.get("data_options", {}))
    for name in ("mean", "std"):
        if options.get(name) is not None:
            options[name] = tuple(options[name])
    return PrecisionSettings(**{**record, "data_options": DataOptions(**options)})


def _read_shapes(record: Mapping[str, Any]) -> ShapeSettings:
    dims = {name: AxisRange(**sizes) for name, sizes in record.get("dims", {}).items()}
    profiles = tuple(ShapeProfile(**profile) for profile in record.get("profiles", ()))
    return ShapeSettings(**{**record, "dims": dims, "profiles": profiles})
