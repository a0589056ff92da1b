"""Packed graphs give each text the result that it has alone, and the rest are refused by the node at fault."""

import pytest

from modelgym_cli import OnnxExporter
from modelgym_cli.errors import InputError
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.packing import pack
from tests.support.text_encoders import HEADS, WIDTH, assert_same_as_each_text_alone, text_encoder

EMBEDDINGS = {
    # Id 1 is padding to this count, and the random texts have it in their middle too.
    "counted ids": """is_pad = Equal(input_ids, one_index)
        is_word = Not(is_pad)
        flags = Cast<to = 7>(is_word)
        running = CumSum(flags, one_index)
        numbers = Mul(running, flags)
        places = Gather(position_table, numbers)
        x = Add(words, places)""",
    "counted mask": """running = CumSum(attention_mask, one_index)
        places = Gather(position_table, running)
        x = Add(words, places)""",
    "tokens first": """turned = Transpose<perm = [1, 0, 2]>(words)
        places = Gather(position_table, query_places)
        placed = Mul(turned, places)
        x = Transpose<perm = [1, 0, 2]>(placed)""",
    "masked": "x = Mul(words, column)",
    # This is how transformers gives token types to a model that is exported without them.
    "a buffer read by each text": """texts = Slice(shape, axis0, axis1)
        width = Shape(bias_table)
        buffer_shape = Concat<axis = 0>(texts, width)
        buffer = Expand(bias_table, buffer_shape)
        picked = GatherElements<axis = 1>(buffer, input_ids)
        offsets = Unsqueeze(picked, axis2)
        x = Add(words, offsets)""",
}
MASKINGS = {
    "overwritten": "is_padding = Cast<to = 9>(drop) \n masked = Where(is_padding, filler, scores)",
    "window": """is_near = LessOrEqual(distance, reach)
        is_key = Cast<to = 9>(keys)
        is_seen = And(is_near, is_key)
        masked = Where(is_seen, scores, filler)""",
    "causal": """is_earlier = GreaterOrEqual(offset, zero)
        is_key = Cast<to = 9>(keys)
        is_seen = And(is_earlier, is_key)
        masked = Where(is_seen, scores, filler)""",
    "queries picked by distance": """square = Shape(scores)
        index = Expand(distance, square)
        relative = GatherElements<axis = -1>(q, index)
        biased = Add(scores, relative)
        masked = Add(biased, additive)""",
    "bias": "bias = Gather(bias_table, distance) \n biased = Add(scores, bias) \n masked = Add(biased, additive)",
    "bias in the mask": """bias = Gather(bias_table, distance)
        both = Add(bias, additive)
        masked = Add(scores, both)""",
}
PER_TEXT = f"batch, {WIDTH}"
# The parts that are swapped in, and what the error must say.
REFUSED = {
    "convolution": (
        {
            "embed": """turned = Transpose<perm = [0, 2, 1]>(words)
                blurred = Conv<pads = [1, 1]>(turned, kernel)
                x = Transpose<perm = [0, 2, 1]>(blurred)"""
        },
        r"'node_blurred' \(Conv\) mixes tokens",
    ),
    "mean in the trunk": (
        {"embed": "middle = ReduceMean<axes = [1]>(words) \n x = Sub(words, middle)"},
        "'node_middle' .* mixes tokens",
    ),
    "mean over the batch": (
        {"embed": "middle = ReduceMean<axes = [0]>(words) \n x = Sub(words, middle)"},
        "'node_middle' .* mixes tokens",
    ),
    "unmasked pooling": (
        {"head": ("y = ReduceMean<axes = [1], keepdims = 0>(h)", PER_TEXT)},
        "'node_y' .* without the mask",
    ),
    "a mean that counts the padding": (
        {
            "head": (
                "kept = Mul(h, column) \n mean = ReduceMean<axes = [1], keepdims = 0>(kept) \n y = Neg(mean)",
                PER_TEXT,
            )
        },
        "'node_mean' .* how much padding",
    ),
    "padding that can never win": (
        {"head": ("is_real = Cast<to = 9>(column) \n y = Where(is_real, h, filler)", HEADS["tokens"][1])},
        "'node_y' .* gives -10000 for the padding",
    ),
    "queries picked by position": (
        {"masking": MASKINGS["queries picked by distance"].replace("distance", "count")},
        "'node_relative' .* reads 'index'",
    ),
    "second token": ({"head": ("y = Gather<axis = 1>(h, one_index)", PER_TEXT)}, "'node_y' .* without the mask"),
    "unmasked attention": ({"masking": "masked = Mul(scores, one)"}, "'node_p' .* mask does not reach"),
    "positions from the end": (
        {"embed": "left = Sub(length, count) \n places = Gather(position_table, left) \n x = Add(words, places)"},
        "'node_x' .* reads 'places'",
    ),
    "bias by position": (
        {
            "masking": """both = Add(query_places, count)
                bias = Gather(bias_table, both)
                biased = Add(scores, bias)
                masked = Add(biased, additive)"""
        },
        "'node_biased' .* reads 'bias'",
    ),
    "scale by length": (
        {"embed": "scale = Cast<to = 1>(length) \n x = Div(words, scale)"},
        "'node_x' .* depends on the length",
    ),
    "scale of long texts only": (
        {
            "embed": """limit = Constant<value = int64 {9}>()
                is_long = Greater(length, limit)
                extra = Cast<to = 1>(is_long)
                scale = Add(one, extra)
                x = Div(words, scale)"""
        },
        "'node_x' .* depends on the length",
    ),
    "reversed text": (
        {
            "embed": """back = Constant<value = int64[1] {-1}>()
                start = Constant<value = int64[1] {-1000}>()
                x = Slice(words, back, start, axis1, back)"""
        },
        "'node_x' .* mixes tokens",
    ),
    "attention as an output": ({"outputs": ", float[batch, sequence, sequence] p"}, "its output 'p'"),
}


@pytest.mark.parametrize("head", HEADS)
def test_heads(head):
    packed = assert_same_as_each_text_alone(text_encoder(head=HEADS[head])).signature
    widths = {spec.name: spec.shape[1] for spec in packed.inputs}
    assert widths.get("mgym.tokens") == {"first": 1, "sliced": 1, "tokens": None, "masked tokens": None}.get(head, 24)
    assert [spec.name for spec in packed.outputs] == ["y" if "mgym.tokens" in widths else "y.packed"]


@pytest.mark.parametrize("embed", EMBEDDINGS)
def test_positions(embed):
    assert_same_as_each_text_alone(text_encoder(embed=EMBEDDINGS[embed]))


@pytest.mark.parametrize("masking", MASKINGS)
def test_masks(masking):
    assert_same_as_each_text_alone(text_encoder(masking=MASKINGS[masking]))


@pytest.mark.parametrize(("mask_type", "stored"), [("bool", "int32"), ("float", "int32"), ("int64", "int64")])
def test_segments_are_integers_whatever_the_mask_is(mask_type, stored):
    embed = "size = Shape(keep) \n wide = Expand(input_ids, size) \n x = Gather(word_table, wide)"
    path = text_encoder(embed=embed, head=HEADS["mean"], mask_type=mask_type)
    assert assert_same_as_each_text_alone(path).signature.inputs[1].dtype == stored


@pytest.mark.parametrize("head", ["first", "mean"])
def test_outputs_of_both_kinds(head):
    path = text_encoder(head=HEADS[head], outputs=f", float[batch, sequence, {WIDTH}] h")
    assert [spec.name for spec in assert_same_as_each_text_alone(path).signature.outputs] == ["y", "h.packed"]


def test_what_follows_the_last_attention_runs_on_first_tokens_only():
    graph = pack(Source.open(text_encoder(head=HEADS["first"])), 24).model.graph
    (norm,) = (node for node in graph if node.op_type == "LayerNormalization")
    assert list(norm.outputs[0].shape)[1:] == [1, WIDTH]


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_node(case):
    parts, message = REFUSED[case]
    with pytest.raises(InputError, match=message):
        pack(Source.open(text_encoder(**parts)), 24)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "model_class", "pooling"),
    [
        ("bert", None, None),
        ("distilbert", None, None),
        ("roberta", "RobertaForSequenceClassification", None),
        ("mpnet", None, "pooling_mode_mean_tokens"),
        ("modernbert", "ModernBertModel", "pooling_mode_cls_token"),
        ("electra", None, None),
        ("deberta-v2", None, None),
        ("t5", "T5EncoderModel", "pooling_mode_max_tokens"),
        ("qwen3", "Qwen3Model", "pooling_mode_lasttoken"),
    ],
)
def test_exported_encoders(mgym, architecture, model_class, pooling):
    from tests.support import checkpoints

    folder = checkpoints.save("model", architecture, model_class)
    if pooling:
        checkpoints.add_pooling(folder, pooling)
    OnnxExporter.from_huggingface(folder, output_path="m.onnx")
    # ModernBERT's window reaches 64 tokens to each side, so this row is longer than that.
    assert_same_as_each_text_alone("m.onnx", length=96)
    assert mgym("verify", "m.onnx", "--no-engine", "--pack", "--max-batch=4", "--json").json["passed"]


@pytest.mark.parametrize(
    ("head", "gathers_tokens"), [("mean", False), ("sum under a widened mask", False), ("max", True)]
)
def test_a_masked_sum_is_taken_on_the_rows(head, gathers_tokens):
    graph = pack(Source.open(text_encoder(head=HEADS[head])), 24).model.graph
    indices = [node.inputs[1].producer() for node in graph if node.op_type == "Gather"]
    assert any(node is not None and node.op_type == "Max" for node in indices) == gathers_tokens
