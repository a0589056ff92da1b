"""Describes a calibration table, and how much of a model it covers."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from modelgym_cli.files.inputs import StrPath
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.formats.tables.reading import read_table
from modelgym_cli.formats.tables.table import Table
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.precision.qdq import INT8
from modelgym_cli.graph.precision.retype import widen_inside
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.repair.registry import repair
from modelgym_cli.rewriting.quantization import QuantizationScheme, needed_scales, quantizable_layers
from modelgym_cli.trt.sdk import ANY_SDK


@dataclass(frozen=True)
class Coverage:
    """How much of a model a table covers, counted over the tensors that a build would quantize."""

    needed: int
    """How many tensors need a scale."""
    covered: int
    """How many of them have a usable one."""
    missing: tuple[str, ...]
    """The tensors that have no scale in the table."""
    unusable: tuple[str, ...]
    """The tensors whose scale is zero, infinite or beyond fp16, so that they stay in float."""


@dataclass(frozen=True)
class TableInfo:
    """What `inspect_file` finds in a calibration table."""

    kind: ClassVar[Literal["table"]] = "table"
    """Which kind of file was inspected."""
    path: Path
    """The table's file."""
    table: Table
    """Its content."""
    coverage: Coverage | None
    """How much of the model it covers, if one was given."""

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        coverage = asdict(self.coverage) if self.coverage else None
        return {"kind": self.kind, "path": str(self.path), **asdict(self.table), "coverage": coverage}


def inspect_table(path: Path, model: StrPath | None) -> TableInfo:
    """Read a table, and measure its coverage if a model is given."""
    table = read_table(path)
    coverage = None if model is None else _coverage(table, model)
    return TableInfo(path, table, coverage)


def _coverage(table: Table, path: StrPath) -> Coverage:
    model = load_model(path).model
    normalize(model)
    repair(model, ANY_SDK.repairs)
    widen_inside(model)
    needed = needed_scales(quantizable_layers(model), table.scales)
    missing = tuple(name for name, scale in needed.items() if scale is None)
    scheme = QuantizationScheme(INT8, SdkCapabilities())
    unusable = tuple(name for name, scale in needed.items() if scale is not None and not scheme.usable_amax(scale))
    covered = len(needed) - len(missing) - len(unusable)
    return Coverage(needed=len(needed), covered=covered, missing=missing, unusable=unusable)
