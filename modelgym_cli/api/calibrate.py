"""`calibrate`: from samples to a cache in TensorRT's own format, on the CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.files.outputs import atomic_write, check_outputs
from modelgym_cli.formats.tables.table import Table
from modelgym_cli.graph.editing import QDQ
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.quantization import calibrate_table, quantizable_layers
from modelgym_cli.rewriting.repairs import repair_source
from modelgym_cli.settings.data import DataOptions, DataSource, data_files
from modelgym_cli.settings.edits import ModelEdits
from modelgym_cli.settings.flags import check_at_least
from modelgym_cli.settings.precision import CalibrationMethod
from modelgym_cli.settings.shapes import ShapeSettings
from modelgym_cli.trt.sdk import ANY_SDK


@dataclass(frozen=True)
class CalibrationResult:
    """A finished calibration. It is accepted wherever the table's path is."""

    output: Path
    """The table's file."""
    table: Table
    """The scales that were written."""
    method: CalibrationMethod
    """How each tensor's range was chosen."""
    samples: int
    """How many samples were measured."""
    left_out: dict[str, float]
    """The tensors given a scale of 0 because rounding them hurts, each with the output error that it causes."""

    def __fspath__(self) -> str:
        return str(self.output)

    def to_json(self) -> dict[str, Any]:
        """Return what `mgym calibrate --json` prints."""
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
    cut_at: Sequence[str] = (),
    freeze: Mapping[str, Any] | None = None,
) -> CalibrationResult:
    """Measure activation ranges, and write them as a TensorRT calibration cache.

    Args:
        model: The fp32 ONNX file.
        data: Samples like those it will be given, as a path or as an iterable of arrays by input name.
        output: Where to write the table. The default is the model's path with the suffix `.cache`.
        method: 'mse', 'minmax', 'percentile' or 'entropy'.
        samples: Stop after about this many samples.
        all_tensors: Give a range even to a tensor that 8 bits would hurt. By default such a tensor gets a scale of 0,
            which keeps it in float.
        data_options: How texts, images and audio in `data` become the model's inputs.
        shapes: The sizes that texts and images are fitted to.
        cut_at: The tensors at which the build will cut the model.
        freeze: The inputs that the build will make constants, each with its value.
    """
    method = CalibrationMethod(method)
    check_at_least("samples", samples, least=1)
    source = Source.open(model).edited(ModelEdits(cut_at, freeze or {}))
    path = Path(model).with_suffix(".cache") if output is None else Path(output)
    check_outputs([path], [*source.files, *data_files(data)])
    feeds = source.reader(data_options or DataOptions(), shapes).read(data, samples)
    # The table names the tensors of the graph that a build quantizes, and the build checks its repairs.
    repair_source(source, ANY_SDK.repairs, None, check=False)
    graph = source.model
    layers = quantizable_layers(graph)
    if not layers or any(node.op_type in QDQ for node in graph.graph.all_nodes()):
        raise InputError(
            f"{model} is already quantized, or has no fp32 Conv, Gemm or MatMul weights.", "Calibrate the fp32 model."
        )
    measured = calibrate_table(graph, source.signature, feeds, layers, method, skip_sensitive=not all_tensors)
    with atomic_write(path) as file:
        file.write(measured.table.to_cache())
    return CalibrationResult(path, measured.table, method, measured.samples, measured.sensitive)
