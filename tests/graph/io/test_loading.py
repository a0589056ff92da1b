import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from modelgym_cli import InputError
from modelgym_cli.graph.io.loading import load_model
from tests.support import graphs


def with_external_weights(folder):
    folder.mkdir()
    path = graphs.mlp(folder / "m.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    return path


def test_external_weights_are_found_beside_the_model_and_through_hub_links(tmp_path):
    path = with_external_weights(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    x = graphs.normal(1, 64)
    expected = graphs.run_exact(graphs.mlp(tmp_path / "whole.onnx"), x=x)["logits"]
    for each in (path, tmp_path / "snapshot/m.onnx"):
        np.testing.assert_array_equal(graphs.run_exact(each, x=x)["logits"], expected)


def test_missing_and_short_weights_files_are_named(tmp_path):
    path = with_external_weights(tmp_path / "model")
    os.truncate(path.with_name("weights.bin"), 100)
    with pytest.raises(InputError, match=r"weights\.bin does not hold"):
        load_model(path)
    path.with_name("weights.bin").unlink()
    with pytest.raises(InputError, match=r"weights\.bin is missing"):
        load_model(path)


@pytest.mark.parametrize("location", ["../outside.bin", "link.bin"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    path = with_external_weights(tmp_path / "model")
    path.with_name("weights.bin").rename(tmp_path / "outside.bin")
    path.with_name("link.bin").symlink_to(tmp_path / "outside.bin")
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = location
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        load_model(path)


@pytest.mark.parametrize("command", [["build"], ["inspect"], ["verify", "--no-engine"]])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Not found</html>", "HTML page"),
        (bytes(range(200)), "not an ONNX model"),
        ("zip", "PyTorch checkpoint"),
        ("cut", "cut short"),
    ],
)
def test_a_wrong_file_is_named_for_what_it_is(mgym, command, content, message):
    path = Path("m.onnx")
    if content == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", "")
    else:
        path.write_bytes(graphs.mlp(path).read_bytes()[:9000] if content == "cut" else content)
    assert message in mgym(*command, path, code=2).stderr
