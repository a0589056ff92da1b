"""TensorRT's builder settings, declared once for the CLI, the Python API and the manifest."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.settings.flags import flag_name, flags_for

DEFAULT_WORKSPACE_GB = 4.0
_LARGEST_WORKSPACE = 2**50

_WORD_LISTS = ("tactic_sources", "preview_features", "compute_capability")
_EXCLUSIVE_PAIRS = (
    ("workspace_gb", "max_workspace_size"),
    ("strongly_typed", "weakly_typed"),
    ("obey_precision_constraints", "prefer_precision_constraints"),
)
_HIGHEST_VALUES = {"builder_optimization_level": 5, "max_aux_streams": 1024, "dla_core": 1024}
_CONSTRAINTS = ("obey_precision_constraints", "prefer_precision_constraints", "strict_types")

# The names that any supported release takes. Preview features and compute capabilities change with each one.
KNOWN_CHOICES = {
    "tiling_optimization_level": ("none", "fast", "moderate", "full", "0", "1", "2", "3"),
    "profiling_verbosity": ("none", "layer_names_only", "detailed"),
    "hardware_compatibility_level": ("none", "ampere_plus", "same_compute_capability"),
    "tactic_sources": ("cublas", "cublas_lt", "cudnn", "edge_mask_convolutions", "jit_convolutions"),
}

# What the SDK reports for a number that it chooses itself.
_SDK_CHOOSES = -1
# An empty list would leave the SDK's default sources. This says "exactly one source", and then takes it away.
_NO_TACTIC_SOURCES = ("JIT_CONVOLUTIONS", "-JIT_CONVOLUTIONS")


@dataclass(frozen=True)
class BuilderSettings:
    """The settings of TensorRT's builder.

    Each field is named after its flag. None, False and () leave the SDK's own default.
    """

    workspace_gb: float | None = None
    """The most scratch memory that a layer may use, in GiB. None means 4."""
    max_workspace_size: int | None = None
    """The same limit in bytes. Give at most one of the two."""
    builder_optimization_level: int | None = None
    """How long the builder searches for kernels, from 0 to 5."""
    max_aux_streams: int | None = None
    """How many extra CUDA streams may run layers in parallel."""
    sparse_weights: bool = False
    """Use 2:4 sparsity where the weights have it."""
    direct_io: bool = False
    """Forbid reformatting at the inputs and outputs."""
    tactic_sources: Sequence[str] = ()
    """Exactly these sources of kernels. With + or - before each, they are changes to the SDK's default."""
    preview_features: Sequence[str] = ()
    """Preview features to turn on, or with - before the name, off."""
    tiling_optimization_level: str | None = None
    """'none', 'fast', 'moderate' or 'full'."""
    profiling_verbosity: str | None = None
    """How much the engine records of its layers: 'none', 'layer_names_only' or 'detailed'. None means 'detailed'."""
    hardware_compatibility_level: str | None = None
    """The other GPUs that must be able to run the engine, such as 'ampere_plus'."""
    compute_capability: Sequence[int | str] = ()
    """The GPUs that TensorRT-RTX builds for, such as (86, 89)."""
    version_compatible: bool = False
    """Make an engine that later TensorRT releases can load."""
    exclude_lean_runtime: bool = False
    """Leave the runtime out of a version-compatible engine."""
    timing_cache: str | os.PathLike[str] | None = None
    """A file of kernel timings, which the build reads and updates."""
    dla_core: int | None = None
    """The DLA core to build for."""
    gpu_fallback: bool = False
    """Run on the GPU the layers that the DLA cannot run."""
    strongly_typed: bool = False
    """Every build is strongly typed anyway. With no precision given, this means the precision 'none'."""
    obey_precision_constraints: bool = False
    """In a weakly typed build, fail if a layer cannot have the precision that was set for it."""
    prefer_precision_constraints: bool = False
    """In a weakly typed build, keep the precision that was set for a layer where that is possible."""
    strict_types: bool = False
    """The older name of `prefer_precision_constraints`."""
    weakly_typed: bool = False
    """Set precision by builder flags and a calibrator, not in the graph. Only TensorRT 10 can."""
    plugin: Sequence[str | os.PathLike[str]] = ()
    """The plugin libraries to load first."""

    def __post_init__(self) -> None:
        for name in _WORD_LISTS:
            object.__setattr__(self, name, _split_words(getattr(self, name)))
        plugins = [self.plugin] if isinstance(self.plugin, str | os.PathLike) else self.plugin
        object.__setattr__(self, "plugin", tuple(map(os.fspath, plugins)))
        self._check_exclusive_pairs()
        self._check_workspace()
        self._check_ranges()
        if self.exclude_lean_runtime and not self.version_compatible:
            raise InputError("--exclude-lean-runtime needs --version-compatible.", "Add it, or drop the flag.")

    def _check_exclusive_pairs(self) -> None:
        for one, other in _EXCLUSIVE_PAIRS:
            if getattr(self, one) and getattr(self, other):
                raise InputError(f"{flag_name(one)} and {flag_name(other)} cannot both apply.", "Give one of them.")

    def _check_workspace(self) -> None:
        if math.isfinite(self.workspace_gb or 0) and 0 < self.workspace_bytes <= _LARGEST_WORKSPACE:
            return
        name = "workspace_gb" if self.max_workspace_size is None else "max_workspace_size"
        raise InputError(
            f"{flag_name(name)} is {getattr(self, name)}.", "Give a positive size, such as --workspace-gb 4."
        )

    def _check_ranges(self) -> None:
        for name, highest in _HIGHEST_VALUES.items():
            value = getattr(self, name)
            if value is not None and not 0 <= value <= highest:
                raise InputError(f"{flag_name(name)} is {value}.", f"Give 0 to {highest}.")

    @classmethod
    def from_effective(cls, effective: Mapping[str, Any], plugins: Sequence[str | os.PathLike[str]]) -> Self:
        """Return the settings that build an engine again as its manifest says that it was built.

        The timing cache is left out, so that a rebuild never writes to the user's file.

        Args:
            effective: A manifest's `settings`.
            plugins: The plugin libraries to load. The manifest's own are not used, since only the user
                may choose native code to run.
        """
        given = {field.name: effective[field.name] for field in fields(cls) if field.name in effective}
        given["max_workspace_size"] = effective.get("workspace_bytes")
        given["timing_cache"] = None
        given["plugin"] = plugins
        if given.get("max_aux_streams") == _SDK_CHOOSES:
            given["max_aux_streams"] = None
        if "tactic_sources" in given and not given["tactic_sources"]:
            given["tactic_sources"] = _NO_TACTIC_SOURCES
        return cls(**given)

    @property
    def workspace_bytes(self) -> int:
        """The limit on scratch memory, whichever way it was given."""
        if self.max_workspace_size is not None:
            return self.max_workspace_size
        gigabytes = DEFAULT_WORKSPACE_GB if self.workspace_gb is None else self.workspace_gb
        return round(gigabytes * 2**30)

    @property
    def constraint_flags(self) -> list[str]:
        """The names of the precision-constraint settings that are on."""
        return [name for name in _CONSTRAINTS if getattr(self, name)]

    def to_flags(self) -> list[str]:
        """Return the flags of `mgym build` that give these settings."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        for name in _WORD_LISTS:
            values[name] = ",".join(values[name]) or None
        return flags_for(values)


def check_known_choice(setting: str, given: object) -> None:
    """Refuse a name that no release has, without loading an SDK. The installed one may refuse more."""
    choices = KNOWN_CHOICES[setting]
    spellings = {enum_spelling(prefix + name) for name in choices for prefix in ("", "k")}
    for word in _split_words(given):
        if enum_spelling(word.lstrip("+-")) not in spellings:
            raise InputError(f"{flag_name(setting)} is '{word}'.", choices_hint(word.lower(), choices, "It takes"))


def enum_spelling(name: str) -> str:
    """Return a form in which trtexec's spellings, such as ampere+ and layer_names_only, match the enums' names."""
    return "".join(filter(str.isalnum, name.upper().replace("+", "PLUS")))


def _split_words(given: object) -> tuple[str, ...]:
    """Return the words of a list that was given as several items, with commas, or both."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    words = (word.strip() for word in ",".join(map(str, items)).split(","))
    return tuple(word for word in words if word)
