"""Serves the module paths of release 0.1, whose code has moved since."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "modelgym_cli"

# Each old module, with the module that has its names now. A name that went elsewhere has a row of its own,
# written as "module:name" on both sides.
MOVED = {
    "arrays": "tensors.feeds",
    "benchmarking": "api.bench",
    "benchmarking.backends": "api.bench.backends",
    "benchmarking.measuring": "api.bench.measuring",
    "benchmarking.results": "api.bench.results",
    "benchmarking.run": "api.bench.run",
    "builder": "api.build",
    "builder_settings": "settings.builder",
    "calibration": "rewriting.calibration",
    "calibration.histogram": "rewriting.calibration.histogram",
    "calibration.observe": "rewriting.calibration.observe",
    "calibration.padding": "tensors.padding",
    "calibration.ranges": "rewriting.calibration.ranges",
    "calibration.sensitivity": "rewriting.calibration.sensitivity",
    "calibration.smoothing": "rewriting.calibration.smoothing",
    "calibrator": "api.calibrate",
    "compare": "metrics.tensor_error",
    "compare:OutputResult": "metrics.results:OutputResult",
    "cpu_model": "cpu.model",
    "data.batching": "tensors.batching",
    "data_options": "settings.data",
    "doctor": "api.doctor",
    "eight_bits": "rewriting.quantization",
    "export.exporter": "api.export",
    "graph.batchnorm": "graph.precision.batchnorm",
    "graph.cast": "graph.precision.cast",
    "graph.census": "graph.precision.summary",
    "graph.foreign_qdq": "graph.precision.foreign_qdq",
    "graph.interface": "graph.analysis.signature",
    "graph.loading": "graph.io.loading",
    "graph.magnitudes": "graph.analysis.magnitudes",
    "graph.masks": "graph.precision.masks",
    "graph.mixed_precision": "graph.precision.mixed",
    "graph.normalize": "graph.repair.normalize",
    "graph.opset": "graph.repair.opset",
    "graph.probes": "graph.precision.probes",
    "graph.products": "graph.analysis.weight_layers",
    "graph.quantize": "graph.precision.qdq",
    "graph.retype": "graph.precision.retype",
    "graph.saving": "graph.io.saving",
    "graph.skeleton": "graph.io.skeleton",
    "graph.speed.algebra": "graph.analysis.symbolic_sizes",
    "graph.speed.attention": "graph.analysis.attention",
    "graph.speed.contents": "graph.analysis.shape_values",
    "graph.speed.sizes": "graph.analysis.shape_inference",
    "graph.speed.workbench": "graph.speed.context",
    "graph.wire": "graph.io.wire",
    "inspection": "api.inspect",
    "inspection.engines": "api.inspect.engines",
    "inspection.models": "api.inspect.models",
    "inspection.run": "api.inspect.run",
    "inspection.tables": "api.inspect.tables",
    "manifest": "formats.manifest",
    "metadata": "formats.export_metadata",
    "outputs": "files.outputs",
    "precision": "settings.precision",
    "processes": "jobs.process",
    "profiles": "tensors.resolving",
    "profiles:best_profile": "tensors.profiles:best_profile",
    "profiles:profile_to_json": "tensors.profiles:profile_to_json",
    "recipe": "formats.rewrite_report",
    "recipe:FloatProduct": "formats.rewrite_report:FloatLayer",
    "recipe:SdkForms": "formats.rewrite_report:SdkCapabilities",
    "reference": "cpu.session",
    "reference:Reference": "cpu.session:CpuSession",
    "rewrite": "rewriting.pipeline",
    "shapes": "settings.shapes",
    "signature": "tensors.signature",
    "source": "graph.source",
    "tables": "formats.tables",
    "tables.flatbuffer": "formats.tables.flatbuffer",
    "tables.json_formats": "formats.tables.json_formats",
    "tables.reading": "formats.tables.reading",
    "tables.table": "formats.tables.table",
    "tables.text": "formats.tables.text",
    "text_files": "files.text",
    "triton": "api.package",
    "trt.compiler": "trt.builder.compiler",
    "trt.configure": "trt.builder.configure",
    "trt.context": "trt.runtime.context",
    "trt.context_pool": "trt.runtime.context_pool",
    "trt.dlpack": "trt.runtime.dlpack",
    "trt.engine": "trt.runtime.engine",
    "trt.failures": "trt.builder.failures",
    "trt.monitor": "trt.builder.monitor",
    "trt.plan": "trt.runtime.plan",
    "trt.ragged": "trt.runtime.ragged",
    "trt.runtime_cache": "trt.runtime.kernel_cache",
    "trt.timing_cache": "trt.builder.timing_cache",
    "trt.verdicts": "api.inspect.engine_layers",
    "trt.weak_typing": "trt.builder.weak_typing",
    "tuning.jobs": "jobs.runner",
    "verification": "api.verify",
    "verification.artifacts": "api.verify.artifacts",
    "verification.cases": "api.verify.cases",
    "verification.comparison": "api.verify.comparison",
    "verification.expectation": "api.verify.expectation",
    "verification.invariants": "api.verify.invariants",
    "verification.limits": "metrics.tolerances",
    "verification.locate": "api.verify.locate",
    "verification.results": "api.verify.results",
    "verification.run": "api.verify.run",
    "verification.stages": "api.verify.stages",
    "verification.subject": "api.verify.under_test",
    "verification.subject:Runner": "tensors.runner:Runner",
    "verification.ties": "graph.analysis.decisions",
    "weak_route": "api.build.weakly_typed",
}


class _OldModule(ModuleType):
    """Looks each name up at its present home."""

    def __getattr__(self, name: str) -> Any:
        old_path = _relative(self.__name__)
        if name == "__all__":
            return _public_names(old_path)
        if f"{old_path}.{name}" in MOVED:
            return importlib.import_module(f"{self.__name__}.{name}")
        target = MOVED.get(f"{old_path}:{name}", f"{MOVED[old_path]}:{name}")
        new_path, new_name = target.split(":")
        return getattr(_import(new_path), new_name)


def _relative(module_name: str) -> str:
    return module_name.removeprefix(f"{_PACKAGE}.")


def _import(path: str) -> ModuleType:
    return importlib.import_module(f"{_PACKAGE}.{path}")


def _public_names(old_path: str) -> list[str]:
    """Return the names that `from old_module import *` gives."""
    stayed = [name for name in vars(_import(MOVED[old_path])) if not name.startswith("_")]
    went_elsewhere = [row.partition(":")[2] for row in MOVED if row.startswith(f"{old_path}:")]
    return stayed + went_elsewhere


class _OldModuleImporter:
    """Finds and loads the modules in `MOVED`, for Python's import system."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, old_path = name.partition(".")
        if package != _PACKAGE or old_path not in MOVED:
            return None
        is_package = any(row.startswith(f"{old_path}.") for row in MOVED)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        module.__doc__ = _import(MOVED[_relative(module.__name__)]).__doc__


def forwarding(new_path: str, *names: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for a module that still exists, but whose `names` have moved to `new_path`."""

    def look_up(name: str) -> Any:
        if name not in names:
            raise AttributeError(name)
        return getattr(_import(new_path), name)

    return look_up


def install() -> None:
    """Make the old paths importable."""
    # It comes first, or an old folder that an upgrade left empty would be imported as a namespace package.
    sys.meta_path.insert(0, _OldModuleImporter())
