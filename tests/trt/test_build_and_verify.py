"""Small models built into engines, which are then run and verified."""

from pathlib import Path

import pytest

from tests.support import graphs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "bf16_fp16"])
@pytest.mark.parametrize("make", [graphs.encoder, graphs.convnet])
def test_right_engines_pass_and_one_from_other_weights_fails(mgym, make, precision):
    mgym("build", make("m.onnx"), "--precision", precision)
    result = mgym("verify", "m.onnx", "m.engine", "--json").json
    assert result["passed"]
    assert result["engine_ran"]
    assert mgym("verify", make("other.onnx", seed=7), "m.engine", "--json", code=1).json["blame"] == ["engine"]


@pytest.mark.parametrize("kind", graphs.ENCODERS)
def test_encoders_build_pass_and_then_lose_their_source(mgym, kind):
    make, flags = graphs.ENCODERS[kind]
    result = mgym("build", make("m.onnx"), *flags.split(), "--verify", "--delete-onnx", "--json").json
    assert result["verify"]["passed"]
    assert result["verify"]["engine_ran"]
    assert not Path("m.onnx").exists()
    Path("m.engine.json").unlink()
    assert mgym("inspect", "m.engine", "--json").json["profiles"] == result["profiles"]


def test_a_failed_check_keeps_the_source(mgym):
    mgym("build", graphs.encoder("m.onnx", gains={0: 5e4}), "--verify", "--delete-onnx", code=1)
    assert Path("m.onnx").exists()


@pytest.mark.parametrize("flags", ["--int8", "--precision fp8", "--int8 --weights-only"])
@pytest.mark.parametrize("make", [graphs.encoder, graphs.convnet])
def test_8_bit_engines_pass(mgym, make, flags):
    graphs.write_samples("d.npz", make("m.onnx"))
    data = [] if "weights" in flags else ["--calib-data", "d.npz"]
    assert mgym("build", "m.onnx", *flags.split(), *data, "--verify", "--json").json["verify"]["engine_ran"]
