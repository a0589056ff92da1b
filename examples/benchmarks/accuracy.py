"""Measures how close an 8-bit graph stays to fp32, on samples that it was not calibrated on. No GPU is used.

    python examples/benchmarks/accuracy.py MODEL.onnx CALIBRATION_DATA TEST_DATA [int8|fp8] [table]

`table` goes through `calibrate` and `--calib-table` in place of `--calib-data`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from modelgym_cli import DataOptions, PrecisionSettings, ShapeSettings, calibrate
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.pipeline import rewrite
from modelgym_cli.tensors.resolving import resolve_profiles


def first_output(runner: CpuModel, feeds: list[dict[str, np.ndarray]]) -> np.ndarray:
    """Return the model's first output, with a row for each sample."""
    name = runner.outputs[0].name
    return np.concatenate([runner.run(feed)[name] for feed in feeds])


def main(model: str, calibration_data: str, test_data: str, precision: str = "int8", route: str = "data") -> None:
    """Quantize the model, and print how well it agrees with the original."""
    original = Source.open(model)
    profile = resolve_profiles(original.signature, ShapeSettings())[0]
    quantized = original.clone()
    with tempfile.TemporaryDirectory() as folder:
        if route == "table":
            table = Path(folder, "table")
            calibrate(model, calibration_data, table)
            settings = PrecisionSettings(precision, calib_table=table)
        else:
            settings = PrecisionSettings(precision, calib_data=calibration_data)
        report, _ = rewrite(quantized, settings, profile=profile)

    feeds = list(original.reader(DataOptions(), profile).read(test_data))
    expected = first_output(CpuModel.exact(original.model), feeds)
    actual = first_output(CpuModel.rounded(quantized.model), feeds)
    cosines = (expected * actual).sum(1) / np.linalg.norm(expected, axis=1) / np.linalg.norm(actual, axis=1)
    agreement = (expected.argmax(1) == actual.argmax(1)).mean()
    share = report.quantization.share
    print(f"{len(cosines)} samples, {share:.1%} in 8 bits: mean cosine {cosines.mean():.4f}, top-1 {agreement:.1%}")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
