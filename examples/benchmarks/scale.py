"""Measures how mgym's time and memory grow with the size of a model. Weights are seeded.

python examples/benchmarks/scale.py inspect MODEL.onnx    against Polygraphy
python examples/benchmarks/scale.py depth WORK_FOLDER     the graph passes at 12 and 120 layers
python examples/benchmarks/scale.py large WORK_FOLDER     a 3 GB model through every command
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from conversion import CONVERT_SCRIPT, Command, Cost, measure

MGYM = [sys.executable, "-m", "modelgym_cli"]
# It runs in a process of its own, since a child's peak memory starts from its parent's.
SAVE_BERT_SCRIPT = """
import sys, torch, transformers
folder, layers, width = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(0)
sizes = dict(hidden_size=width, num_attention_heads=width // 64, intermediate_size=4 * width)
config = transformers.BertConfig(num_hidden_layers=layers, num_labels=10, **sizes)
transformers.BertForSequenceClassification(config).save_pretrained(folder)
"""


def timed(command: Command) -> Cost:
    """Run a command, and return its wall-clock time and peak memory."""
    start = time.perf_counter()
    peak_mib = measure(command).peak_mib
    return Cost(seconds=time.perf_counter() - start, peak_mib=peak_mib)


def save_bert(folder: Path, layers: int, width: int) -> None:
    """Save a seeded BERT classifier of this size as a Hugging Face checkpoint."""
    command = [sys.executable, "-c", SAVE_BERT_SCRIPT, folder, str(layers), str(width)]
    subprocess.run(command, check=True, capture_output=True)


def inspect(model: Path, runs: int) -> None:
    """Print the median cost of showing a model's inputs and outputs. The two tools take turns."""
    commands = {"mgym": [*MGYM, "inspect", model], "Polygraphy": ["polygraphy", "inspect", "model", model]}
    costs = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            costs[name].append(timed(command))
    for name in commands:
        seconds = statistics.median(cost.seconds for cost in costs[name])
        peak_mib = statistics.median(cost.peak_mib for cost in costs[name])
        print(f"{name:12}{seconds:6.2f} s{peak_mib:7.0f} MiB")


def depth(work: Path, layer_counts: list[int]) -> None:
    """Print the CPU time of the graph passes on a narrow BERT of each depth."""
    # These are imported here so that they add nothing to the memory that the other modes measure.
    from modelgym_cli import PrecisionSettings
    from modelgym_cli.graph.source import Source
    from modelgym_cli.rewriting.pipeline import rewrite

    for layers in layer_counts:
        folder = work / f"bert-{layers}"
        save_bert(folder, layers, width=64)
        measure([*MGYM, "export", folder, "-o", folder / "model.onnx"])
        start = time.process_time()
        rewrite(Source.open(folder / "model.onnx"), PrecisionSettings())
        print(f"{layers:4} layers{time.process_time() - start:7.2f} CPU s", flush=True)


def large(work: Path, layers: int, width: int, no_engine: bool) -> None:
    """Print the cost of each command on one BERT, and its peak memory relative to the model's size."""
    save_bert(work / "large", layers, width)
    model = work / "large.onnx"
    steps = {
        "export": [*MGYM, "export", work / "large", "-o", model],
        "inspect": [*MGYM, "inspect", model],
        "passes alone": [sys.executable, "-c", CONVERT_SCRIPT, model, work / "fp16.onnx", "fp16"],
        "build": [*MGYM, "build", model, "--max-batch", 2, "--seq-len", 32],
        "verify": [*MGYM, "verify", model],
    }
    if no_engine:
        steps["verify"].append("--no-engine")
    for name, command in steps.items():
        cost = timed(command)
        model_mib = sum(file.stat().st_size for file in work.glob("large.onnx*")) / 2**20
        relative = f"{cost.peak_mib / model_mib:.2f} times the model's {model_mib:.0f}"
        print(f"{name:14}{cost.seconds:6.1f} s{cost.peak_mib:7.0f} MiB, {relative}", flush=True)


def main() -> None:
    """Run the mode that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(required=True)

    mode = modes.add_parser("inspect")
    mode.set_defaults(run=inspect)
    mode.add_argument("model", type=Path)
    mode.add_argument("--runs", type=int, default=7)

    mode = modes.add_parser("depth")
    mode.set_defaults(run=depth)
    mode.add_argument("work", type=Path)
    mode.add_argument("--layers", dest="layer_counts", metavar="N", type=int, nargs="+", default=[12, 120])

    mode = modes.add_parser("large")
    mode.set_defaults(run=large)
    mode.add_argument("work", type=Path)
    mode.add_argument("--layers", type=int, default=14)
    mode.add_argument("--width", type=int, default=2048, help="a multiple of 64")
    mode.add_argument("--no-engine", action="store_true", help="verify the graph alone, which needs no GPU")

    arguments = vars(parser.parse_args())
    run = arguments.pop("run")
    run(**arguments)


if __name__ == "__main__":
    main()
