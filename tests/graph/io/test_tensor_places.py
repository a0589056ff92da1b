"""External data is checked and read wherever a tensor can sit."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from modelgym_cli import InputError
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.io.messages import tensors_and_holders
from tests.support import graphs

WEIGHT = np.diag(np.arange(1, 5, dtype=np.float32))
OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]


def external(array, location):
    tensor = numpy_helper.from_array(array, "w")
    Path("model", location).write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return tensor


def matrix(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, 4])


def model_with(nodes=(), functions=(), **fields):
    """Return y = x @ w, where the arguments must provide w."""
    nodes = [*nodes, helper.make_node("MatMul", ["x", "w"], ["y"])]
    graph = helper.make_graph(nodes, "g", [matrix("x")], [matrix("y")], **fields)
    return helper.make_model(graph, opset_imports=OPSETS, functions=functions, ir_version=10)


def calling(nodes, **defaults):
    defaults = [helper.make_attribute(name, value) for name, value in defaults.items()]
    function = helper.make_function("local", "F", [], ["o"], nodes, OPSETS[:1], attribute_protos=defaults)
    calls = [helper.make_node("F", [], [name], domain="local") for name in "ab"]
    return model_with([*calls, helper.make_node("Max", ["a", "b"], ["w"])], [function])


def constant_from_default(name, kind):
    node = helper.make_node("Constant", [], ["o"])
    node.attribute.add(name=name, ref_attr_name="default", type=kind)
    return node


def branch(tensor):
    return helper.make_graph([helper.make_node("Identity", ["w"], ["r"])], "branch", [], [matrix("r")], [tensor])


def sparse_values(location):
    indices = numpy_helper.from_array(np.arange(4) * 5)
    return helper.make_sparse_tensor(external(np.diag(WEIGHT), location), indices, [4, 4])


def sparse_indices(location):
    coordinates = external(np.argwhere(WEIGHT), location)
    return helper.make_sparse_tensor(numpy_helper.from_array(np.diag(WEIGHT), "w"), coordinates, [4, 4])


def function_default(location):
    return calling([constant_from_default("value", AttributeProto.TENSOR)], default=external(WEIGHT, location))


def sparse_function_default(location):
    node = constant_from_default("sparse_value", AttributeProto.SPARSE_TENSOR)
    return calling([node], default=sparse_values(location))


def subgraph_in_function(location):
    body = branch(external(WEIGHT, location))
    condition = helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(np.array(True)))
    return calling([condition, helper.make_node("If", ["c"], ["o"], then_branch=body, else_branch=body)])


def sparse_initializer_values(location):
    return model_with(sparse_initializer=[sparse_values(location)])


def sparse_initializer_indices(location):
    return model_with(sparse_initializer=[sparse_indices(location)])


def sparse_constant(location):
    return model_with([helper.make_node("Constant", [], ["w"], sparse_value=sparse_indices(location))])


def training_info(location):
    model = model_with(initializer=[numpy_helper.from_array(WEIGHT, "w")])
    model.training_info.add(algorithm=branch(external(WEIGHT, location)))
    return model


def unused_default(value):
    return calling([helper.make_node("Constant", [], ["o"], value=numpy_helper.from_array(WEIGHT))], default=value)


def tensor_list(location):
    return unused_default([external(WEIGHT, location)])


def sparse_tensor_list(location):
    return unused_default([sparse_values(location)])


def subgraph_in_default(location):
    return unused_default(branch(external(WEIGHT, location)))


def subgraph_list_in_default(location):
    return unused_default([branch(external(WEIGHT, location))])


BUILDABLE = [
    function_default,
    sparse_function_default,
    subgraph_in_function,
    sparse_initializer_values,
    sparse_initializer_indices,
    sparse_constant,
    training_info,
    tensor_list,
    sparse_tensor_list,
]
# onnx_ir cannot inline a function that takes a graph, wherever the graph's data is.
PLACES = [*BUILDABLE, subgraph_in_default, subgraph_list_in_default]


def saved(place, location):
    Path("model").mkdir()
    path = Path("model/m.onnx")
    path.write_bytes(place(location).SerializeToString())
    return path


@pytest.mark.parametrize("place", PLACES)
def test_data_outside_the_folder_is_refused(mgym, place):
    path = saved(place, "../outside.bin")
    for command in (["inspect"], ["build"], ["verify", "--no-engine"]):
        assert "outside its folder" in mgym(*command, path, code=2).stderr, command


@pytest.mark.parametrize("place", PLACES)
def test_no_path_to_data_is_passed_on(place):
    loaded = load_model(saved(place, "w.bin"))
    assert [file.name for file in loaded.files] == ["m.onnx", "w.bin"]
    tensors = [each for each in tensors_and_holders(ir.to_proto(loaded.model)) if isinstance(each, TensorProto)]
    assert tensors
    assert not any(tensor.external_data for tensor in tensors)


@pytest.mark.parametrize("place", BUILDABLE)
def test_data_inside_the_folder_gives_the_right_result(place):
    x = graphs.normal(4, 4)
    np.testing.assert_allclose(graphs.run_exact(saved(place, "w.bin"), x=x)["y"], x @ WEIGHT)


@pytest.mark.slow
@pytest.mark.parametrize("place", BUILDABLE)
def test_data_inside_the_folder_builds(mgym, place):
    mgym("build", saved(place, "w.bin"), "-o", "m.engine")
    assert Path("m.engine").stat().st_size


@pytest.mark.parametrize("indices", [[0, 5, 10, 16], [0, 5, 10, -1], [0], [[0, 0], [1, 1], [2, 2], [3, 4]]])
def test_sparse_indices_that_do_not_fit_are_refused(indices):
    values = numpy_helper.from_array(np.diag(WEIGHT), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [4, 4])
    onnx.save(model_with(sparse_initializer=[sparse]), "m.onnx")
    with pytest.raises(InputError, match="not an ONNX model"):
        load_model("m.onnx")
