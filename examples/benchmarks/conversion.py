"""CPU time and peak memory of mgym's graph conversion against NVIDIA Model Optimizer's, in one run.

    python examples/benchmarks/conversion.py bert.onnx --peer-python VENV/bin/python

VENV needs `pip install 'nvidia-modelopt[onnx]'`. Each conversion is a process of its own, from
reading the model to writing the result, imports included. No GPU is used.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.data.synthetic import generate
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.repair.normalize import normalize

MGYM = """
import pathlib, sys
from modelgym_cli import PrecisionSettings
from modelgym_cli.graph.io.saving import save_model
from modelgym_cli.rewriting.pipeline import rewrite
from modelgym_cli.graph.source import Source
model, output, precision, *data = sys.argv[1:]
source = Source.open(model)
rewrite(source, PrecisionSettings(precision, *data))
save_model(source.model, pathlib.Path(output))
"""
SEQUENCE = 128


def measure(command: list[object]) -> tuple[float, float]:
    """CPU seconds and peak MiB."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode()[-3000:])
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def write_samples(model: Path, path: Path, count: int, seed: int) -> Path:
    signature = read_signature(load_model(model).model)
    shapes = {spec.name: (count, SEQUENCE) for spec in signature.inputs}
    np.savez(path, **generate(signature, shapes, np.random.default_rng(seed)))
    return path


def routes(model: Path, peer: str, work: Path, precision: str) -> dict[str, list[object]]:
    output = work / "converted.onnx"
    mgym = [sys.executable, "-c", MGYM, model, output, precision]
    if precision == "fp16":
        autocast = [peer, "-m", "modelopt.onnx.autocast", "--onnx_path", model, "--output_path", output]
        return {"Model Optimizer": [*autocast, "--keep_io_types"], "mgym": mgym}
    few, many = (write_samples(model, work / f"{count}.npz", count, seed=0) for count in (32, 320))
    quantize = [peer, "-m", "modelopt.onnx.quantization", "--onnx_path", model, "--output_path", output]
    shapes = ",".join(f"{name}:1x{SEQUENCE}" for name in np.load(few))
    options = ["--calibration_method", "max", "--calibration_eps", "cpu", "--calibration_shapes", shapes]
    return {
        "Model Optimizer": [*quantize, *options, "--calibration_data_path", few],
        "mgym": [*mgym, few],
        "mgym, 320 samples": [*mgym, many],
    }


def relative_error(source: Path, converted: Path, feed: dict[str, np.ndarray]) -> float:
    """Over all outputs and samples, with the converted graph's rounding simulated."""
    model = load_model(converted).model
    normalize(model)
    runs = CpuModel.exact(load_model(source).model).run(feed), CpuModel.rounded(model).run(feed)
    expected, actual = (np.concatenate([run[name].ravel() for name in runs[0]]) for run in runs)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a text model from `mgym export`")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--precision", choices=["fp16", "int8"], default="fp16")
    arguments = parser.parse_args()
    model = arguments.model.resolve()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        held_out = write_samples(model, work / "held-out.npz", 32, seed=1)
        # All are measured before any is checked: a child's peak memory starts from its parent's.
        results = {}
        for name, command in routes(model, arguments.peer_python, work, arguments.precision).items():
            results[name] = measure(command)
            (work / "converted.onnx").rename(work / f"{name}.onnx")
        peer_seconds, peer_memory = results["Model Optimizer"]
        print(f"{'':20}{'CPU s':>8}{'ratio':>7}{'peak MiB':>10}{'ratio':>7}{'relative L2':>15}")
        for name, (seconds, memory) in results.items():
            error = relative_error(model, work / f"{name}.onnx", dict(np.load(held_out)))
            time_part = f"{seconds:8.1f}{seconds / peer_seconds:7.2f}"
            print(f"{name:20}{time_part}{memory:10.0f}{memory / peer_memory:7.2f}{error:15.1e}")


if __name__ == "__main__":
    main()
