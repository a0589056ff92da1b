"""The precision settings, declared once for the CLI, the Python API and the manifest."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.settings.data import DataOptions, DataSource, data_files


class _Choice(StrEnum):
    """Ignores letter case, and lists the choices when given a wrong one."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        spelling = str(value).lower().replace("-", "_")
        for member in cls:
            if member.value.replace("_", "") == spelling.replace("_", ""):
                return member
        what = "precision" if cls is Precision else "calibration method"
        raise InputError(f"'{value}' is not a {what}.", choices_hint(spelling, map(str, cls), "The choices are"))


class Precision(_Choice):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    BF16_FP16 = "bf16_fp16"
    INT8 = "int8"
    FP8 = "fp8"
    NONE = "none"

    @property
    def is_quantized(self) -> bool:
        return self in (Precision.INT8, Precision.FP8)


class CalibrationMethod(_Choice):
    MINMAX = "minmax"
    PERCENTILE = "percentile"
    ENTROPY = "entropy"
    MSE = "mse"


@dataclass(frozen=True)
class PrecisionSettings:
    precision: Precision = Precision.FP16
    calib_data: DataSource | None = None
    """Samples on which to measure how large each tensor gets."""
    keep_fp32: tuple[str, ...] = ()
    """Globs over node names and operator types."""
    tf32: bool = True
    calib_table: str | os.PathLike[str] | None = None
    weights_only: bool = False
    calib_method: CalibrationMethod | None = None
    """How `calib_data` becomes ranges. None means MSE for INT8 and min-max for FP8."""
    data_options: DataOptions = field(default_factory=DataOptions)
    optimize: bool = True
    """Apply the speed rewrites."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "precision", Precision(self.precision))
        object.__setattr__(self, "calib_method", self.calib_method and CalibrationMethod(self.calib_method))
        globs = (self.keep_fp32,) if isinstance(self.keep_fp32, str) else tuple(self.keep_fp32)
        object.__setattr__(self, "keep_fp32", globs)
        flags = {
            "--calib-table": self.calib_table,
            "--weights-only": self.weights_only,
            "--calib-method": self.calib_method,
        }
        given = [flag for flag, value in flags.items() if value]
        if given and not self.precision.is_quantized:
            raise InputError(f"{given[0]} has no use at {self.precision}.", "Add --precision int8 or --precision fp8.")
        if len(given) > 1:
            raise InputError(f"{given[0]} and {given[1]} cannot both apply.", "Give one of them.")
        if self.calib_method and self.calib_data is None:
            raise InputError("--calib-method has no samples to work on.", "Add --calib-data.")

    @property
    def has_ranges(self) -> bool:
        """Whether an 8-bit build of a float graph has what it needs."""
        return self.weights_only or self.calib_table is not None or self.calib_data is not None

    @property
    def files(self) -> list[Path]:
        """The input files that these settings name."""
        return data_files(self.calib_table) + data_files(self.calib_data)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Without the table and the data: a manifest holds what was taken from them."""
        return cls(**{key: record[key] for key in ("precision", "keep_fp32", "tf32", "weights_only", "optimize")})

    def to_flags(self) -> list[str]:
        options = self.data_options
        values = {
            "precision": self.precision,
            "calib-table": self.calib_table and Path(self.calib_table).absolute(),
            "calib-data": next((path.absolute() for path in data_files(self.calib_data)), None),
            "calib-method": self.calib_method,
            "column": options.column,
            "processor": options.processor,
            "mean": ",".join(map(str, options.mean or ())),
            "std": ",".join(map(str, options.std or ())),
        }
        flags = [f"--{name}={value}" for name, value in values.items() if value]
        flags += [f"--keep-fp32={glob}" for glob in self.keep_fp32]
        switches = {"--weights-only": self.weights_only, "--no-tf32": not self.tf32, "--no-optimize": not self.optimize}
        return flags + [flag for flag, given in switches.items() if given]

    def to_json(self) -> dict[str, Any]:
        data = self.calib_data
        if data is not None:
            data = os.fspath(data) if isinstance(data, str | os.PathLike) else "a Python iterable"
        return {
            "precision": self.precision.value,
            "calib_data": data,
            "calib_table": self.calib_table and os.fspath(self.calib_table),
            "calib_method": self.calib_method and self.calib_method.value,
            "weights_only": self.weights_only,
            "keep_fp32": list(self.keep_fp32),
            "tf32": self.tf32,
            "optimize": self.optimize,
        }
