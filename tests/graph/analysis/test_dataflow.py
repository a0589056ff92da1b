from modelgym_cli.graph.analysis.dataflow import Dataflow, precedes_layer
from modelgym_cli.graph.analysis.magnitudes import Magnitudes
from tests.support import graphs
from tests.support.graphs import normal, write
from tests.support.precision import node, normalized


def dataflow(path):
    model = normalized(path)
    return Dataflow(model, Magnitudes(model))


def results(nodes):
    return {each.outputs[0].name for each in nodes}


def test_the_layers_and_the_attention_of_an_encoder():
    flow = dataflow(graphs.encoder("m.onnx"))
    assert results(flow.layers) == {"h0", "q0", "k0", "v0", "scores0", "mixed0", "up0", "down0"}
    assert results(flow.attention) >= {"kt0", "masked0", "p0"}
    assert "sum0" not in results(flow.attention)


def test_a_layer_in_a_scan_reaches_its_state_and_its_results():
    text = """g (float[4] start, float[3, 4] xs) => (float[4] last, float[3, 4] sizes) {
        last, sizes = Scan(start, xs) <num_scan_inputs = 1,
            body = step (float[4] state, float[4] x) => (float[4] next, float[4] size) {
                h = MatMul(x, w) next = Add(state, h) size = Abs(x) }> }"""
    flow = dataflow(write("m.onnx", text, w=normal(4, 4)))
    assert {value.name for value in flow.hidden} == {"h", "next", "state", "last"}


def test_a_shape_does_not_lead_to_a_layer():
    text = """g (float[4, 4] x) => (float[4, 4] y) {
        a = Abs(x) b = Relu(x) shape = Shape(a) c = Reshape(b, shape) y = MatMul(c, w) }"""
    model = normalized(write("m.onnx", text, w=normal(4, 4)))
    assert precedes_layer(node(model, "node_b").outputs[0])
    assert not precedes_layer(node(model, "node_a").outputs[0])
