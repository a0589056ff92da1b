import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import Engine, InputError, TensorRTBuilder, UnavailableError, verify
from modelgym_cli.trt.sdk import load_sdk
from tests.support import graphs
from tests.support.attention_graphs import PLAIN, transformer
from tests.support.graphs import i64, normal, relative_l2, run_exact

pytestmark = pytest.mark.gpu


@pytest.fixture
def mlp_engine():
    with Engine(TensorRTBuilder().build(graphs.mlp("m.onnx"))) as engine:
        yield engine


def test_replayed_graphs_see_new_inputs_and_new_shapes(mlp_engine):
    results = []
    for seed, batch in enumerate([2, 2, 2, 32, 32, 32, 1, 2, 2]):
        x = normal(batch, 64, seed=seed)
        results.append((mlp_engine.run({"x": x})["logits"], run_exact("m.onnx", x=x)["logits"]))
    assert mlp_engine._pool.contexts[((2, 64),)].graph is not None
    # Compared last, to show that a later run does not write over an earlier result.
    assert max(relative_l2(*pair) for pair in results) < 5e-3


def test_shapes_that_come_back_keep_their_graphs_up_to_the_bound():
    with Engine(TensorRTBuilder().build(graphs.mlp("m.onnx")), cuda_graphs=3) as engine:
        for batches, with_graphs in (([1, 2, 3] * 4, 3), ([4, 5, 6, 7] * 3, 0), ([1, 2] * 3, 2)):
            for seed, batch in enumerate(batches):
                x = normal(batch, 64, seed=seed)
                assert relative_l2(engine.run({"x": x})["logits"], run_exact("m.onnx", x=x)["logits"]) < 5e-3
            contexts = engine._pool.contexts.values()
            assert len(contexts) == 3
            assert sum(context.graph is not None for context in contexts) >= with_graphs


@pytest.mark.real_gpu
def test_device_tensors_go_in_and_out_without_a_copy(mlp_engine):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    x, into = torch.empty(4, 64, device="cuda"), torch.empty(4, 10, device="cuda")
    for seed in range(4):
        x.copy_(torch.from_numpy(normal(4, 64, seed=seed)))
        assert mlp_engine.run_on_device({"x": x}, {"logits": into})["logits"] is into
        assert relative_l2(into.cpu().numpy(), run_exact("m.onnx", x=x.cpu().numpy())["logits"]) < 5e-3
    assert mlp_engine._pool.contexts[((4, 64),)].graph is not None
    made = mlp_engine.run_on_device({"x": x})["logits"]
    shared, address = torch.from_dlpack(made), made.address
    np.testing.assert_array_equal(mlp_engine.run({"x": x.cpu().numpy()})["logits"], into.cpu().numpy())
    for inputs, outputs, message in [
        (x.half(), None, "float16 on the GPU"),
        (x.T.contiguous().T, None, "not contiguous"),
        (x[:, :63].contiguous(), None, "The model takes"),
        (x, {"logits": into[:3]}, "must be float32 4x10"),
        (x, {"logits": into.cpu()}, "not on GPU"),
    ]:
        with pytest.raises(InputError, match=message):
            mlp_engine.run_on_device({"x": inputs}, outputs)
    del made
    mlp_engine.close()
    assert shared.data_ptr() == address
    assert torch.equal(shared, into)


def test_the_runtime_cache_is_written_and_a_damaged_one_is_replaced():
    if not load_sdk().compiles_at_load:
        pytest.skip("only TensorRT-RTX has a runtime cache")
    built, x, results = TensorRTBuilder().build(graphs.mlp("m.onnx")), normal(2, 64), []
    for damage in (False, True, False):
        with Engine(built, runtime_cache="kernels") as engine:
            results.append(engine.run({"x": x})["logits"])
        (file,) = Path("kernels").iterdir()
        assert file.stat().st_size > 1000
        if damage:
            file.write_bytes(file.read_bytes()[:500])
    assert all(np.array_equal(results[0], each) for each in results)


@pytest.mark.real_gpu
def test_more_memory_than_the_gpu_has_is_refused_and_the_engine_goes_on(mlp_engine):
    with mlp_engine._device.current(), pytest.raises(UnavailableError, match="out of memory"):
        mlp_engine._device.allocate(2 * mlp_engine._device.gpu.memory_bytes)
    assert mlp_engine.run({"x": normal(1, 64)})["logits"].shape == (1, 10)


def test_threads_share_an_engine(mlp_engine):
    inputs = [normal(1 + seed % 2, 64, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: mlp_engine.run({"x": x})["logits"], inputs))
    assert all(relative_l2(y, run_exact("m.onnx", x=x)["logits"]) < 5e-3 for x, y in zip(inputs, outputs, strict=True))


def test_inputs_are_checked(mlp_engine):
    for inputs, message in [
        ({"x": normal(33, 64)}, "allowed range 1x64 to 32x64"),
        ({"x": normal(1, 63)}, "The model takes"),
        ({"y": normal(1, 64)}, "no input 'y'"),
        ({"x": np.full((1, 64), 0.1)}, "would change if cast"),
    ]:
        with pytest.raises(InputError, match=message):
            mlp_engine.run(inputs)
    assert min(mlp_engine.gpu_times({"x": normal(1, 64)}, runs=3)) > 0
    mlp_engine.close()
    with pytest.raises(InputError, match="closed"):
        mlp_engine.run({"x": normal(1, 64)})


def test_inputs_that_disagree_on_a_shared_axis_are_refused():
    with Engine(TensorRTBuilder().build(graphs.encoder("m.onnx"))) as engine:
        with pytest.raises(InputError, match="cannot take"):
            engine.run({"input_ids": i64([[1] * 8]), "attention_mask": i64([[1] * 7])})
        ones = np.ones((2, 8), np.int32)
        assert engine.run({"input_ids": ones, "attention_mask": ones})["hidden"].shape == (2, 8, 64)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "bf16_fp16"])
@pytest.mark.parametrize("make", [graphs.encoder, graphs.convnet])
def test_right_engines_pass_and_one_from_other_weights_fails(mgym, make, precision):
    mgym("build", make("m.onnx"), "--precision", precision)
    result = mgym("verify", "m.onnx", "m.engine", "--json").json
    assert (result["passed"], result["engine_ran"]) == (True, True)
    assert mgym("verify", make("other.onnx", seed=7), "m.engine", "--json", code=1).json["blame"] == ["engine"]


@pytest.mark.real_gpu
@pytest.mark.parametrize(("precision", "fused"), [("fp16", 2), ("fp32", 0)])
def test_inspect_tells_what_fused_and_what_is_fp32(mgym, precision, fused):
    mgym("build", transformer("m.onnx", 0, width=128, heads=2, **PLAIN), "--precision", precision)
    found = mgym("inspect", "m.engine", "--layers", "--json").json
    assert (found["verdicts"]["attention_fused"], found["verdicts"]["attention_blocks"]) == (fused, 2)
    assert bool(found["verdicts"]["fp32_layers"]) == (precision == "fp32")
    assert any("node_up0" in layer["nodes"] for layer in found["layers"])
    assert f"{fused} of 2 blocks" in mgym("inspect", "m.engine", "--layers").stdout


def test_bench_times_an_engine_and_its_layers(mgym):
    mgym("build", graphs.mlp("m.onnx"))
    timings = mgym("bench", "m.onnx", "--batch-sizes", "1,8", "--runs", 20, "--layers", "--json").json["timings"]
    assert [(each["backend"], each["batch"]) for each in timings] == [("trt", 1), ("trt", 8), ("onnx", 1), ("onnx", 8)]
    assert all(each["gpu"]["median"] > 0 and each["layers"] for each in timings[:2])
    assert "allowed range" in mgym("bench", "m.onnx", "--batch-sizes", "33", code=2).stderr


def test_an_engine_without_its_manifest(mgym):
    built = mgym("build", graphs.encoder("m.onnx"), "--json").json
    Path("m.engine.json").unlink()
    assert mgym("inspect", "m.engine", "--json").json["profiles"] == built["profiles"]
    assert verify("m.onnx", "m.engine").passed
    front = b'{"task": "detect"}'.ljust(264)
    Path("yolo.engine").write_bytes(len(front).to_bytes(4, "little") + front + Path("m.engine").read_bytes())
    assert mgym("inspect", "yolo.engine", "--json").json["prefix"] == {"task": "detect"}
    assert verify("m.onnx", "yolo.engine").engine_ran
    Path("m.engine").write_bytes(Path("m.engine").read_bytes()[:5000])
    assert "cut short" in mgym("verify", "m.onnx", "m.engine", code=2).stderr


@pytest.mark.real_gpu
def test_running_needs_no_torch_and_exits_cleanly_unclosed():
    TensorRTBuilder().build(graphs.mlp("m.onnx"))
    script = """import sys; sys.modules["torch"] = None
import numpy, modelgym_cli
engine = modelgym_cli.Engine("m.engine")
print(engine.run({"x": numpy.ones((3, 64), "float32")})["logits"].shape)"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "(3, 10)\n", "")


@pytest.mark.parametrize("kind", graphs.ENCODERS)
def test_encoders_build_pass_and_then_lose_their_source(mgym, kind):
    make, flags = graphs.ENCODERS[kind]
    result = mgym("build", make("m.onnx"), *flags.split(), "--verify", "--delete-onnx", "--json").json
    assert (result["verify"]["passed"], result["verify"]["engine_ran"]) == (True, True)
    assert not Path("m.onnx").exists()
    Path("m.engine.json").unlink()
    assert mgym("inspect", "m.engine", "--json").json["profiles"] == result["profiles"]


def test_a_failed_check_keeps_the_source(mgym):
    mgym("build", graphs.encoder("m.onnx", gains={0: 5e4}), "--verify", "--delete-onnx", code=1)
    assert Path("m.onnx").exists()


def test_a_plan_in_memory_and_the_narrowest_profile():
    plan = TensorRTBuilder(pins=[{"batch": 4}]).build_plan(graphs.mlp("m.onnx"))
    with Engine(plan) as engine:
        for batch, profiles in ((4, [1]), (5, [1, 0])):
            x = normal(batch, 64)
            assert relative_l2(engine.run({"x": x})["logits"], run_exact("m.onnx", x=x)["logits"]) < 5e-3
            assert [context.profile for context in engine._pool.contexts.values()] == profiles
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_an_output_whose_shape_depends_on_the_data():
    if "NonZero" in load_sdk().unbuildable_operators:
        pytest.skip("this SDK cannot build data-dependent shapes")
    graphs.write("m.onnx", "g (float[6] x) => (int64[1, n] y) { y = NonZero(x) }")
    with Engine(TensorRTBuilder().build("m.onnx")) as engine:
        for x in ([0, 1, 0, 0, 2, 0], [0] * 6, [3] * 6):
            np.testing.assert_array_equal(engine.run({"x": graphs.f32(x)})["y"], np.nonzero(x))
    assert verify("m.onnx").passed


@pytest.mark.parametrize("flags", ["--int8", "--precision fp8", "--int8 --weights-only"])
@pytest.mark.parametrize("make", [graphs.encoder, graphs.convnet])
def test_8_bit_engines_pass(mgym, make, flags):
    graphs.write_samples("d.npz", make("m.onnx"))
    data = [] if "weights" in flags else ["--calib-data", "d.npz"]
    assert mgym("build", "m.onnx", *flags.split(), *data, "--verify", "--json").json["verify"]["engine_ran"]


@pytest.mark.real_gpu
def test_polygraphy_loads_and_runs_an_engine():
    engine = TensorRTBuilder().build(graphs.mlp("m.onnx"))
    script = """import numpy, sys
from polygraphy.backend.trt import EngineFromBytes, TrtRunner
with TrtRunner(EngineFromBytes(open("m.engine", "rb").read())) as runner:
    numpy.save("y.npy", runner.infer({"x": numpy.ones((2, 64), "float32")})["logits"])"""
    environment = {**os.environ, "POLYGRAPHY_USE_TENSORRT_RTX": str(int(engine.manifest.sdk["name"] == "rtx"))}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert relative_l2(np.load("y.npy"), run_exact("m.onnx", x=np.ones((2, 64), np.float32))["logits"]) < 5e-3
