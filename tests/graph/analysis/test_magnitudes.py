import numpy as np

from modelgym_cli.graph.analysis.magnitudes import Magnitudes
from tests.support import graphs
from tests.support.graphs import f32, write
from tests.support.precision import (
    normalized,
)


def test_activations_come_from_weights_and_not_from_masks():
    names = {value.name for value in Magnitudes(normalized(graphs.encoder("m.onnx"))).activations}
    assert names >= {"h0", "masked0", "hidden"}
    assert names & {"keep", "drop", "lowered", "additive"} == set()


def test_a_float_input_is_a_mask_by_its_name_or_by_being_inverted():
    text = """g (float[2, 4] x, float[2, 4] keep, float[2, 4] attn_mask) => (float[2, 4] y) {
        flat = Flatten(keep) drop = Sub(one, flat) y = Sum(x, drop, attn_mask) }"""
    magnitudes = Magnitudes(normalized(write("m.onnx", text, one=f32(1))))
    assert {value.name for value in magnitudes.mask_inputs} == {"keep", "attn_mask"}


def test_a_stored_mask_is_no_weight_and_its_infinity_is_no_amax():
    text = "g (float[2, 2] x) => (float[2, 2] y) { y = Add(x, causal) }"
    model = normalized(write("m.onnx", text, causal=f32([[0, -np.inf], [-2, 0]])))
    facts = Magnitudes(model).constant(model.graph.initializers["causal"])
    assert facts.amax == 2
    assert not facts.is_weight
