"""Measures the CPU time and peak memory of mgym's graph conversion and of NVIDIA Model Optimizer's, in one run.

    python examples/benchmarks/conversion.py bert.onnx --peer-python VENV/bin/python

VENV needs `pip install 'nvidia-modelopt[onnx]'`. Without --peer-python, only mgym is measured. Each conversion is a
process of its own, from reading the model to writing the result, imports included. No GPU is used.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.data.synthetic import generate
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.repair.normalize import normalize

# mgym's graph passes with no TensorRT build after them. Its arguments are MODEL OUTPUT PRECISION [CALIBRATION_DATA].
CONVERT_SCRIPT = """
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
PEER = "Model Optimizer"
SEQUENCE = 128

Command = list[object]


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The time and memory that one process took."""

    seconds: float
    peak_mib: float


def measure(command: Command) -> Cost:
    """Run a command, and return its CPU time and peak memory. If it fails, exit with the end of its output."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode()[-3000:])
    return Cost(seconds=usage.ru_utime + usage.ru_stime, peak_mib=usage.ru_maxrss / 1024)


def write_samples(model: Path, path: Path, count: int, seed: int) -> Path:
    """Save generated, padded texts for the model as an .npz file."""
    signature = read_signature(load_model(model).model)
    shapes = {spec.name: (count, SEQUENCE) for spec in signature.inputs}
    np.savez(path, **generate(signature, shapes, np.random.default_rng(seed)))
    return path


def commands(model: Path, output: Path, precision: str, peer_python: str | None) -> dict[str, Command]:
    """Return the conversions to measure, by name. Calibration samples are written beside `output`."""
    mgym = [sys.executable, "-c", CONVERT_SCRIPT, model, output, precision]
    files = ["--onnx_path", model, "--output_path", output]
    if precision == "fp16":
        peer = [peer_python, "-m", "modelopt.onnx.autocast", *files, "--keep_io_types"]
        ours = {"mgym": mgym}
    else:
        few = write_samples(model, output.with_name("32.npz"), 32, seed=0)
        many = write_samples(model, output.with_name("320.npz"), 320, seed=0)
        shapes = ",".join(f"{name}:1x{SEQUENCE}" for name in np.load(few))
        peer = [peer_python, "-m", "modelopt.onnx.quantization", *files]
        peer += ["--calibration_method", "max", "--calibration_eps", "cpu"]
        peer += ["--calibration_shapes", shapes, "--calibration_data_path", few]
        ours = {"mgym": [*mgym, few], "mgym, 320 samples": [*mgym, many]}
    return {PEER: peer, **ours} if peer_python else ours


def relative_error(source: Path, converted: Path, feed: dict[str, np.ndarray]) -> float:
    """Return the relative L2 error over all outputs and samples, with the converted graph's rounding simulated."""
    model = load_model(converted).model
    normalize(model)
    exact = CpuModel.exact(load_model(source).model).run(feed)
    rounded = CpuModel.rounded(model).run(feed)
    expected = np.concatenate([exact[name].ravel() for name in exact])
    actual = np.concatenate([rounded[name].ravel() for name in exact])
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def print_row(name: str, cost: Cost, peer: Cost | None, error: float) -> None:
    """Print one conversion's figures, with their ratios to the peer's if that was measured."""
    time_ratio = f"{cost.seconds / peer.seconds:.2f}" if peer else "-"
    memory_ratio = f"{cost.peak_mib / peer.peak_mib:.2f}" if peer else "-"
    print(f"{name:20}{cost.seconds:8.1f}{time_ratio:>7}{cost.peak_mib:10.0f}{memory_ratio:>7}{error:15.1e}")


def main() -> None:
    """Measure each conversion, check its result on other samples, and print a table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a text model from `mgym export`")
    parser.add_argument("--peer-python", help="a Python that has Model Optimizer")
    parser.add_argument("--precision", choices=["fp16", "int8"], default="fp16")
    arguments = parser.parse_args()
    model = arguments.model.resolve()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        output = work / "converted.onnx"
        held_out = write_samples(model, work / "held-out.npz", 32, seed=1)
        # All are measured before any is checked: a child's peak memory starts from its parent's.
        costs = {}
        for name, command in commands(model, output, arguments.precision, arguments.peer_python).items():
            costs[name] = measure(command)
            output.rename(work / f"{name}.onnx")
        print(f"{'':20}{'CPU s':>8}{'ratio':>7}{'peak MiB':>10}{'ratio':>7}{'relative L2':>15}")
        for name, cost in costs.items():
            error = relative_error(model, work / f"{name}.onnx", dict(np.load(held_out)))
            print_row(name, cost, costs.get(PEER), error)


if __name__ == "__main__":
    main()
