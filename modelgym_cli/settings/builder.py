"""TensorRT's builder settings, declared once for the CLI, the Python API and the manifest."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from modelgym_cli.errors import InputError

DEFAULT_WORKSPACE_GB = 4.0
_LARGEST_WORKSPACE = 2**50


def flag_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"


@dataclass(frozen=True)
class BuilderSettings:
    """Each field is named after its flag. None, False and () leave the SDK's own default."""

    workspace_gb: float | None = None
    max_workspace_size: int | None = None
    builder_optimization_level: int | None = None
    max_aux_streams: int | None = None
    sparse_weights: bool = False
    direct_io: bool = False
    tactic_sources: Sequence[str] = ()
    """Exactly these sources. With + or - before each, changes to the SDK's default."""
    preview_features: Sequence[str] = ()
    tiling_optimization_level: str | None = None
    profiling_verbosity: str | None = None
    hardware_compatibility_level: str | None = None
    compute_capability: Sequence[int | str] = ()
    version_compatible: bool = False
    exclude_lean_runtime: bool = False
    timing_cache: str | os.PathLike[str] | None = None
    dla_core: int | None = None
    gpu_fallback: bool = False
    strongly_typed: bool = False
    obey_precision_constraints: bool = False
    prefer_precision_constraints: bool = False
    strict_types: bool = False
    weakly_typed: bool = False
    plugin: Sequence[str | os.PathLike[str]] = ()

    def __post_init__(self) -> None:
        for name in ("tactic_sources", "preview_features", "compute_capability"):
            object.__setattr__(self, name, _words(getattr(self, name)))
        plugins = [self.plugin] if isinstance(self.plugin, str | os.PathLike) else self.plugin
        object.__setattr__(self, "plugin", tuple(map(os.fspath, plugins)))
        for one, other in (
            ("workspace_gb", "max_workspace_size"),
            ("strongly_typed", "weakly_typed"),
            ("obey_precision_constraints", "prefer_precision_constraints"),
        ):
            if getattr(self, one) and getattr(self, other):
                raise InputError(f"{flag_name(one)} and {flag_name(other)} cannot both apply.", "Give one of them.")
        if not (math.isfinite(self.workspace_gb or 0) and 0 < self.workspace_bytes <= _LARGEST_WORKSPACE):
            name = "workspace_gb" if self.max_workspace_size is None else "max_workspace_size"
            raise InputError(
                f"{flag_name(name)} is {getattr(self, name)}.", "Give a positive size, such as --workspace-gb 4."
            )
        for name, highest in (("builder_optimization_level", 5), ("max_aux_streams", 1024), ("dla_core", 1024)):
            if not 0 <= (getattr(self, name) or 0) <= highest:
                raise InputError(f"{flag_name(name)} is {getattr(self, name)}.", f"Give 0 to {highest}.")
        if self.exclude_lean_runtime and not self.version_compatible:
            raise InputError("--exclude-lean-runtime needs --version-compatible.", "Add it, or drop the flag.")

    @classmethod
    def from_effective(cls, effective: Mapping[str, Any], plugins: Sequence[str | os.PathLike[str]]) -> Self:
        """The settings in a manifest that steer the choice of kernels."""
        names = (
            "builder_optimization_level",
            "sparse_weights",
            "direct_io",
            "tactic_sources",
            "preview_features",
            "tiling_optimization_level",
            "hardware_compatibility_level",
            "compute_capability",
        )
        given = {name: effective[name] for name in names if name in effective}
        return cls(max_workspace_size=effective.get("workspace_bytes"), plugin=plugins, **given)

    @property
    def workspace_bytes(self) -> int:
        if self.max_workspace_size is not None:
            return self.max_workspace_size
        return round((DEFAULT_WORKSPACE_GB if self.workspace_gb is None else self.workspace_gb) * 2**30)

    @property
    def constraint_flags(self) -> list[str]:
        names = ("obey_precision_constraints", "prefer_precision_constraints", "strict_types")
        return [name for name in names if getattr(self, name)]


def _words(given: object) -> tuple[str, ...]:
    """Lists take commas, several items, or both."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return tuple(word.strip() for item in items for word in str(item).split(",") if word.strip())
