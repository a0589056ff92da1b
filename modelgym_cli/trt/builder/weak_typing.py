"""TensorRT 10's weakly typed route: precision by builder flags, and INT8 from a calibration cache."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from modelgym_cli.formats.tables.table import Table
from modelgym_cli.settings.builder import BuilderSettings
from modelgym_cli.settings.precision import Precision
from modelgym_cli.trt.builder.configure import Configuration
from modelgym_cli.trt.sdk import Sdk

_FLAGS = {
    Precision.FP16: ("fp16",),
    Precision.BF16: ("bf16",),
    Precision.BF16_FP16: ("bf16", "fp16"),
    Precision.INT8: ("int8", "fp16"),
    Precision.FP8: ("fp8", "fp16"),
}
# TensorRT ignores a cache whose header names another algorithm than the calibrator's.
_CALIBRATORS = {
    "EntropyCalibration2": "IInt8EntropyCalibrator2",
    "EntropyCalibration": "IInt8EntropyCalibrator",
    "MinMaxCalibration": "IInt8MinMaxCalibrator",
    "LegacyCalibration": "IInt8LegacyCalibrator",
}


@dataclass(frozen=True)
class WeakTyping:
    precision: Precision
    table: Table | None
    fp32_nodes: Collection[str]


def apply_weak_typing(
    sdk: Sdk, network: Any, configuration: Configuration, settings: BuilderSettings, weak: WeakTyping
) -> None:
    for flag in _FLAGS.get(weak.precision, ()):
        configuration.switch(flag, True)
    prefers = settings.prefer_precision_constraints or settings.strict_types
    # Without one of the two, TensorRT takes a layer's precision as no more than a hint.
    if settings.obey_precision_constraints or (weak.fp32_nodes and not prefers):
        configuration.switch("obey_precision_constraints", True)
    elif prefers:
        configuration.switch("prefer_precision_constraints", True)
    for layer in map(network.get_layer, range(network.num_layers)):
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        if layer.name in weak.fp32_nodes and all(output.dtype == sdk.api.DataType.FLOAT for output in outputs):
            layer.precision = sdk.api.DataType.FLOAT
            for index in range(layer.num_outputs):
                layer.set_output_type(index, sdk.api.DataType.FLOAT)


def cache_calibrator(sdk: Sdk, table: Table) -> Any:
    """A calibrator that has no data, and only hands over the table."""
    algorithm = (table.header or "").rpartition("-")[2]
    algorithm = algorithm if algorithm in _CALIBRATORS else "EntropyCalibration2"
    cache = replace(table, header=f"TRT-{sdk.version_number}-{algorithm}").to_cache()

    class CacheReader(getattr(sdk.api, _CALIBRATORS[algorithm])):  # type: ignore[misc]
        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, names: Sequence[str]) -> None:
            return None

        def read_calibration_cache(self) -> bytes:
            return cache

        def write_calibration_cache(self, cache: object) -> None:
            """The user's table is never written to."""

        # Only the legacy class asks for these, and only to make a cache.
        def get_quantile(self) -> float:
            return 1.0

        get_regression_cutoff = get_quantile

        def read_histogram_cache(self, length: int) -> None:
            return None

    return CacheReader()
