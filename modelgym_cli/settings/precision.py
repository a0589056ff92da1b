"""The precision settings, declared once for the CLI, the Python API and the manifest."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelgym_cli.compat.python import Self, StrEnum
from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.settings.data import DataOptions, DataSource, data_files
from modelgym_cli.settings.flags import flag_name, flags_for


class _Choice(StrEnum):
    """An enum that ignores letter case, and lists its choices when given a wrong one."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        spelling = str(value).lower().replace("-", "_")
        for member in cls:
            if member.value.replace("_", "") == spelling.replace("_", ""):
                return member
        what = "precision" if cls is Precision else "calibration method"
        raise InputError(f"'{value}' is not a {what}.", choices_hint(spelling, map(str, cls), "The choices are"))


class Precision(_Choice):
    """The number format that an engine computes in. NONE keeps the types that the graph has."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    BF16_FP16 = "bf16_fp16"
    INT8 = "int8"
    FP8 = "fp8"
    NONE = "none"

    @property
    def is_quantized(self) -> bool:
        """Whether this is an 8-bit format, which needs scales."""
        return self in (Precision.INT8, Precision.FP8)


class CalibrationMethod(_Choice):
    """How the values that a tensor takes on the calibration data become its range."""

    MINMAX = "minmax"
    PERCENTILE = "percentile"
    ENTROPY = "entropy"
    MSE = "mse"


@dataclass(frozen=True)
class PrecisionSettings:
    """The precision of a build, and how the graph is rewritten to it."""

    precision: Precision = Precision.FP16
    """The number format. Its name, such as 'int8', is accepted too."""
    calib_data: DataSource | None = None
    """Samples on which to measure how large each tensor gets."""
    keep_fp32: tuple[str, ...] = ()
    """The nodes to leave in fp32, as globs over node names and operator types."""
    tf32: bool = True
    """Let fp32 MatMul and Conv layers use TF32, which is faster and less exact."""
    calib_table: str | os.PathLike[str] | None = None
    """A file of activation ranges for INT8 or FP8."""
    weights_only: bool = False
    """Quantize the weights, and leave activations in float."""
    calib_method: CalibrationMethod | None = None
    """How `calib_data` becomes ranges. None means MSE for INT8 and min-max for FP8."""
    data_options: DataOptions = field(default_factory=DataOptions)
    """How `calib_data` is read."""
    optimize: bool = True
    """Apply the speed rewrites."""
    fitted_gelu: bool | None = None
    """Compute GELU by a faster form that is within 2.6e-5 of it. None leaves the choice to the SDK's default."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "precision", Precision(self.precision))
        if self.calib_method:
            object.__setattr__(self, "calib_method", CalibrationMethod(self.calib_method))
        globs = [self.keep_fp32] if isinstance(self.keep_fp32, str) else self.keep_fp32
        object.__setattr__(self, "keep_fp32", tuple(globs))
        self._check_quantization_settings()

    def _check_quantization_settings(self) -> None:
        given = [flag_name(name) for name in ("calib_table", "weights_only", "calib_method") if getattr(self, name)]
        if given and not self.precision.is_quantized:
            raise InputError(f"{given[0]} has no use at {self.precision}.", "Add --precision int8 or --precision fp8.")
        if len(given) > 1:
            raise InputError(f"{given[0]} and {given[1]} cannot both apply.", "Give one of them.")
        if self.calib_method and self.calib_data is None:
            raise InputError("--calib-method has no samples to work on.", "Add --calib-data.")

    @property
    def has_ranges(self) -> bool:
        """Whether a quantized build of a float graph has the ranges that it needs."""
        return self.weights_only or self.calib_table is not None or self.calib_data is not None

    @property
    def files(self) -> list[Path]:
        """The input files that these settings name."""
        return data_files(self.calib_table) + data_files(self.calib_data)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Read the settings that a manifest records.

        The table and the data are left out, since the manifest holds what was taken from them.

        Args:
            record: A manifest's `settings`.
        """
        required = {key: record[key] for key in ("precision", "keep_fp32", "tf32", "weights_only", "optimize")}
        return cls(**required, fitted_gelu=record.get("fitted_gelu"))

    def to_json(self) -> dict[str, Any]:
        """Return the settings as a manifest records them."""
        data = _path_text(self.calib_data)
        if data is None and self.calib_data is not None:
            data = "a Python iterable"
        return {
            "precision": self.precision.value,
            "calib_data": data,
            "calib_table": _path_text(self.calib_table),
            "calib_method": self.calib_method.value if self.calib_method else None,
            "weights_only": self.weights_only,
            "keep_fp32": list(self.keep_fp32),
            "tf32": self.tf32,
            "optimize": self.optimize,
            "fitted_gelu": self.fitted_gelu,
        }

    def to_flags(self, *, absolute_paths: bool = True) -> list[str]:
        """Return the flags that give these settings. Data that is a Python iterable has no flag.

        Args:
            absolute_paths: Spell the table's and the data's paths so that they work from any folder.
        """
        options = self.data_options
        values = {
            "precision": self.precision,
            "calib_table": _path_text(self.calib_table, absolute=absolute_paths),
            "calib_data": _path_text(self.calib_data, absolute=absolute_paths),
            "calib_method": self.calib_method,
            "column": options.column,
            "processor": options.processor,
            "mean": ",".join(map(str, options.mean or ())),
            "std": ",".join(map(str, options.std or ())),
            "keep_fp32": self.keep_fp32,
            "weights_only": self.weights_only,
            "no_tf32": not self.tf32,
            "no_optimize": not self.optimize,
            "fitted_gelu": self.fitted_gelu,
            "no_fitted_gelu": self.fitted_gelu is False,
        }
        return flags_for({name: value for name, value in values.items() if value})


def _path_text(source: DataSource | None, *, absolute: bool = False) -> str | None:
    """Return the source's path, or None if it is not a path."""
    if not isinstance(source, str | os.PathLike):
        return None
    return str(Path(source).absolute()) if absolute and os.fspath(source) != "-" else os.fspath(source)
