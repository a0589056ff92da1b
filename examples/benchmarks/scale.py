"""How mgym's time and memory go with the size of a model. Weights are seeded.

python examples/benchmarks/scale.py inspect MODEL.onnx    against Polygraphy
python examples/benchmarks/scale.py depth WORK_FOLDER     the graph passes at 12 and 120 layers
python examples/benchmarks/scale.py large WORK_FOLDER     a 3 GB model through every command
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from conversion import MGYM as PASSES
from conversion import measure

MGYM = [sys.executable, "-m", "modelgym_cli"]
SAVE_BERT = """import sys, torch, transformers
torch.manual_seed(0)
folder, layers, width = sys.argv[1], *map(int, sys.argv[2:])
sizes = dict(hidden_size=width, num_attention_heads=width // 64, intermediate_size=4 * width)
config = transformers.BertConfig(num_hidden_layers=layers, num_labels=10, **sizes)
transformers.BertForSequenceClassification(config).save_pretrained(folder)"""


def timed(command: list[object]) -> tuple[float, float]:
    """Seconds on the clock, and peak MiB."""
    start = time.perf_counter()
    memory = measure(command)[1]
    return time.perf_counter() - start, memory


def save_bert(folder: Path, layers: int, width: int) -> None:
    subprocess.run([sys.executable, "-c", SAVE_BERT, folder, str(layers), str(width)], check=True, capture_output=True)


def inspect(model: Path) -> None:
    commands = {"mgym": [*MGYM, "inspect", model], "Polygraphy": ["polygraphy", "inspect", "model", model]}
    runs = [{name: timed(command) for name, command in commands.items()} for _ in range(7)]
    for name in commands:
        seconds, memory = (statistics.median(run[name][index] for run in runs) for index in (0, 1))
        print(f"{name:12}{seconds:6.2f} s{memory:7.0f} MiB")


def depth(work: Path) -> None:
    from modelgym_cli import PrecisionSettings
    from modelgym_cli.graph.source import Source
    from modelgym_cli.rewriting.pipeline import rewrite

    for layers in (12, 120):
        save_bert(folder := work / f"bert-{layers}", layers, 64)
        measure([*MGYM, "export", folder, "-o", folder / "model.onnx"])
        start = time.process_time()
        rewrite(Source.open(folder / "model.onnx"), PrecisionSettings())
        print(f"{layers:4} layers{time.process_time() - start:7.2f} CPU s", flush=True)


def large(work: Path) -> None:
    save_bert(work / "large", 14, 2048)
    model = work / "large.onnx"
    steps = {
        "export": [*MGYM, "export", work / "large", "-o", model],
        "inspect": [*MGYM, "inspect", model],
        "passes alone": [sys.executable, "-c", PASSES, model, work / "fp16.onnx", "fp16"],
        "build": [*MGYM, "build", model, "--max-batch", 2, "--seq-len", 32],
        "verify": [*MGYM, "verify", model],
    }
    for name, command in steps.items():
        seconds, memory = timed(command)
        size = sum(file.stat().st_size for file in work.glob("large.onnx*")) / 2**20
        print(
            f"{name:14}{seconds:6.1f} s{memory:7.0f} MiB, {memory / size:.2f} times the model's {size:.0f}", flush=True
        )


if __name__ == "__main__":
    modes = {each.__name__: each for each in (inspect, depth, large)}
    if len(sys.argv) != 3 or sys.argv[1] not in modes:
        sys.exit(__doc__)
    modes[sys.argv[1]](Path(sys.argv[2]))
