"""Everything that a user can ask of one build, as one value."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from modelgym_cli.settings.builder import BuilderSettings
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.precision import PrecisionSettings
from modelgym_cli.settings.shapes import ShapeSettings


@dataclass(frozen=True, kw_only=True)
class BuildSpec:
    """The settings of one build. With an ONNX file, an SDK and a GPU, they decide the engine."""

    precision: PrecisionSettings = field(default_factory=PrecisionSettings)
    shapes: ShapeSettings = field(default_factory=ShapeSettings)
    builder: BuilderSettings = field(default_factory=BuilderSettings)
    meta: Mapping[str, str] = field(default_factory=dict)
    """Notes of the user's own, which the manifest records."""
    sdk: str | None = None
    device: int = 0

    @property
    def engine_options(self) -> EngineOptions:
        """The options that load the engine which this spec builds."""
        return EngineOptions(sdk=self.sdk, device=self.device, plugins=tuple(self.builder.plugin))
