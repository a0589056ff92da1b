"""Times `mgym run` from a text file to a .npy file against sentence-transformers in fp16, and measures its memory.

    python examples/benchmarks/answers.py MODEL_FOLDER MODEL.onnx TEXTS.txt --prepare-only
    python examples/benchmarks/answers.py MODEL_FOLDER MODEL.onnx TEXTS.txt

The first command builds a packed and a default engine, and compiles their kernels. The second reuses them. Every
route cuts texts at --seq-len, and its load time includes one small run. With --no-engine, ONNX Runtime stands for the
engines and sentence-transformers runs in fp32 on the CPU.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import modelgym_cli

MGYM = [sys.executable, "-m", "modelgym_cli"]
PEER = "sentence-transformers"
PEER_BATCH_SIZES = (64, 128, 256, 512, 1024)
# Large runs need few calls from Python, which leaves the GIL to the threads that read and tokenize.
BUILD_FLAGS = {
    "packed": ["--pack", "--max-batch=256", "--pin=batch=32", "--pin=batch=128", "--pin=batch=256"],
    "default": [],
}
SLICE_LINES = 4096
MIN_COSINE = 0.999
MAX_MEMORY_GROWTH = 1.1


@dataclass
class Timing:
    route: str
    vectors: Path
    load_seconds: float
    seconds: float


def read_texts(path: Path) -> list[str]:
    """Return the lines that mgym takes for samples."""
    with path.open(encoding="utf-8") as file:
        return [text for text in map(str.strip, file) if text]


def write_texts(path: Path, texts: list[str], count: int) -> Path:
    """Write `count` lines, going through the texts as often as that takes."""
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{text}\n" for text in itertools.islice(itertools.cycle(texts), count))
    return path


def build_engines(onnx: Path, work: Path, seq_len: int) -> dict[str, Path]:
    """Build the engines side by side, except those that are there already."""
    engines = {route: work / f"{onnx.stem}-{route}-{seq_len}.engine" for route in BUILD_FLAGS}
    builds = [
        subprocess.Popen(
            [*MGYM, "build", onnx, "-o", engine, f"--seq-len={seq_len}", "-q", *BUILD_FLAGS[route]],
            stdout=subprocess.DEVNULL,
        )
        for route, engine in engines.items()
        if not engine.exists()
    ]
    exit_codes = [build.wait() for build in builds]
    if any(exit_codes):
        sys.exit("An engine could not be built.")
    return engines


def run_command(model: Path, texts: Path, seq_len: int) -> tuple[dict, float]:
    """Return what `mgym run --json` prints, and its peak memory in MiB."""
    vectors = texts.with_name("scratch.npy")
    command = [*MGYM, "run", model, "--data", texts, "-o", vectors, f"--seq-len={seq_len}", "--json", "-q"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        document = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("mgym run failed.")
    vectors.unlink()
    return json.loads(document), usage.ru_maxrss / 1024


def measure_memory(model: Path, files: list[Path], seq_len: int) -> bool:
    """Print the command's memory and its rate from a cold start, and return whether the memory stayed level."""
    print("| mgym run, lines | Peak MiB | Load s | Texts a second, with no warm-up |")
    peaks = []
    for file in files:
        result, peak = run_command(model, file, seq_len)
        peaks.append(peak)
        print(f"| {result['samples']:,} | {peak:,.0f} | {result['load_seconds']:.1f} | ", end="")
        print(f"{result['samples_per_second']:,.0f} |", flush=True)
    print(f"Ten times the lines take {peaks[1] / peaks[0]:.3f} times the memory.\n")
    return peaks[1] <= MAX_MEMORY_GROWTH * peaks[0]


def time_mgym(route: str, model: Path, texts: Path, small: Path, seq_len: int) -> Timing:
    vectors = small.with_name(f"{route}.npy")
    began = time.perf_counter()
    with modelgym_cli.Pipeline(model, max_tokens=seq_len) as pipeline:
        modelgym_cli.run(pipeline, small, vectors)
        loaded = time.perf_counter()
        modelgym_cli.run(pipeline, texts, vectors)
        return Timing(f"mgym, {route}", vectors, loaded - began, time.perf_counter() - loaded)


def time_peer(folder: Path, texts: Path, small: Path, seq_len: int, on_gpu: bool) -> Timing:
    began = time.perf_counter()
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cuda" if on_gpu else "cpu")
    model.max_seq_length = seq_len
    if on_gpu:
        model.half()
    trial = read_texts(small)[:SLICE_LINES]
    model.encode(trial, batch_size=PEER_BATCH_SIZES[-1])
    load_seconds = time.perf_counter() - began

    def trial_seconds(batch_size: int) -> float:
        start = time.perf_counter()
        model.encode(trial, batch_size=batch_size)
        return time.perf_counter() - start

    best = min(PEER_BATCH_SIZES, key=trial_seconds)
    vectors = small.with_name("peer.npy")
    began = time.perf_counter()
    np.save(vectors, model.encode(read_texts(texts), batch_size=best))
    return Timing(f"{PEER}, batch {best}", vectors, load_seconds, time.perf_counter() - began)


def lowest_cosine(ours: Path, theirs: Path) -> float:
    """Return the cosine between the two vectors of the text on which two files agree least."""
    first, second = (np.load(path).astype(np.float32, copy=False) for path in (ours, theirs))
    dots = [np.einsum("ij,ij->i", *pair) for pair in ((first, second), (first, first), (second, second))]
    return float((dots[0] / np.sqrt(dots[1] * dots[2])).min())


def print_table(peer: Timing, ours: list[Timing], lines: int) -> bool:
    """Print a line for each route, and return whether all gave the peer's vectors."""
    print(f"| {lines:,} lines to .npy | Load s | Run s | Texts a second | Against the peer | Lowest cosine |")
    cosines = []
    for timing in (peer, *ours):
        cosines.append(lowest_cosine(timing.vectors, peer.vectors))
        rate = f"{lines / timing.seconds:,.0f} | {peer.seconds / timing.seconds:.1f}x"
        print(f"| {timing.route} | {timing.load_seconds:.1f} | {timing.seconds:.2f} | {rate} | {cosines[-1]:.5f} |")
    return all(cosine >= MIN_COSINE for cosine in cosines)


def main(arguments: argparse.Namespace) -> int:
    """Return 1 if the vectors differ or the memory grows."""
    work, seq_len = arguments.work, arguments.seq_len
    work.mkdir(parents=True, exist_ok=True)
    texts = read_texts(arguments.texts)
    models = {"ONNX Runtime": arguments.onnx} if arguments.no_engine else build_engines(arguments.onnx, work, seq_len)
    quarter = max(1, len(texts) // 4)
    files = [write_texts(work / f"{times}n.txt", texts, times * quarter) for times in (1, 10)]
    small = write_texts(work / "small.txt", texts, min(quarter, 3 * SLICE_LINES))
    if arguments.prepare_only:
        for model in models.values():
            run_command(model, arguments.texts, seq_len)
        print(f"Prepared {', '.join(models)}.")
        return 0
    # First, since a child's peak memory counts that of the process which started it.
    is_level = measure_memory(next(iter(models.values())), files, seq_len)
    ours = [time_mgym(route, model, arguments.texts, small, seq_len) for route, model in models.items()]
    peer = time_peer(arguments.folder, arguments.texts, small, seq_len, on_gpu=not arguments.no_engine)
    agrees = print_table(peer, ours, len(texts))
    return 0 if agrees and is_level else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a sentence-transformers model")
    parser.add_argument("onnx", type=Path, help="what `mgym export` made of it")
    parser.add_argument("texts", type=Path, help="one text a line, in UTF-8; 200,000 lines or more")
    parser.add_argument("--work", type=Path, default=Path("out/answers"), help="a folder for the engines and vectors")
    parser.add_argument("--seq-len", type=int, default=128, help="the most tokens in a text")
    parser.add_argument("--prepare-only", action="store_true", help="build and compile, and time nothing")
    parser.add_argument("--no-engine", action="store_true", help="run on the CPU")
    sys.exit(main(parser.parse_args()))
