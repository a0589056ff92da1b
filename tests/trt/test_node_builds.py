"""ONNX's backend node tests, built by plain TensorRT and by mgym."""

import signal
from dataclasses import replace

import onnx
import pytest

from tests.support.graphs import normal, write
from tests.support.node_builds import BUILT, PRECISIONS, Worker, build_with_mgym, built, cases_in, sweep
from tests.support.node_cases import Case

# These build and do not count: bf16's rounding moves some of their uint8 outputs by one step.
OFF_BY_ONE = {"fp16": set(), "bf16": {f"test_qlinearmatmul_{rank}D_uint8_float32" for rank in (2, 3)}}


@pytest.mark.slow
def test_mgym_builds_all_that_plain_tensorrt_does_and_40_more(tmp_path):
    outcomes = sweep(cases_in(tmp_path), tmp_path)
    plain = built(outcomes["plain"])
    assert len(plain) > 500, "too few cases were built"
    for precision in PRECISIONS:
        ours = outcomes[precision]
        assert not {name: ours[name] for name in plain - built(ours)}
        assert {name for name, each in ours.items() if each.startswith(("wrong", "fault"))} <= OFF_BY_ONE[precision]
        assert len(built(ours) - plain) >= 40


def absolute_value():
    x = normal(8)
    model = onnx.load(write("m.onnx", "g (float[8] x) => (float[8] y) { y = Abs(x) }"))
    return Case(name="abs", model=model, feed={"x": x}, expected=[abs(x)])


def test_a_build_counts_only_if_it_has_the_expected_outputs(tmp_path):
    case = absolute_value()
    assert build_with_mgym(case, "fp16", tmp_path) == BUILT
    assert build_with_mgym(replace(case, expected=[case.feed["x"]]), "fp16", tmp_path).startswith("wrong")


class Crash:
    """Ends the process that unpickles it."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


@pytest.mark.slow
def test_a_crash_costs_only_its_own_case(tmp_path):
    worker = Worker(tmp_path)
    assert worker.attempt(Crash(), "plain") == "crashed"
    assert worker.attempt(absolute_value(), "plain") == BUILT
    worker.close()
