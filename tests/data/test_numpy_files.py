from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import InputError
from tests.data.reading import read
from tests.support import graphs
from tests.support.graphs import normal


def test_a_fixed_batch_is_filled():
    np.save("a.npy", normal(4, 64))
    assert read(graphs.mlp("m.onnx", batch=3), "a.npy")["x"].shape == (6, 64)


def test_bad_arrays_are_refused_and_nothing_is_unpickled():
    class Payload:
        def __reduce__(self):
            return open, ("unpickled", "w")

    model = graphs.mlp("m.onnx")
    np.save("pickle.npy", np.array([Payload()]))
    np.savez("misnamed.npz", X=normal(1, 64))
    np.save("narrow.npy", normal(2, 63))
    np.save("none.npy", normal(0, 64))
    Path("cut.npy").write_bytes(Path("narrow.npy").read_bytes()[:200])
    Path("data.pkl").write_bytes(b"\x80\x04N.")
    messages = {
        "pickle.npy": "pickled",
        "misnamed.npz": "no input 'X'",
        "narrow.npy": r"takes \[batch, 64\]",
        "none.npy": "no samples",
        "cut.npy": "cut short",
        "data.pkl": "does not read",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            read(model, name)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("gain", ["float gain", "float[1] gain"])
def test_a_scalar_goes_with_every_batch(mgym, gain):
    model = graphs.write("m.onnx", f"g ({gain}, float[batch, 4] x) => (float[batch, 4] y) {{ y = Mul(x, gain) }}")
    x = normal(70, 4)
    np.savez("a.npz", x=x, gain=2.0)
    assert mgym("verify", model, "--no-engine", "--data", "a.npz", "--json").json["samples"] == 70
    assert mgym("verify", model, "--no-engine", "--data", "a.npz", "--samples", "9", "--json").json["samples"] == 9
    mgym("run", model, "--data", "a.npz", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), 2 * x)
