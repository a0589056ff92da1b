"""The flags of `BuilderSettings`."""

from pathlib import Path
from typing import Annotated, Any

from modelgym_cli.cli.groups import Options
from modelgym_cli.cli.options import StronglyTyped, option
from modelgym_cli.settings.builder import BuilderSettings

_BUILDER = "Builder"
_PORTABILITY = "Portability"
_TYPING = "Typing, DLA and plugins"


def _value(panel: str, flag: str, metavar: str, help: str, default: str = "") -> Any:
    return option(panel, flag, metavar=metavar, help=help, default=default)


def _switch(panel: str, flag: str, help: str) -> Any:
    return option(panel, flag, help=help)


def builder_options(
    workspace_gb: Annotated[
        float | None, _value(_BUILDER, "--workspace-gb", "GIB", "TensorRT's scratch memory.", "4")
    ] = None,
    max_workspace_size: Annotated[
        int | None, _value(_BUILDER, "--max-workspace-size", "BYTES", "--workspace-gb, in bytes.")
    ] = None,
    builder_optimization_level: Annotated[
        int | None, _value(_BUILDER, "--builder-optimization-level", "0-5", "How long to search for kernels.", "3")
    ] = None,
    max_aux_streams: Annotated[
        int | None, _value(_BUILDER, "--max-aux-streams", "N", "Extra streams for parallel layers.")
    ] = None,
    sparse_weights: Annotated[
        bool, _switch(_BUILDER, "--sparse-weights", "Use 2:4 sparsity where the weights have it.")
    ] = False,
    direct_io: Annotated[bool, _switch(_BUILDER, "--direct-io", "No reformatting at the inputs and outputs.")] = False,
    tactic_sources: Annotated[
        list[str] | None,
        _value(_BUILDER, "--tactic-sources", "A,B", "Kernel libraries to use, or +A,-B to change the default."),
    ] = None,
    preview_features: Annotated[
        list[str] | None,
        _value(_BUILDER, "--preview-features", "A,B", "Preview features to turn on. -A turns one off."),
    ] = None,
    tiling_optimization_level: Annotated[
        str | None,
        _value(_BUILDER, "--tiling-optimization-level", "NAME", "Tiling search: none, fast, moderate or full."),
    ] = None,
    profiling_verbosity: Annotated[
        str | None,
        _value(
            _BUILDER,
            "--profiling-verbosity",
            "NAME",
            "Layer details to keep: none, layer_names_only or detailed.",
            "detailed",
        ),
    ] = None,
    timing_cache: Annotated[
        Path | None,
        _value(_BUILDER, "--timing-cache", "FILE", "Kernel timings to read and update. Builds may share it."),
    ] = None,
    hardware_compatibility_level: Annotated[
        str | None,
        _value(_PORTABILITY, "--hardware-compatibility-level", "NAME", "Run on other GPUs too, such as ampere_plus."),
    ] = None,
    compute_capability: Annotated[
        list[str] | None,
        _value(_PORTABILITY, "--compute-capability", "86,89", "The GPUs to build for, with TensorRT-RTX."),
    ] = None,
    version_compatible: Annotated[
        bool, _switch(_PORTABILITY, "--version-compatible", "Let later TensorRT releases load the engine.")
    ] = False,
    exclude_lean_runtime: Annotated[
        bool, _switch(_PORTABILITY, "--exclude-lean-runtime", "With --version-compatible, embed no runtime.")
    ] = False,
    strongly_typed: StronglyTyped = False,
    weakly_typed: Annotated[
        bool, _switch(_TYPING, "--weakly-typed", "Set precision by builder flags and a calibrator. TensorRT 10 only.")
    ] = False,
    obey_precision_constraints: Annotated[
        bool,
        _switch(_TYPING, "--obey-precision-constraints", "With --weakly-typed, fail if a layer's type cannot be kept."),
    ] = False,
    prefer_precision_constraints: Annotated[
        bool, _switch(_TYPING, "--prefer-precision-constraints", "With --weakly-typed, keep layers' types if possible.")
    ] = False,
    strict_types: Annotated[
        bool, _switch(_TYPING, "--strict-types", "The older name of --prefer-precision-constraints.")
    ] = False,
    dla_core: Annotated[int | None, _value(_TYPING, "--dla-core", "N", "Build for this DLA core.")] = None,
    gpu_fallback: Annotated[bool, _switch(_TYPING, "--gpu-fallback", "Run on the GPU what DLA cannot.")] = False,
    plugin: Annotated[list[Path] | None, _value(_TYPING, "--plugin", "LIB.so", "A plugin library. Repeatable.")] = None,
) -> BuilderSettings:
    """Collect the builder flags. The parameters are the fields, name for name, and an unset one keeps its default."""
    given: dict[str, Any] = {name: value for name, value in locals().items() if value is not None}
    return BuilderSettings(**given)


BuilderOptions = Annotated[BuilderSettings, Options(builder_options)]
