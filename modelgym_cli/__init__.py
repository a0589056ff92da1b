"""From a Hugging Face or PyTorch model to a TensorRT engine that is checked against it.

The names in `__all__` are the public API. Every other module and name may change between releases.
"""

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
from modelgym_cli.progress import Reporter, reporting_to
from modelgym_cli.settings.budget import Budget
from modelgym_cli.settings.builder import BuilderSettings
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.export import ExportSettings
from modelgym_cli.settings.precision import CalibrationMethod, Precision, PrecisionSettings
from modelgym_cli.settings.shapes import AxisRange, ShapeProfile, ShapeSettings
from modelgym_cli.version import __version__

if TYPE_CHECKING:
    from modelgym_cli.api.bench.results import BenchResult, Latency, Timing, read_benchmark
    from modelgym_cli.api.bench.run import bench
    from modelgym_cli.api.build import BuildResult, TensorRTBuilder
    from modelgym_cli.api.calibrate import CalibrationResult, calibrate
    from modelgym_cli.api.doctor import Diagnosis, diagnose
    from modelgym_cli.api.evaluate.results import ChangedAnswer, EvalResult
    from modelgym_cli.api.evaluate.run import evaluate
    from modelgym_cli.api.export import ExportResult, OnnxExporter
    from modelgym_cli.api.inspect.engines import EngineInfo
    from modelgym_cli.api.inspect.models import OnnxInfo
    from modelgym_cli.api.inspect.run import inspect_file
    from modelgym_cli.api.inspect.tables import TableInfo
    from modelgym_cli.api.package import PackageResult, package
    from modelgym_cli.api.pipeline.pipeline import Pipeline
    from modelgym_cli.api.run.run import RunResult, run
    from modelgym_cli.api.selftest.run import self_test
    from modelgym_cli.api.verify.results import Location, StageResult, VerifyResult
    from modelgym_cli.api.verify.run import verify
    from modelgym_cli.cli.project_keys import make
    from modelgym_cli.formats.manifest import Manifest
    from modelgym_cli.formats.rewrite_report import PrecisionReport
    from modelgym_cli.formats.self_test import SelfTestReport, SelfTestRow, read_self_test
    from modelgym_cli.formats.tables.reading import read_table
    from modelgym_cli.formats.tables.table import Table
    from modelgym_cli.metrics.results import OutputResult
    from modelgym_cli.project.results import MakeResult, TargetResult
    from modelgym_cli.tasks.answers import Classification, Detection, Entity
    from modelgym_cli.tensors.runner import Runner
    from modelgym_cli.tensors.signature import TensorSpec
    from modelgym_cli.trt.runtime.engine import Engine
    from modelgym_cli.tuning.results import Candidate, TuneResult
    from modelgym_cli.tuning.run import tune

# These are loaded on first use, so that `mgym --help` does not wait for NumPy and ONNX.
_LAZY = {
    "BenchResult": "api.bench.results",
    "BuildResult": "api.build",
    "CalibrationResult": "api.calibrate",
    "Candidate": "tuning.results",
    "Classification": "tasks.answers",
    "Detection": "tasks.answers",
    "ChangedAnswer": "api.evaluate.results",
    "Diagnosis": "api.doctor",
    "Engine": "trt.runtime.engine",
    "EngineInfo": "api.inspect.engines",
    "Entity": "tasks.answers",
    "EvalResult": "api.evaluate.results",
    "ExportResult": "api.export",
    "Latency": "api.bench.results",
    "Location": "api.verify.results",
    "MakeResult": "project.results",
    "Manifest": "formats.manifest",
    "OnnxExporter": "api.export",
    "OnnxInfo": "api.inspect.models",
    "OutputResult": "metrics.results",
    "PackageResult": "api.package",
    "Pipeline": "api.pipeline.pipeline",
    "PrecisionReport": "formats.rewrite_report",
    "RunResult": "api.run.run",
    "Runner": "tensors.runner",
    "SelfTestReport": "formats.self_test",
    "SelfTestRow": "formats.self_test",
    "StageResult": "api.verify.results",
    "Table": "formats.tables.table",
    "TableInfo": "api.inspect.tables",
    "TargetResult": "project.results",
    "TensorRTBuilder": "api.build",
    "TensorSpec": "tensors.signature",
    "Timing": "api.bench.results",
    "TuneResult": "tuning.results",
    "VerifyResult": "api.verify.results",
    "bench": "api.bench.run",
    "calibrate": "api.calibrate",
    "diagnose": "api.doctor",
    "evaluate": "api.evaluate.run",
    "inspect_file": "api.inspect.run",
    "make": "cli.project_keys",
    "package": "api.package",
    "read_benchmark": "api.bench.results",
    "read_self_test": "formats.self_test",
    "read_table": "formats.tables.reading",
    "run": "api.run.run",
    "self_test": "api.selftest.run",
    "tune": "tuning.run",
    "verify": "api.verify.run",
}

__all__ = [
    "AxisRange",
    "BenchResult",
    "Budget",
    "BuildResult",
    "BuilderSettings",
    "CalibrationMethod",
    "CalibrationResult",
    "Candidate",
    "ChangedAnswer",
    "CheckFailedError",
    "Classification",
    "DataOptions",
    "Detection",
    "Diagnosis",
    "Engine",
    "EngineInfo",
    "Entity",
    "EvalResult",
    "ExportResult",
    "ExportSettings",
    "InputError",
    "Latency",
    "Location",
    "MakeResult",
    "Manifest",
    "MgymError",
    "MissingDependencyError",
    "OnnxExporter",
    "OnnxInfo",
    "OutputResult",
    "PackageResult",
    "Pipeline",
    "Precision",
    "PrecisionReport",
    "PrecisionSettings",
    "Reporter",
    "RunResult",
    "Runner",
    "SelfTestReport",
    "SelfTestRow",
    "ShapeProfile",
    "ShapeSettings",
    "StageResult",
    "Table",
    "TableInfo",
    "TargetResult",
    "TensorRTBuilder",
    "TensorSpec",
    "Timing",
    "ToolError",
    "TuneResult",
    "UnavailableError",
    "VerifyResult",
    "__version__",
    "bench",
    "calibrate",
    "diagnose",
    "evaluate",
    "inspect_file",
    "make",
    "package",
    "read_benchmark",
    "read_self_test",
    "read_table",
    "reporting_to",
    "run",
    "self_test",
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
