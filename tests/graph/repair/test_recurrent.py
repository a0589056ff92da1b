import numpy as np
import pytest

from modelgym_cli import TensorRTBuilder
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from tests.support.graphs import normal, rewritten, run_rounded, write
from tests.support.precision import nodes

NO_CAST = SdkCapabilities(cast_into_recurrent=False)


@pytest.fixture
def path():
    text = """g (float[2, 4, 8] x) => (float[4, 1, 2, 8] y) {
        h = MatMul(x, w) steps = Transpose<perm = [1, 0, 2]>(h) y = LSTM<hidden_size = 8>(steps, gates, recurrent) }"""
    return write("m.onnx", text, w=normal(8, 8), gates=normal(1, 32, 8), recurrent=normal(1, 32, 8, seed=1))


def test_a_recurrent_layer_that_is_kept_in_fp32_builds(path):
    assert TensorRTBuilder(keep_fp32=["LSTM"]).build(path).manifest.precision.effective == "fp16"


def test_the_workaround_changes_no_value(path):
    plain, separated = (rewritten(path, forms=forms, keep_fp32=("LSTM",))[0] for forms in (None, NO_CAST))
    assert (len(nodes(plain, "Add")), len(nodes(separated, "Add"))) == (0, 1)
    x = normal(2, 4, 8)
    np.testing.assert_array_equal(run_rounded(separated, x=x)["y"], run_rounded(plain, x=x)["y"])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_graph_of_one_type_is_left_alone(path, precision):
    assert not nodes(rewritten(path, precision, NO_CAST)[0], "Add")
