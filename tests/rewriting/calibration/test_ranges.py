from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import calibrate
from tests.support import graphs
from tests.support.graphs import i64, normal, write


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("make", [graphs.convnet, graphs.encoder])
def test_calibrate_build_and_check_without_the_table(mgym, make, precision):
    graphs.write_samples("d.npz", make("m.onnx"), count=8)
    outcome = mgym("calibrate", "m.onnx", "--data", "d.npz", "-o", "c.cache", "--samples", 5, "--json")
    assert outcome.json["samples"] == 5
    assert Path("c.cache").read_text().startswith("TRT-")
    mgym("build", "m.onnx", "--precision", precision, "--calib-table", "c.cache")
    Path("c.cache").unlink()
    assert mgym("verify", "m.onnx", "m.engine", "--no-engine", "--json").json["precision"] == precision


@pytest.mark.parametrize("length", ["sequence", 8])
def test_padding_and_mask_constants_do_not_poison_the_ranges(length):
    embeddings = normal(10, 16)
    embeddings[0] = 1000
    text = f"""g (int64[batch, {length}] ids, int64[batch, {length}] mask) => (float[batch, {length}, 16] y) {{
        h = Gather(embeddings, ids) p = MatMul(h, w)
        keep = Cast<to = 9>(mask) column = Unsqueeze(keep, two)
        masked = Where(column, p, lowest) y = Softmax(masked) }}"""
    write("m.onnx", text, embeddings=embeddings, w=normal(16, 16), two=i64([2]), lowest=np.finfo(np.float32).min)
    ids = i64([[1, 2, 3, 4, 5, 0, 0, 0], [6, 7, 8, 9, 0, 0, 0, 0]])
    scales = calibrate("m.onnx", [{"ids": ids, "mask": ids > 0}], method="minmax").table.scales
    assert scales["h"] == pytest.approx(np.abs(embeddings[1:]).max() / 127)
    assert max(scales.values()) < 1000


def test_calibrate_never_writes_over_a_sample(mgym):
    Path("data").mkdir()
    np.save("data/a.npy", np.zeros((4, 64)))
    outcome = mgym("calibrate", graphs.mlp("m.onnx"), "--data", "data", "-o", "data/a.npy", code=2)
    assert "also an input" in outcome.stderr


def test_calibrate_refuses_data_that_is_all_zeros(mgym):
    Path("data").mkdir()
    np.save("data/a.npy", np.zeros((4, 64)))
    write("z.onnx", "g (float[n, 64] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(64, 8))
    log = mgym("calibrate", "z.onnx", "--data", "data", "--mean", 1, "--std", 1, code=2).stderr
    assert "is zero" in log
    assert "--mean has no effect" in log
