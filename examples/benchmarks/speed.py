"""Times mgym's engines against stock ones and torch.compile on this GPU, in one run.

    python examples/benchmarks/speed.py WORK_FOLDER [MODEL...]

Weights are seeded. Each route is built and checked by `verify` in a process of its own. Once all
are ready they are timed one at a time, taking turns. All the models together keep 16 cores busy for
five minutes; name fewer on a smaller machine.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import numpy as np
import routes
from routes import BATCHES, MODELS, SEQUENCE, feed

from modelgym_cli import Engine, diagnose, verify
from modelgym_cli.api.bench.measuring import end_to_end
from modelgym_cli.graph.source import Source

EVERY_MODEL = ("stock fp16", "mgym fp16", "mgym pin")
# A number ends a route that is made for that batch alone.
FIXED, COMPILED = ([f"{route} {batch}" for batch in BATCHES] for route in ("stock fixed", "torch.compile"))
MORE = {"bert": ("stock fp32", *FIXED, "mgym int8", "mgym fp8", *COMPILED), "vit": tuple(COMPILED)}
ROUNDS = 3
SENTENCES = 512
# What the process of one route holds between calls.
held = {}


def export_kind(route: str) -> str:
    return "mgym" if not route.startswith("stock") else "fp32" if route == "stock fp32" else "fp16"


def build(work: Path, model: str, route: str) -> None:
    source, words = work / f"{model}-{export_kind(route)}.onnx", route.split()
    fixed = int(words[-1]) if words[-1].isdigit() else None
    held["feeds"] = {batch: feed(model, batch) for batch in ([fixed] if fixed else BATCHES)}
    held["path"] = work / f"{model}-{'-'.join(words)}.engine"
    if words[0] == "stock":
        routes.build_stock(source, held["path"], model, fixed)
    elif words[0] == "mgym":
        routes.build_mgym(source, held["path"], model, words[1])


def load(work: Path, model: str, route: str) -> str:
    source, feeds = work / f"{model}-mgym.onnx", held["feeds"]
    if route in COMPILED:
        from modelgym_cli.export.torch_timing import TorchRunner

        held["runner"], outcome = TorchRunner(None, Source.open(source), 0, compiled=True), "-"
    else:
        result = verify(source, held["path"], data=list(feeds.values()))
        held["runner"], outcome = Engine(held["path"]), "passed" if result.passed else "FAILED"
        types = {spec.name: spec.dtype for spec in held["runner"].inputs}
        feeds |= {batch: {name: each[name].astype(types[name]) for name in each} for batch, each in feeds.items()}
    for each in feeds.values():
        held["runner"].gpu_times(each, 3)
    if model == "bert" and route in EVERY_MODEL[:2]:
        held["ways"] = ragged_ways(route)
        for run in [*held["ways"].values()] * 3:
            run()
    return outcome


def gpu_times(batch: int) -> list[float]:
    return held["runner"].gpu_times(held["feeds"][batch], 35)[5:] if batch in held["feeds"] else []


def ragged_ways(route: str) -> dict:
    """Ways to get through sentences of mixed length, from NumPy to NumPy."""
    lengths = np.random.default_rng(0).lognormal(np.log(26), 0.55, SENTENCES).round().clip(4, SEQUENCE)
    whole = feed("bert", SENTENCES) | {"attention_mask": (np.arange(SEQUENCE) < lengths[:, None]).astype(np.int64)}
    batches = [{name: array[at : at + 32] for name, array in whole.items()} for at in range(0, SENTENCES, 32)]
    engine = Engine(held["path"], cuda_graphs=32)
    if route == "mgym fp16":
        return {
            f"run_ragged, all {SENTENCES} at once (mean {lengths.mean():.0f} tokens)": lambda: engine.run_ragged(whole),
            "run_ragged, 32 at a time": lambda: [engine.run_ragged(each) for each in batches],
        }
    cut = [{name: a[:, : each["attention_mask"].sum(1).max()] for name, a in each.items()} for each in batches]
    return {
        f"stock fp16 padded to {SEQUENCE}": lambda: [engine.run(each) for each in batches],
        "stock fp16 padded to each batch's longest": lambda: [engine.run(each) for each in cut],
    }


def ragged_figures() -> str:
    times = {name: end_to_end(lambda _, run=run: run(), [{}], 10).median for name, run in held["ways"].items()}
    return "\n".join(f"{name}: {1000 * SENTENCES / time:,.0f} sentences a second" for name, time in times.items())


def runtime_figures() -> str:
    engine, one = held["runner"], held["feeds"][1]
    gpu, ours = statistics.median(engine.gpu_times(one, 200)), end_to_end(engine.run, [one], 500).median
    loads = []
    for cache in (False, True):
        start = time.perf_counter()
        with Engine(held["path"], runtime_cache=cache) as again:
            again.run(one)
            loads.append(time.perf_counter() - start)
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(diagnose().sdk["name"] == "rtx"))
    from polygraphy.backend.trt import EngineFromBytes, TrtRunner

    with TrtRunner(EngineFromBytes(held["path"].read_bytes())) as peer:
        theirs = end_to_end(peer.infer, [one], 500).median
    return (
        f"Batch 1 from NumPy: GPU {gpu:.3f} ms, Engine.run {ours:.3f} ms, Polygraphy's runner {theirs:.3f} ms.\n"
        f"Load and first run: {loads[0]:.1f} s with no runtime cache, {loads[1]:.1f} s with one."
    )


def prepare(work: Path, model: str, route: str, exports: dict) -> str:
    exports[model, export_kind(route)].wait()
    build(work, model, route)
    exports[model, "mgym"].wait()
    outcome = load(work, model, route)
    print(f"{time.strftime('%X')} {model}, {route} is ready", file=sys.stderr, flush=True)
    return outcome


def export(work: Path, model: str, kind: str, done) -> None:
    try:
        routes.export(work, model, kind)
    finally:
        done.set()


def main(work: Path, models: list[str], patience: float) -> int:
    spawn = multiprocessing.get_context("spawn")
    keys = [(model, route) for model in models for route in EVERY_MODEL + MORE.get(model, ())]
    manager = spawn.Manager()
    exports = {(model, export_kind(route)): manager.Event() for model, route in keys}
    for (model, kind), done in exports.items():
        spawn.Process(target=export, args=(work, model, kind, done)).start()
    workers = {key: ProcessPoolExecutor(1, spawn) for key in keys}
    processes = {key: worker.submit(os.getpid) for key, worker in workers.items()}
    jobs = {key: worker.submit(prepare, work, *key, exports) for key, worker in workers.items()}
    wait(jobs.values(), patience)
    for key in (key for key in keys if not jobs[key].done()):
        os.kill(processes[key].result(), signal.SIGKILL)
    outcomes = {
        key: f"ERROR {job.exception()!r:.300}" if job.exception() else job.result() for key, job in jobs.items()
    }
    times = {(key, batch): [] for key in keys for batch in BATCHES}
    # Routes take turns, so that a drifting clock treats them alike.
    for batch in BATCHES * ROUNDS:
        for key in keys:
            if not jobs[key].exception():
                times[key, batch] += workers[key].submit(gpu_times, batch).result()
    median = {place: statistics.median(values) for place, values in times.items() if values}
    machine = diagnose()
    print(machine.gpu, *(machine.sdk or {}).values(), "\nMedian GPU milliseconds, and speed relative to stock fp16.\n")
    print("| Model | Route | MiB | " + " | ".join(f"Batch {batch}" for batch in BATCHES) + " | verify |")
    for model, route in keys:
        path = work / f"{model}-{route.replace(' ', '-')}.engine"
        pairs = [(median.get(((model, route), b)), median.get(((model, "stock fp16"), b), 0)) for b in BATCHES]
        cells = " | ".join(f"{own:.3f} ({stock / own:.2f}x)" if own else "-" for own, stock in pairs)
        size = f"{path.stat().st_size / 2**20:.0f}" if path.exists() else "-"
        print(f"| {model} | {route} | {size} | {cells} | {outcomes[model, route]} |", flush=True)
    if outcomes.get(("bert", "mgym fp16")) == "passed":
        for route in (route for route in EVERY_MODEL[:2] if outcomes["bert", route] == "passed"):
            print(workers["bert", route].submit(ragged_figures).result(), flush=True)
        print(workers["bert", "mgym fp16"].submit(runtime_figures).result(), flush=True)
    return int(any(outcome not in ("passed", "-") for outcome in outcomes.values()))


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("work", type=Path, help="a folder for the models and engines")
    arguments.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; all by default")
    arguments.add_argument("--patience", type=float, default=3600, help="seconds after which a route is given up")
    given = arguments.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    os.environ.update(MGYM_CACHE=str(given.work / "kernels"), OMP_NUM_THREADS="2")
    sys.exit(main(given.work, given.models or list(MODELS), given.patience))
