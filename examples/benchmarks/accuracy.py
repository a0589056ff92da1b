"""How close an 8-bit graph stays to fp32, on samples that it was not calibrated on. No GPU is used.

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
from modelgym_cli.tensors.profiles import resolve_profiles


def main(model: str, calibration: str, test: str, precision: str = "int8", route: str = "data") -> None:
    source = Source.open(model)
    profile = resolve_profiles(source.signature, ShapeSettings())[0]
    with tempfile.TemporaryDirectory() as folder:
        settings = PrecisionSettings(precision, calib_data=calibration)
        if route == "table":
            calibrate(model, calibration, table := Path(folder, "table"))
            settings = PrecisionSettings(precision, calib_table=table)
        share = rewrite(source, settings, profile=profile)[0].quantization.share
    feeds = list(Source.open(model).reader(DataOptions(), profile).read(test))
    runners = CpuModel.exact(Source.open(model).model), CpuModel.rounded(source.model)
    expected, actual = (np.concatenate([next(iter(each.run(feed).values())) for feed in feeds]) for each in runners)
    cosines = (expected * actual).sum(1) / np.linalg.norm(expected, axis=1) / np.linalg.norm(actual, axis=1)
    agreement = (expected.argmax(1) == actual.argmax(1)).mean()
    print(f"{len(cosines)} samples, {share:.1%} in 8 bits: mean cosine {cosines.mean():.4f}, top-1 {agreement:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
