import pytest

from modelgym_cli.graph.repair import quantized
from modelgym_cli.graph.repair.rules import float_activations, integer_operators
from tests.support import graphs
from tests.support.quantized import dynamic, every_layer, static


def stages_of(result):
    return {stage["name"]: stage for stage in result["stages"]}


def test_the_graph_is_held_to_its_own_precision_and_the_repair_to_the_files_noise(mgym):
    result = mgym("verify", dynamic(graphs.mlp, "q.onnx"), "--no-engine", "--json").json
    repair, graph = (stages_of(result)[name]["outputs"][0] for name in ("dequantization", "graph"))
    assert result["passed"]
    assert result["precision"] == "fp16"
    assert graph["relative_l2"] < 2e-3 < repair["relative_l2"] < repair["limit"] < 0.06
    assert "rounds its activations" in " ".join(result["notes"])


@pytest.mark.gpu
def test_an_engines_rows_are_checked_though_the_files_depend_on_each_other(mgym):
    mgym("build", dynamic(graphs.mlp, "q.onnx"))
    result = mgym("verify", "q.onnx", "q.engine", "--json").json
    assert {"dequantization", "engine", "rows"} <= stages_of(result).keys()


def weights_a_tenth_too_large(monkeypatch):
    def float_weight(stored, node, writer):
        return writer.add("Mul", quantized.float_weight(stored, node, writer), graphs.f32(1.1))

    monkeypatch.setattr(float_activations, "float_weight", float_weight)


def no_clip(monkeypatch):
    monkeypatch.setattr(float_activations, "_unrounded", lambda quantize, *_: quantize.inputs[0])


def half_the_bias(monkeypatch):
    bias = integer_operators._bias

    def halved(node, writer, position):
        whole = bias(node, writer, position)
        return whole and writer.add("Mul", whole, graphs.f32(0.5))

    monkeypatch.setattr(integer_operators, "_bias", halved)


@pytest.mark.parametrize("plant", [weights_a_tenth_too_large, no_clip, half_the_bias])
def test_a_wrong_repair_fails(mgym, monkeypatch, plant):
    plant(monkeypatch)
    result = mgym("verify", static(every_layer, "q.onnx"), "--no-engine", "--json", code=1).json
    assert result["blame"] == ["dequantization"]


def test_a_quantized_file_as_the_second_is_held_to_the_limits_of_int8(mgym):
    path = dynamic(graphs.mlp, "q.onnx")
    for source in ("q.float.onnx", path):
        result = mgym("verify", source, path, "--json").json
        assert (result["passed"], result["precision"]) == (True, "int8")
