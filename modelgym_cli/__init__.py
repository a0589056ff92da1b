"""From a Hugging Face or PyTorch model to a TensorRT engine that is proven right."""

import importlib
from typing import TYPE_CHECKING, Any

from modelgym_cli.compat import aliases as _aliases
from modelgym_cli.errors import (
    CheckFailedError,
    InputError,
    MgymError,
    MissingDependencyError,
    ToolError,
    UnavailableError,
)
from modelgym_cli.settings.builder import BuilderSettings
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.precision import CalibrationMethod, Precision, PrecisionSettings
from modelgym_cli.settings.shapes import AxisRange, ShapeProfile, ShapeSettings
from modelgym_cli.version import __version__

if TYPE_CHECKING:
    from modelgym_cli.api.bench.results import read_benchmark
    from modelgym_cli.api.bench.run import bench
    from modelgym_cli.api.build import TensorRTBuilder
    from modelgym_cli.api.calibrate import calibrate
    from modelgym_cli.api.doctor import diagnose
    from modelgym_cli.api.export import OnnxExporter
    from modelgym_cli.api.inspect.run import inspect_file
    from modelgym_cli.api.package import package
    from modelgym_cli.api.verify.run import verify
    from modelgym_cli.formats.tables.reading import read_table
    from modelgym_cli.trt.runtime.engine import Engine
    from modelgym_cli.tuning.run import tune

# Loaded on first use, so that `mgym --help` does not wait for NumPy and ONNX.
_LAZY = {
    "Engine": "trt.runtime.engine",
    "OnnxExporter": "api.export",
    "TensorRTBuilder": "api.build",
    "bench": "api.bench.run",
    "read_benchmark": "api.bench.results",
    "package": "api.package",
    "tune": "tuning.run",
    "calibrate": "api.calibrate",
    "read_table": "formats.tables.reading",
    "diagnose": "api.doctor",
    "inspect_file": "api.inspect.run",
    "verify": "api.verify.run",
}

__all__ = [
    "AxisRange",
    "BuilderSettings",
    "CalibrationMethod",
    "CheckFailedError",
    "DataOptions",
    "Engine",
    "InputError",
    "MgymError",
    "MissingDependencyError",
    "OnnxExporter",
    "Precision",
    "PrecisionSettings",
    "ShapeProfile",
    "ShapeSettings",
    "TensorRTBuilder",
    "ToolError",
    "UnavailableError",
    "__version__",
    "bench",
    "calibrate",
    "diagnose",
    "inspect_file",
    "package",
    "read_benchmark",
    "read_table",
    "tune",
    "verify",
]

_aliases.install()


def __getattr__(name: str) -> Any:
    if name in _aliases.MOVED:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
