"""What `inspect` finds in a loaded engine."""

import pytest

from tests.support.attention_graphs import PLAIN, transformer

pytestmark = pytest.mark.gpu


@pytest.mark.real_gpu
@pytest.mark.parametrize(("precision", "fused"), [("fp16", 2), ("fp32", 0)])
def test_inspect_tells_what_fused_and_what_is_fp32(mgym, precision, fused):
    mgym("build", transformer("m.onnx", 0, width=128, heads=2, **PLAIN), "--precision", precision)
    found = mgym("inspect", "m.engine", "--layers", "--json").json
    assert found["verdicts"]["attention_blocks"] == 2
    assert found["verdicts"]["attention_fused"] == fused
    assert bool(found["verdicts"]["fp32_layers"]) == (precision == "fp32")
    assert any("node_up0" in layer["nodes"] for layer in found["layers"])
    assert f"{fused} of 2 blocks" in mgym("inspect", "m.engine", "--layers").stdout
