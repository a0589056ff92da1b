"""What `inspect` says of the nodes that TensorRT cannot take."""

import subprocess
import sys

import pytest

from modelgym_cli import inspect_file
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
