from pathlib import Path

import numpy as np
import onnx
from polygraphy.json import save_json

from tests.data.reading import read
from tests.support import graphs
from tests.support.graphs import normal


def test_arrays_in_every_container():
    model, x = graphs.mlp("m.onnx"), normal(10, 64)
    np.save("a.npy", x.astype(np.float64))
    np.save("column-major.npy", np.asfortranarray(x))
    np.save("stacked.npy", x.reshape(5, 2, 64))
    np.savez_compressed("b.npz", x=x, labels=np.arange(10))
    np.savez("unnamed.npz", x)
    save_json([{"x": x[:3]}, {"x": x[3:]}], "polygraphy.json")
    for index, row in enumerate(x):
        for folder in ("rows", f"sets/test_data_set_{index}"):
            Path(folder).mkdir(parents=True, exist_ok=True)
        np.save(f"rows/{index}.npy", row)
        onnx.save_tensor(onnx.numpy_helper.from_array(row[None]), f"sets/test_data_set_{index}/input_0.pb")
    Path("rows/README.txt").write_text("not a sample")
    files = ["a.npy", "column-major.npy", "stacked.npy", "b.npz", "unnamed.npz", "polygraphy.json", "rows", "sets"]
    for source in [*files, ({"x": row[None]} for row in x), [x]]:
        np.testing.assert_array_equal(read(model, source)["x"], x, err_msg=str(source))
    assert len(read(model, "a.npy", limit=5)["x"]) == 5
