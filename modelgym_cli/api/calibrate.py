"""`calibrate`: from samples to a cache in TensorRT's own format, on the CPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.files.outputs import atomic_write, check_outputs
from modelgym_cli.formats.tables.table import Table
from modelgym_cli.graph.editing import QDQ
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.calibration.ranges import measure_table
from modelgym_cli.rewriting.quantization import quantizable_layers
from modelgym_cli.settings.data import DataOptions, DataSource, data_files
from modelgym_cli.settings.precision import CalibrationMethod
from modelgym_cli.settings.shapes import ShapeSettings


@dataclass(frozen=True)
class CalibrationResult:
    """It can stand wherever the table's path can."""

    output: Path
    table: Table
    method: CalibrationMethod
    samples: int
    left_out: dict[str, float]
    """Tensors given a scale of 0 because rounding them hurts, each with the output error that it causes."""

    def __fspath__(self) -> str:
        return str(self.output)

    def to_json(self) -> dict[str, Any]:
        return {
            "output": str(self.output),
            "method": self.method.value,
            "samples": self.samples,
            "scales": self.table.scales,
            "left_out": self.left_out,
        }


def calibrate(
    model: StrPath,
    data: DataSource,
    output: StrPath | None = None,
    *,
    method: CalibrationMethod | str = CalibrationMethod.MSE,
    samples: int | None = None,
    all_tensors: bool = False,
    data_options: DataOptions | None = None,
    shapes: ShapeSettings | None = None,
) -> CalibrationResult:
    """Measure activation ranges, and write them to `output`, by default MODEL.cache.

    A tensor that 8 bits would hurt gets a scale of 0, which keeps it in float, unless `all_tensors` is set.
    """
    method = CalibrationMethod(method)
    if samples is not None and samples < 1:
        raise InputError(f"--samples is {samples}.", "Give 1 or more.")
    source = Source.open(model)
    path = Path(model).with_suffix(".cache") if output is None else Path(output)
    check_outputs([path], [*source.files, *data_files(data)])
    feeds = source.reader(data_options or DataOptions(), shapes).read(data, samples)
    graph = source.model
    normalize(graph)
    products = quantizable_layers(graph)
    if not products or any(node.op_type in QDQ for node in graph.graph.all_nodes()):
        raise InputError(
            f"{model} is already quantized, or has no fp32 Conv, Gemm or MatMul weights.", "Calibrate the fp32 model."
        )
    table, left_out, runs = measure_table(
        graph, source.signature, feeds, products, method, skip_sensitive=not all_tensors
    )
    with atomic_write(path) as file:
        file.write(table.to_cache())
    return CalibrationResult(path, table, method, runs, left_out)
