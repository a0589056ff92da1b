"""The graphs of tests/support/foreign/, repaired and built into real engines."""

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


@pytest.mark.parametrize(
    "precision", [pytest.param(each, marks=() if each == "fp16" else pytest.mark.slow) for each in PRECISIONS]
)
@pytest.mark.parametrize("name", GRAPHS)
def test_it_builds_with_no_gpu_and_its_graph_is_right(mgym, no_gpu, name, precision):
    build_and_verify(mgym, name, precision, "--no-engine")
