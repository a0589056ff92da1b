"""Chooses the next step for a command line that could not be parsed."""

import re
from typing import Any

# trtexec's flags that are not simply mgym's in camel case. The table in docs/building.md has the same rows.
_TRTEXEC_FLAGS = {
    "--onnx": "MODEL.onnx, with no flag",
    "--saveEngine": "-o FILE",
    "--bf16": "--precision bf16",
    "--fp8": "--precision fp8",
    "--calib": "--calib-table FILE",
    "--layerPrecisions": "--keep-fp32 NAME",
    "--profile": "--pin AXIS=N",
    "--memPoolSize": "--workspace-gb GIB",
    "--sparsity": "--sparse-weights",
    "--timingCacheFile": "--timing-cache FILE",
    "--useDLACore": "--dla-core N",
    "--allowGPUFallback": "--gpu-fallback",
    "--precisionConstraints": "--obey-precision-constraints",
    "--preview": "--preview-features NAMES",
    "--staticPlugins": "--plugin LIB.so",
}


def usage_hint(error: Any) -> str:
    """Return the hint for one of Click's usage errors, whose classes Typer keeps private."""
    if error.ctx is None:
        return "See: mgym --help"
    see = f"See: {error.ctx.command_path} --help"
    step = _missing_option(error) or _from_trtexec(getattr(error, "option_name", ""), error.ctx.command)
    return f"{step} {see}" if step else see


def _missing_option(error: Any) -> str | None:
    if type(error).__name__ != "MissingParameter" or error.param.param_type_name != "option":
        return None
    return f"Add {error.param.opts[0]} {error.param.metavar}."


def _from_trtexec(flag: str, command: Any) -> str | None:
    """Say how `build` spells one of trtexec's flags."""
    if command.name != "build":
        return None
    hyphenated = re.sub(r"(?<=[a-z])(?=[A-Z])", "-", flag).lower()
    is_known = any(hyphenated in parameter.opts for parameter in command.params)
    spelling = _TRTEXEC_FLAGS.get(flag) or (hyphenated if is_known else None)
    return f"For trtexec's {flag}, give {spelling}." if spelling else None
