"""The graphs of tests/support/foreign/, repaired and built into real engines."""

import itertools

import pytest

from tests.support.foreign import foreign_graphs

GRAPHS = foreign_graphs()
PRECISIONS = ["fp32", "fp16", "bf16"]


def build_and_verify(mgym, name, precision, *verify_flags):
    flags = GRAPHS[name]("m.onnx") or []
    mgym("build", "m.onnx", "--precision", precision, *(flags.split() if isinstance(flags, str) else flags))
    result = mgym("verify", "m.onnx", "m.engine", "--json", *verify_flags).json
    assert result["passed"]
    return result


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", GRAPHS)
def test_the_engine_is_right(mgym, name, precision):
    assert build_and_verify(mgym, name, precision)["engine_ran"]


def builds():
    """Every graph in every precision. The default run takes only the first graph of each module, in fp16."""
    firsts = {name.partition("-")[0]: name for name in reversed(GRAPHS)}.values()
    for name, precision in itertools.product(GRAPHS, PRECISIONS):
        is_quick = name in firsts and precision == "fp16"
        yield pytest.param(name, precision, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "precision"), list(builds()))
def test_it_builds_with_no_gpu_and_its_graph_is_right(mgym, no_gpu, name, precision):
    build_and_verify(mgym, name, precision, "--no-engine")
