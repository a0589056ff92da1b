import onnx
import pytest

from tests.support.graphs import normal
from tests.support.quantized import in_blocks
from tests.support.releases import skip_on_old_onnx_runtime
from tests.support.repairs import assert_declined, assert_repaired


@pytest.mark.parametrize(
    "options", [{"is_symmetric": True}, {"is_symmetric": False}, {"bits": 8}, {"bits": 2}, {"accuracy_level": 4}]
)
def test_the_unpacked_weight_is_the_files(options):
    skip_on_old_onnx_runtime("bits" in options)
    assert_repaired(in_blocks("q.onnx", **options), "block-weights", "com.microsoft::MatMulNBits", x=normal(3, 72))


def test_an_index_of_blocks_is_declined():
    model = onnx.load(in_blocks("q.onnx", is_symmetric=False))
    model.graph.input.append(onnx.helper.make_tensor_value_info("index", onnx.TensorProto.INT32, [72]))
    model.graph.node[0].input.append("index")
    onnx.save(model, "q.onnx")
    assert_declined("q.onnx", "block-weights", "by an index")
