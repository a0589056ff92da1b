"""Running an engine on NumPy arrays."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from modelgym_cli import Engine, InputError, TensorRTBuilder, UnavailableError, verify
from modelgym_cli.trt.sdk import load_sdk
from tests.support import graphs
from tests.support.graphs import i64, normal, relative_l2, run_exact

pytestmark = pytest.mark.gpu


def test_threads_share_an_engine(mlp_engine):
    inputs = [normal(1 + seed % 2, 64, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: mlp_engine.run({"x": x})["logits"], inputs))
    for x, y in zip(inputs, outputs, strict=True):
        assert relative_l2(y, run_exact("m.onnx", x=x)["logits"]) < 5e-3


@pytest.mark.parametrize("pins", [(), "auto"])
def test_large_and_small_inputs_arrive_whatever_their_layout(pins):
    text = "g (float[batch, 131072] x, float[batch, 1] b) => (float[batch, 131072] y) { y = Add(x, b) }"
    with Engine(TensorRTBuilder("fp32", max_batch=8, pins=pins).build(graphs.write("m.onnx", text))) as engine:
        # A row is half a MiB. Each size comes often enough to be replayed from a CUDA graph.
        for seed, rows in enumerate([8] * 4 + [1] * 4 + [7] * 4):
            x, b = normal(rows, 131072, seed=seed), normal(rows, 1, seed=seed)
            x = x[:, ::-1] if seed % 4 == 2 else x
            np.testing.assert_array_equal(engine.run({"x": x, "b": b})["y"], x + b)


def test_inputs_are_checked_and_the_engine_goes_on(mlp_engine):
    for inputs, message in [
        ({"x": normal(33, 64)}, "allowed range 1x64 to 32x64"),
        ({"x": normal(1, 63)}, "The model takes"),
        ({"y": normal(1, 64)}, "no input 'y'"),
        ({"x": np.full((1, 64), 0.1)}, "would change if cast"),
    ]:
        with pytest.raises(InputError, match=message):
            mlp_engine.run(inputs)
    assert min(mlp_engine.gpu_times({"x": normal(1, 64)}, runs=3)) > 0


def test_a_closed_engine_refuses_to_run(mlp_engine):
    mlp_engine.close()
    with pytest.raises(InputError, match="closed"):
        mlp_engine.run({"x": normal(1, 64)})


def test_inputs_that_disagree_on_a_shared_axis_are_refused():
    with Engine(TensorRTBuilder().build(graphs.encoder("m.onnx"))) as engine:
        with pytest.raises(InputError, match="cannot take"):
            engine.run({"input_ids": i64([[1] * 8]), "attention_mask": i64([[1] * 7])})
        ones = np.ones((2, 8), np.int32)
        assert engine.run({"input_ids": ones, "attention_mask": ones})["hidden"].shape == (2, 8, 64)


def test_an_output_whose_shape_depends_on_the_data():
    if "NonZero" in load_sdk().unbuildable_operators:
        pytest.skip("this SDK cannot build data-dependent shapes")
    graphs.write("m.onnx", "g (float[6] x) => (int64[1, n] y) { y = NonZero(x) }")
    with Engine(TensorRTBuilder().build("m.onnx")) as engine:
        for x in ([0, 1, 0, 0, 2, 0], [0] * 6, [3] * 6):
            np.testing.assert_array_equal(engine.run({"x": graphs.f32(x)})["y"], np.nonzero(x))
    assert verify("m.onnx").passed


@pytest.mark.real_gpu
def test_more_memory_than_the_gpu_has_is_refused_and_the_engine_goes_on(mlp_engine):
    with mlp_engine._device.current(), pytest.raises(UnavailableError, match="out of memory"):
        mlp_engine._device.allocate(2 * mlp_engine._device.gpu.memory_bytes)
    assert mlp_engine.run({"x": normal(1, 64)})["logits"].shape == (1, 10)


@pytest.mark.real_gpu
def test_running_needs_no_torch_and_exits_cleanly_unclosed():
    TensorRTBuilder().build(graphs.mlp("m.onnx"))
    script = """import sys; sys.modules["torch"] = None
import numpy, modelgym_cli
engine = modelgym_cli.Engine("m.engine")
print(engine.run({"x": numpy.ones((3, 64), "float32")})["logits"].shape)"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr == ""
    assert result.stdout == "(3, 10)\n"
    assert result.returncode == 0
