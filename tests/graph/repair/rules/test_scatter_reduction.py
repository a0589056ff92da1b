import numpy as np
import pytest

from tests.support.graphs import i64, normal, write
from tests.support.repairs import assert_declined, assert_repaired, repaired

REDUCTIONS = ["add", "mul", "max", "min"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("kind", ["constant", "static", "dynamic"])
@pytest.mark.parametrize(
    "places", [[[0], [2], [2], [-3], [4]], [[[0, 1], [0, -2]], [[4, 2], [0, 1]]], [[1, 2, 3], [1, 2, 3], [0, 0, 0]]]
)
def test_scatter_nd_equals_the_source(tmp_path, reduction, kind, places):
    places = i64(places)
    feed = {"x": normal(5, 3, 4), "u": normal(*places.shape[:-1], *(5, 3, 4)[places.shape[-1] :], seed=1)}
    if kind != "constant":
        feed["i"] = places
    inputs = []
    for name, array in feed.items():
        sizes = [f"{name}0" if kind == "dynamic" else len(array), *array.shape[1:]]
        inputs.append(f"{'int64' if name == 'i' else 'float'}[{', '.join(map(str, sizes))}] {name}")
    text = f'g ({", ".join(inputs)}) => (float[n, 3, 4] y) {{ y = ScatterND<reduction = "{reduction}">(x, i, u) }}'
    path = write(tmp_path / "m.onnx", text, 18, **({"i": places} if kind == "constant" else {}))
    model = assert_repaired(path, "scatter-nd-reduction", None, **feed)
    assert not any("reduction" in node.attributes for node in model.graph)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("axis", "shape"), [(0, (7, 3, 4)), (1, (5, 6, 4)), (-1, (2, 2, 9))])
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("int32", np.int32)])
def test_scatter_elements_equals_the_source(tmp_path, reduction, axis, shape, kind, dtype):
    sizes = f"k, {shape[1]}, {shape[2]}"
    text = f"""g ({kind}[n, 3, 4] x, int32[{sizes}] i, {kind}[{sizes}] u) => ({kind}[n, 3, 4] y) {{
        y = ScatterElements<axis = {axis}, reduction = "{reduction}">(x, i, u)
    }}"""
    x, u = normal(5, 3, 4, scale=2).astype(dtype), normal(*shape, seed=1, scale=2).astype(dtype)
    i = np.random.default_rng(0).integers(-3, 3, shape, np.int32)
    assert_repaired(
        write(tmp_path / "m.onnx", text, 18), "scatter-elements-reduction", "ScatterElements", x=x, i=i, u=u
    )


def test_a_graph_networks_messages_are_added_by_a_product(tmp_path):
    text = """g (float[nodes, 4] x, int64[edges, 1] targets, float[edges, 4] u) => (float[nodes, 4] y) {
        shape = Shape(u)
        i = Expand(targets, shape)
        y = ScatterElements<reduction = "add">(x, i, u)
    }"""
    feed = {"x": normal(3, 4), "targets": i64([[0], [2], [-1], [0]]), "u": normal(4, 4, seed=1)}
    model = assert_repaired(write(tmp_path / "m.onnx", text), "scatter-elements-reduction", "ScatterElements", **feed)
    assert "Einsum" in {node.op_type for node in model.graph}


def test_it_declines_what_would_not_fit_and_leaves_a_plain_scatter(tmp_path):
    text = "g (float[90000] x, int64[9000, 1] i, float[9000] u) => (float[90000] y) { y = ScatterND%s(x, i, u) }"
    assert_declined(write(tmp_path / "m.onnx", text % '<reduction = "add">'), "scatter-nd-reduction", "810,000,000")
    assert not repaired(write(tmp_path / "m.onnx", text % ""))[1]
