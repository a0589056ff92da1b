import pytest

from tests.support.foreign.fused import write_fused
from tests.support.graphs import normal
from tests.support.releases import skip_on_old_onnx_runtime
from tests.support.repairs import assert_declined, assert_repaired


def conv(attributes, inputs="x, w, b"):
    text = f"""g (float[n, 4, h, h] x) => (float[n, 4, h, h] y) {{
        y = ms.FusedConv<pads = [2, 2, 2, 2], dilations = [2, 2], group = 2 {attributes}>({inputs})
    }}"""
    return write_fused("m.onnx", text, 11, w=normal(4, 2, 3, 3), b=normal(4))


@pytest.mark.parametrize("inputs", ["x, w", "x, w, b, x"])
@pytest.mark.parametrize(
    "attributes",
    [
        "",
        *(f', activation = "{name}"' for name in ("Relu", "Sigmoid", "Tanh", "HardSwish")),
        ', activation = "LeakyRelu", activation_params = [0.3]',
        ', activation = "Clip", activation_params = [-1.0, 2.0]',
        ', activation = "HardSigmoid", activation_params = [0.1, 0.4]',
    ],
)
def test_it_equals_the_source(attributes, inputs):
    skip_on_old_onnx_runtime("HardSwish" in attributes)
    if "HardSwish" in attributes:
        attributes += f", activation_params = [{1 / 6}, 0.5]"
    assert_repaired(conv(attributes, inputs), "fused-conv", "com.microsoft::FusedConv", x=normal(2, 4, 5, 5))


@pytest.mark.parametrize(("activation", "reason"), [("Cos", "its activation is Cos"), ("Clip", "its Clip has no min")])
def test_it_declines_an_activation_that_it_cannot_write(activation, reason):
    assert_declined(conv(f', activation = "{activation}"'), "fused-conv", reason)
