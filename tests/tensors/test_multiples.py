import json

import numpy as np
import onnx
import pytest
from PIL import Image

from modelgym_cli import Engine, InputError, ShapeSettings, TensorRTBuilder
from modelgym_cli.formats.export_metadata import METADATA_KEY, ExportMetadata
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.resolving import resolve_profiles, resolve_within
from modelgym_cli.tensors.signature import AxisLimit
from tests.data.reading import read
from tests.support import graphs
from tests.support.graphs import normal

EDGE = AxisLimit(min=8, max=64, default=24, multiple=8)


def with_limits(path, **limits):
    model = onnx.load(path)
    record = ExportMetadata(source="test", axis_limits=limits).to_json()
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(record)})
    onnx.save(model, path)
    return path


def pooling():
    text = """g (float[batch, 3, height, width] x) => (float[batch, 3, h, w] y) {
        y = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(x) }"""
    return with_limits(graphs.write("m.onnx", text), height=EDGE, width=EDGE)


def test_sizes_round_within_the_limit():
    assert [EDGE.nearest(size) for size in (1, 19, 20, 99)] == [8, 16, 24, 64]
    assert [EDGE.nearest_text(size) for size in (3, 20, 65)] == ["8", "16 or 24", "64"]
    assert [size for size in range(100) if EDGE.admits(size)] == list(range(8, 65, 8))


@pytest.mark.parametrize("flags", [("--dim", "height=8:20:64"), ("--pin", "width=20"), ("--shapes", "x:1x3x16x20")])
def test_a_profile_off_the_multiple_is_refused(mgym, flags):
    assert "Use 16 or 24" in mgym("build", pooling(), *flags, code=2).stderr


def test_flags_inside_an_engines_profile_are_held_too():
    signature = Source.open(pooling()).signature
    with pytest.raises(InputError, match="16 or 24"):
        resolve_within(signature, ShapeSettings(pins=[{"height": 20}]), resolve_profiles(signature, ShapeSettings()))


def test_the_ladder_keeps_to_the_multiple():
    signature = Source.open(with_limits(graphs.encoder("m.onnx"), sequence=AxisLimit(min=12, multiple=12))).signature
    profiles = resolve_profiles(signature, ShapeSettings(pins=["auto"]))
    assert {profile["input_ids"].opt[1] for profile in profiles} == {24, 48, 120}


def test_generated_cases_keep_to_the_multiple(mgym):
    text = """g (float[batch, length] x) => (float[batch, n, 8] y) { y = Reshape(x, shape) }"""
    model = with_limits(graphs.write("m.onnx", text, shape=graphs.i64([0, -1, 8])), length=EDGE)
    # The sixth is the case between the profile's sizes, which the model would refuse at an odd length.
    assert "in 6 runs" in mgym("verify", model, "--no-engine").stdout


def test_arrays_off_the_multiple_are_refused(mgym):
    np.save("a.npy", normal(2, 3, 20, 16))
    assert "16 or 24" in mgym("verify", pooling(), "--no-engine", "--data", "a.npy", code=2).stderr
    assert "16 or 24" in mgym("run", "m.onnx", "--data", "a.npy", "-o", "out.npy", code=2).stderr


def test_images_are_resized_to_the_nearest_multiple(caplog, tmp_path):
    Image.new("RGB", (100, 60)).save("a.png")
    config = {"do_resize": True, "size": {"height": 21, "width": 35}, "image_mean": 0.5, "image_std": 0.5}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    assert read(pooling(), "a.png", processor=str(tmp_path))["x"].shape == (1, 3, 24, 32)
    assert "multiples of 8" in caplog.text


@pytest.mark.gpu
def test_an_engine_knows_its_multiples_without_a_manifest():
    with Engine(TensorRTBuilder().build(pooling()).engine.read_bytes()) as engine:
        assert engine.run({"x": normal(2, 3, 16, 40)})["y"].shape == (2, 3, 2, 5)
        for height, nearest in ((20, "16 or 24"), (72, "64")):
            with pytest.raises(InputError, match=f"pad it to {nearest}"):
                engine.run({"x": normal(2, 3, height, 40)})


@pytest.mark.gpu
def test_a_ragged_run_pads_to_the_multiple():
    model = with_limits(graphs.encoder("m.onnx"), sequence=AxisLimit(min=12, multiple=12))
    mask = (np.arange(29) < np.array([[29], [5], [13]])).astype(np.int64)
    feed = {"input_ids": mask * 7, "attention_mask": mask}
    with Engine(TensorRTBuilder(seq_len=48, max_batch=4).build(model)) as engine:
        hidden = engine.run_ragged(feed)["hidden"]
    assert graphs.relative_l2(hidden, graphs.run_exact(model, **feed)["hidden"] * mask[..., None]) < 2e-2
