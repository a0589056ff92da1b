import numpy as np
import pytest

from modelgym_cli import InputError, ShapeSettings
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.resolving import resolve_profiles
from tests.support.arrays import assert_close
from tests.support.foreign.quant import flat_stft, old_group_normalization, question_marks
from tests.support.graphs import i64, normal, run_exact, write


def normalized(path):
    model = Source.open(path).model
    normalize(model)
    return model


@pytest.mark.parametrize("name", ["?", "??", "-1", "None", "unk", "Dynamic", "*", " "])
def test_a_name_that_is_none_does_not_tie_two_axes(name):
    path = question_marks("m.onnx", name)
    assert Source.open(path).signature.inputs[0].shape == (None, 3, None, None)
    shape = normalized(path).graph.inputs[0].shape
    assert [shape[axis].value for axis in (0, 2, 3)] == [None] * 3


def test_flags_may_still_call_those_axes_what_the_file_does():
    signature = Source.open(question_marks("m.onnx", "?")).signature
    general, pinned = resolve_profiles(signature, ShapeSettings(dims={"?": (32, 64, 96)}, pins=[{"?": 48}]))
    assert general["x"].max == (32, 3, 96, 96)
    assert pinned["x"].max[2:] == (48, 48)


def test_a_real_name_does():
    assert normalized(question_marks("m.onnx", "side")).graph.inputs[0].shape[2:] == ("side", "side")


@pytest.mark.parametrize(("save", "shape"), [(flat_stft, (3, 256)), (old_group_normalization, (3, 6, 4, 5))])
def test_the_valid_form_gives_what_onnx_runtime_makes_of_the_file(save, shape):
    path, x = save("m.onnx"), normal(*shape)
    actual = CpuModel.exact(normalized(path)).run({"x": x})
    assert_close(actual["y"], run_exact(path, x=x)["y"], atol=1e-5)


def test_an_old_group_normalization_with_a_scale_for_each_channel():
    x = normal(3, 6, 4, 5)
    groups = x.reshape(3, 2, -1)
    normed = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + 0.1)
    expected = normed.reshape(x.shape) * normal(6, 1, 1) + normal(6, 1, 1, seed=1)
    actual = CpuModel.exact(normalized(old_group_normalization("m.onnx", scales=6))).run({"x": x})
    np.testing.assert_allclose(actual["y"], expected, atol=1e-5)


def test_a_waveform_gets_no_default_length():
    def signature(stride):
        text = f"""g (float[batch, sequence] x) => (float[batch, 4, frames] y) {{
            mono = Unsqueeze(x, one)
            y = Conv<strides = [{stride}]>(mono, w)
        }}"""
        return Source.open(write("m.onnx", text, one=i64([1]), w=normal(4, 1, 16))).signature

    with pytest.raises(InputError, match="--dim sequence=MIN:OPT:MAX"):
        resolve_profiles(signature(stride=8), ShapeSettings())
    assert resolve_profiles(signature(stride=8), ShapeSettings(seq_len=576))[0]["x"].max[1] == 576
    assert resolve_profiles(signature(stride=1), ShapeSettings())[0]["x"].max[1] == 128


def test_a_pad_with_int32_axes():
    text = """g (float[2, 3] x) => (float[2, 6] y) { y = Pad(x, pads, "", axes) }"""
    model = Source.open(write("m.onnx", text, opset=18, pads=i64([1, 2]), axes=np.array([-1], np.int32))).model
    normalize(model)
    x = normal(2, 3)
    np.testing.assert_array_equal(CpuModel.exact(model).run({"x": x})["y"], np.pad(x, [(0, 0), (1, 2)]))
