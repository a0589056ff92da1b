"""Counts the backend node tests of ONNX that plain TensorRT builds, and those that mgym builds.

    python -m tests.support.node_builds FOLDER

Every input but the first is made a constant, as weights and settings are in a real model. A build of mgym's counts
only if the graph that TensorRT was given has the test's expected outputs on the CPU, so the few tests that draw random
numbers are left out. FOLDER keeps each outcome, and a second run repeats only mgym's failures.
"""

import argparse
import fnmatch
import functools
import json
import logging
import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from modelgym_cli import MgymError, TensorRTBuilder
from modelgym_cli.api.build.refusals.inquiry import LIMIT_VARIABLE
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.randomness import random_nodes
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.feeds import cast_feed
from modelgym_cli.trt.log import sdk_logger, transcript
from modelgym_cli.trt.sdk import load_sdk
from tests.support.node_cases import Outcome, judge_graph, node_cases

PRECISIONS = ("fp16", "bf16")
BUILT = "built"
_SECONDS_FOR_A_BUILD = 120


def with_constants(case):
    """The case with every tensor input but the first made an initializer."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feed = dict(case.feed)
    for value in list(model.graph.input)[1:]:
        if isinstance(feed[value.name], np.ndarray):
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(value.name), value.name))
            model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    return replace(case, model=model, feed=feed)


def all_cases():
    return [with_constants(case) for case in node_cases()]


def is_repeatable(case):
    """Whether the case has one right result. One that draws random numbers has not."""
    return not random_nodes(ir.from_proto(case.model))


@functools.cache
def _plain_builder():
    """One builder serves a whole process, which also keeps TensorRT's kernel library loaded for mgym's builds."""
    sdk = load_sdk()
    with transcript():
        return sdk, sdk.api.Builder(sdk_logger(sdk))


def build_plainly(case):
    """Parse and build the file as it is, as trtexec does. Return BUILT, or why not."""
    sdk, builder = _plain_builder()
    with transcript() as log:
        network = builder.create_network(1 << int(sdk.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = sdk.api.OnnxParser(network, sdk_logger(sdk))
        if not parser.parse(case.model.SerializeToString()):
            return f"refused: {parser.get_error(0).desc()}"
        if builder.build_serialized_network(network, builder.create_builder_config()) is None:
            return f"refused: {log.first_error()}"
    return BUILT


def build_with_mgym(case, precision, folder):
    """Build the file, and check the graph that TensorRT was given. Return BUILT, or why it does not count."""
    _plain_builder()
    source, given = folder / "case.onnx", folder / "given.onnx"
    onnx.save(case.model, source)
    try:
        TensorRTBuilder(precision).build(source, save_onnx=given)
    except MgymError as error:
        return f"refused: {error.message}"
    result = judge_graph(case, Source.open(source), Source.open(given).model, precision, fallback=_run_in_python)
    if result.outcome == Outcome.RIGHT:
        return BUILT
    return f"{'unchecked' if result.outcome == Outcome.NO_REFERENCE else 'wrong'}: {result.detail}"


def _run_in_python(model, feed):
    """Run a graph for which ONNX Runtime has no kernels on ONNX's own reference implementation."""
    return ReferenceEvaluator(ir.to_proto(model)).run(None, cast_feed(feed, read_signature(model).inputs))


def _attempt(case, route, folder):
    logging.disable()
    # Explaining each refusal would take far longer than all the builds.
    os.environ[LIMIT_VARIABLE] = "0"
    # The alarm ends this process, since a build that hangs cannot be interrupted.
    signal.alarm(_SECONDS_FOR_A_BUILD)
    try:
        return build_plainly(case) if route == "plain" else build_with_mgym(case, route, folder)
    except Exception as error:
        return f"fault: {error!r}"
    finally:
        signal.alarm(0)


class Worker:
    """Builds in one long-lived process, and starts another when TensorRT crashes it."""

    def __init__(self, folder):
        self._folder = folder
        self._pool = None

    def attempt(self, case, route):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_attempt, case, route, self._folder).result()
        except BrokenProcessPool:
            self.close()
            return "crashed"

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def sweep(cases, folder, routes=("plain", *PRECISIONS), retry=True):
    """Return each route's outcomes by the case's name. With `retry`, mgym's recorded failures are built again."""
    outcomes = {}
    for route in routes:
        work = folder / route
        work.mkdir(parents=True, exist_ok=True)
        record = work / "outcomes.jsonl"
        record.touch()
        known = dict(map(json.loads, record.read_text().splitlines()))
        worker = Worker(work)
        with record.open("a", buffering=1) as file:
            for case in cases:
                if case.name not in known or (retry and route != "plain" and known[case.name] != BUILT):
                    known[case.name] = worker.attempt(case, route)
                    print(json.dumps([case.name, known[case.name]]), file=file)
        worker.close()
        outcomes[route] = {case.name: known[case.name] for case in cases}
    return outcomes


def built(outcomes):
    return {name for name, outcome in outcomes.items() if outcome == BUILT}


def cases_in(folder):
    """ONNX takes many seconds to make its cases, so they are kept too."""
    path = folder / f"cases-{onnx.__version__}.pickle"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(all_cases()))
    return list(filter(is_repeatable, pickle.loads(path.read_bytes())))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="Where outcomes are kept. Use a new one for another SDK.")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="The names of the tests to build.")
    parser.add_argument("--precision", nargs="*", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--resume", action="store_true", help="Do not build recorded failures again.")
    args = parser.parse_args()
    cases = [case for case in cases_in(args.folder) if any(fnmatch.fnmatch(case.name, glob) for glob in args.only)]
    print(f"{load_sdk()}, onnx {onnx.__version__}: {len(cases)} tests")
    outcomes = sweep(cases, args.folder, ("plain", *args.precision), retry=not args.resume)
    plain = built(outcomes["plain"])
    print(f"plain TensorRT builds {len(plain)}")
    for precision in args.precision:
        ours = built(outcomes[precision])
        print(f"mgym builds {len(ours)} in {precision}: {len(ours - plain)} more, and {len(plain - ours)} fewer")
        for name in sorted(plain - ours):
            print(f"  {name}: {outcomes[precision][name]}")


if __name__ == "__main__":
    main()
