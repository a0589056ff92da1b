"""Times `mgym make` with nothing changed, against `mgym inspect` on one of its files.

    python examples/benchmarks/unchanged.py TINY.onnx FOLDER [--targets 20 200]

Each model is a copy of the file, in two precisions, with a check. The copies share their builds, so setting up is
quick, but each target's files and results are still looked at on their own.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path


def mgym(*words):
    """Run a command, and return its JSON document, its seconds and its CPU seconds."""
    before, start = os.times(), time.perf_counter()
    command = [sys.executable, "-m", "modelgym_cli", *map(str, words), "--json", "--quiet"]
    document = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return document, time.perf_counter() - start, cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    project = arguments.folder / "mgym.toml"
    for count in arguments.targets:
        text = '[defaults]\nprecision = ["fp16", "fp32"]\nverify = true\n'
        for index in range(count // 2):
            shutil.copy(arguments.model, arguments.folder / f"{index}.onnx")
            text += f'[models.m{index}]\nsource = "{index}.onnx"\n'
        project.write_text(text)
        make = ("make", "-f", project, "--no-engine")
        mgym(*make)
        ratios = []
        for _ in range(arguments.runs):
            (result, seconds, cpu), (_, peer_seconds, peer_cpu) = mgym(*make), mgym("inspect", arguments.model)
            assert {target["status"] for target in result["targets"]} == {"unchanged"}
            ratios.append((seconds / peer_seconds, cpu / peer_cpu))
        wall, cpu = map(statistics.median, zip(*ratios, strict=True))
        print(f"{count} targets  {wall:.1f} times inspect, and {cpu:.1f} times its CPU time")


if __name__ == "__main__":
    main()
