import onnx

from modelgym_cli.graph.io import saving
from modelgym_cli.graph.io.loading import load_model
from tests.support import graphs


def weights_of(proto):
    return {tensor.name: onnx.numpy_helper.to_array(tensor).tobytes() for tensor in proto.graph.initializer}


def test_a_saved_model_is_what_onnx_itself_reads(tmp_path):
    source = graphs.encoder(tmp_path / "a.onnx")
    saving.save_model(load_model(source).model, tmp_path / "b.onnx")
    onnx.checker.check_model(tmp_path / "b.onnx", full_check=True)
    assert weights_of(onnx.load(tmp_path / "b.onnx")) == weights_of(onnx.load(source))


def test_a_model_too_large_for_one_file_replaces_its_weights_file(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_SINGLE_FILE_BYTES", 2000)
    for seed in (0, 1):
        source = graphs.mlp(tmp_path / "a.onnx", seed)
        saving.save_model(load_model(source).model, tmp_path / "big.onnx")
        assert weights_of(onnx.load(tmp_path / "big.onnx")) == weights_of(onnx.load(source))
        assert len(list(tmp_path.glob("big.onnx.*.data"))) == 1
