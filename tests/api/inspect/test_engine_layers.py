import json

from modelgym_cli.api.inspect.engine_layers import judge_layers, read_layers
from tests.support import FIXTURES


def layers_of_a_real_engine(precision):
    return read_layers(json.loads((FIXTURES / "rtx_layers.json").read_text())[precision])


def test_an_int8_engine_fuses_attention_and_qdq():
    verdicts = judge_layers(layers_of_a_real_engine("int8"), 1)
    assert verdicts.attention_fused == 1
    assert verdicts.fp32_layers == ()
    assert verdicts.unfused_qdq == ()


def test_an_fp32_engine_has_only_fp32_layers_and_no_fused_attention():
    layers = layers_of_a_real_engine("fp32")
    verdicts = judge_layers(layers, 1)
    assert verdicts.attention_fused == 0
    assert verdicts.fp32_layers == tuple(layer.name for layer in layers)


def test_widening_int8_counts_as_unfused_only_outside_a_conv():
    sides = {"Inputs": [{"Format/Datatype": "Row major Int8 format"}], "Outputs": [{"Format/Datatype": "Linear FP16"}]}
    records = [{"Name": kind, "LayerType": kind, **sides} for kind in ("Reformat", "CaskConvolution")]
    assert judge_layers(read_layers(records), None).unfused_qdq == ("Reformat",)


def test_names_alone_tell_of_attention_and_not_of_types():
    verdicts = judge_layers(read_layers(["_gemm_mha_v2_myl0_4", "other"]), 1)
    assert verdicts.attention_fused == 1
    assert verdicts.fp32_layers is None
    assert "detailed" in verdicts.note
