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
from modelgym_cli.rewriting.quantization import QuantizationScheme, needed_scales, quantizable_layers


@dataclass(frozen=True)
class Coverage:
    """Counted over the tensors that a build would quantize, not over the table's entries."""

    needed: int
    covered: int
    missing: tuple[str, ...]
    unusable: tuple[str, ...]
    """Their scale is zero, infinite or beyond fp16, so they stay in float."""


@dataclass(frozen=True)
class TableInfo:
    kind: ClassVar[Literal["table"]] = "table"
    path: Path
    table: Table
    coverage: Coverage | None

    def to_json(self) -> dict[str, Any]:
        coverage = self.coverage and asdict(self.coverage)
        return {"kind": self.kind, "path": str(self.path), **asdict(self.table), "coverage": coverage}


def inspect_table(path: Path, model: StrPath | None) -> TableInfo:
    table = read_table(path)
    return TableInfo(path, table, None if model is None else _coverage(table, model))


def _coverage(table: Table, path: StrPath) -> Coverage:
    model = load_model(path).model
    normalize(model)
    widen_inside(model)
    needed = needed_scales(quantizable_layers(model), table.scales)
    missing = tuple(name for name, scale in needed.items() if scale is None)
    scheme = QuantizationScheme(INT8, SdkCapabilities())
    unusable = tuple(name for name, scale in needed.items() if scale is not None and not scheme.usable(scale))
    return Coverage(len(needed), len(needed) - len(missing) - len(unusable), missing, unusable)
