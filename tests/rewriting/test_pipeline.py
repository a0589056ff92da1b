import pytest

from modelgym_cli import InputError, TensorRTBuilder
from modelgym_cli.graph.io.saving import save_model
from tests.support import graphs
from tests.support.graphs import error_of, normal, rewritten, write


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_file_that_is_already_fp16_is_not_converted_again(tmp_path, precision):
    first, _ = rewritten(graphs.encoder(tmp_path / "m.onnx"))
    save_model(first, tmp_path / "half.onnx")
    second, report = rewritten(tmp_path / "half.onnx", precision, optimize=False)
    assert [each.op_type for each in second.graph] == [each.op_type for each in first.graph]
    assert report.effective == "fp16"
    assert "already has fp16" in report.notes[0]


def test_bf16_raises_the_opset_for_convolutions(tmp_path):
    error, report = error_of(graphs.convnet(tmp_path / "m.onnx"), {"image": normal(2, 3, 32, 32)}, "bf16")
    assert error < 2e-2
    assert set(report.nodes) == {"bf16"}


def test_bf16_builds_around_an_operator_that_the_sdk_lacks():
    text = "g (float[1, 4, 5, 5] x) => (float[1, 6, 6, 6] y) { up = ConvTranspose(x, w) y = Relu(up) }"
    built = TensorRTBuilder("bf16").build(write("m.onnx", text, w=normal(4, 6, 2, 2)))
    assert built.manifest.precision.nodes["bf16"] > 0


def test_a_string_tensor_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="'words' is of type string"):
        rewritten(write(tmp_path / "s.onnx", "g (string[2] words) => (string[2] y) { y = Identity(words) }"))


def test_the_precision_reported_is_the_one_that_the_engine_has(mgym):
    mgym("build", graphs.mlp("m.onnx"), "--int8", "--weights-only", "--save-onnx", "q.onnx")
    assert mgym("build", "q.onnx", "--precision", "fp8", "--json").json["precision"] == "int8"
