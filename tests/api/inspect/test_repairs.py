"""What `inspect` says of the nodes that TensorRT cannot take."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from modelgym_cli import inspect_file
from modelgym_cli.api.inspect.unsupported import may_need_repair
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.repairs import repair_source
from modelgym_cli.trt.sdk import load_sdk
from tests.support import graphs
from tests.support.foreign import foreign_graphs

GRAPHS = foreign_graphs()


@pytest.mark.parametrize("name", GRAPHS)
def test_it_foretells_each_node_that_a_build_repairs(name):
    GRAPHS[name]("m.onnx")
    repaired = repair_source(Source.open("m.onnx"), load_sdk().capabilities.repairs, None, check=False)
    replaced = {node for report in repaired.reports for node in report.nodes} & repaired.operators.keys()
    foretold = inspect_file("m.onnx").unsupported_nodes
    assert replaced <= {node.name for node in foretold}
    assert all(node.repaired for node in foretold)


def test_a_file_that_build_refuses_is_still_described():
    graphs.write("m.onnx", "g (float[2] x) => (float[2] y) { p = custom.Plugin(x) y = Add(p) }")
    [node] = inspect_file("m.onnx").unsupported_nodes
    assert (node.name, node.repaired) == ("node_p", False)
    assert "not valid" in node.reason


def test_a_file_with_no_such_node_is_read_without_the_onnx_package():
    script = """if True:
        import sys
        from modelgym_cli import inspect_file
        assert all(inspect_file(path).unsupported_nodes == () for path in sys.argv[1:])
        assert not {"onnx", "onnx_ir"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script, graphs.encoder("e.onnx"), graphs.convnet("c.onnx")], check=True)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y, places = TopK(x, few)", False),
        ("y, places = TopK(x, many)", True),
        ("k = Shape(x) y, places = TopK(x, k)", True),
        ("q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero)", False),
        ("q = QuantizeLinear(x, scale, zero) t = Transpose(q) y = DequantizeLinear(t, scale, zero)", True),
        ("u = Cast<to = 2>(x) y = Cast<to = 1>(u)", True),
    ],
)
def test_the_rules_are_loaded_only_for_a_form_that_may_need_them(nodes, expected):
    constants = {"few": graphs.i64([300]), "many": graphs.i64([5000]), "scale": graphs.f32(1), "zero": np.int8(0)}
    path = graphs.write("m.onnx", f"g (float[n] x) => (float[m] y) {{ {nodes} }}", **constants)
    assert may_need_repair(onnx.load(path)) == expected
