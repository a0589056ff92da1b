"""TensorRT 10's weakly typed build: precision by builder flags, and INT8 from a calibration cache."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from modelgym_cli.formats.tables.table import Table
from modelgym_cli.settings.builder import BuilderSettings
from modelgym_cli.settings.precision import Precision
from modelgym_cli.trt.builder.configure import Configuration
from modelgym_cli.trt.sdk import Sdk

_PRECISION_FLAGS = {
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
    """What a weakly typed build is told in place of the types in the graph."""

    precision: Precision
    table: Table | None
    """The INT8 scales."""
    fp32_nodes: Collection[str]
    """The names of the nodes that must stay in fp32."""


def apply_weak_typing(
    sdk: Sdk, network: Any, configuration: Configuration, settings: BuilderSettings, weak: WeakTyping
) -> None:
    """Set the precision flags, and hold the layers that must stay in fp32 to that type."""
    for flag in _PRECISION_FLAGS.get(weak.precision, ()):
        configuration.set_flag(flag, True)
    prefers = settings.prefer_precision_constraints or settings.strict_types
    # Without one of the two, TensorRT takes a layer's precision as no more than a hint.
    if settings.obey_precision_constraints or (weak.fp32_nodes and not prefers):
        configuration.set_flag("obey_precision_constraints", True)
    elif prefers:
        configuration.set_flag("prefer_precision_constraints", True)
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        if layer.name in weak.fp32_nodes:
            _keep_in_fp32(sdk, layer)


def _keep_in_fp32(sdk: Sdk, layer: Any) -> None:
    """Constrain a layer to fp32, unless it gives another type, such as indices."""
    fp32 = sdk.api.DataType.FLOAT
    outputs = range(layer.num_outputs)
    if all(layer.get_output(index).dtype == fp32 for index in outputs):
        layer.precision = fp32
        for index in outputs:
            layer.set_output_type(index, fp32)


def cache_calibrator(sdk: Sdk, table: Table) -> Any:
    """Return a calibrator that has no data, and only hands TensorRT the table."""
    algorithm = (table.header or "").rpartition("-")[2]
    if algorithm not in _CALIBRATORS:
        algorithm = "EntropyCalibration2"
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
