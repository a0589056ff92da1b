"""Which inputs are padded up to a pinned shape, and that an engine's results do not show it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import Engine, ShapeProfile, ShapeSettings, TensorRTBuilder, verify
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.resolving import resolve_profiles
from modelgym_cli.trt.runtime.context import Context
from modelgym_cli.trt.runtime.pad_axes import pad_into
from modelgym_cli.trt.runtime.pad_up import Padder
from modelgym_cli.trt.sdk import load_sdk
from tests.support import graphs
from tests.support.arrays import assert_close
from tests.support.graphs import i64, normal, relative_l2, run_exact
from tests.tuning.helpers import texts


class OnCpu:
    """Pads as an engine does, around ONNX Runtime."""

    def __init__(self, path, pins="auto"):
        source = Source.open(path)
        self.signature = source.signature
        self.profiles = resolve_profiles(source.signature, ShapeSettings(pins=pins))
        self.model = CpuModel.exact(source.model)
        self.padder = Padder(source.signature.inputs, source.signature.outputs, self.profiles)
        self.proof_runs = 0

    def run_for_proof(self, feed):
        self.proof_runs += 1
        return self.model.run(feed)

    def padded_to(self, feed):
        """Return the first input's padded shape, or None, having checked that the results are the plain ones."""
        padding = self.padder.choose(feed, self.run_for_proof)
        if padding is None:
            return None
        padded = {name: np.full(array.shape, 77, array.dtype) for name, array in padding.placeholders.items()}
        pad_into(padded, feed)
        actual = padding.cut(self.model.run(padded))
        for name, expected in self.model.run(feed).items():
            assert_close(actual[name], expected, atol=1e-4)
        return next(iter(padded.values())).shape


def rows_model(body, output="float[batch, 8] y"):
    return graphs.write("m.onnx", f"g (float[batch, 8] x) => ({output}) {{ {body} }}")


def pooled_model(body, **constants):
    text = f"""g (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask) => (float[batch, 8] y) {{
        h = Gather(table, input_ids)\n keep = Cast<to = 1>(attention_mask)\n column = Unsqueeze(keep, last)
        masked = Mul(h, column)\n {body} }}"""
    constants = {"table": normal(100, 8), "last": i64([-1]), "one": i64([1]), "end": i64(-1)} | constants
    return graphs.write("m.onnx", text, **constants)


def test_texts_are_padded_to_a_near_pin_and_never_far():
    model = OnCpu(graphs.encoder("m.onnx"))
    wanted = {
        (7, 60): (8, 64),
        (1, 9): (1, 128),
        (3, 128): (4, 128),
        (30, 31): (32, 32),
        (8, 64): None,
        (17, 128): None,
    }
    for (rows, length), pin in wanted.items():
        assert model.padded_to(texts(np.linspace(length, 2, rows), length)) == pin


def test_a_pinned_size_is_proved_once_and_an_exact_shape_never():
    model = OnCpu(graphs.mlp("m.onnx"))
    assert (model.padded_to({"x": normal(8, 64)}), model.proof_runs) == (None, 0)
    assert model.padded_to({"x": normal(7, 64)}) == (8, 64)
    model.proof_runs = 0
    assert (model.padded_to({"x": normal(6, 64)}), model.proof_runs) == ((8, 64), 0)


def test_a_shape_outside_the_range_is_not_padded_into_a_pin():
    assert OnCpu(graphs.mlp("m.onnx"), [{"batch": 34}]).padded_to({"x": normal(33, 64)}) is None


def test_filler_that_costs_more_to_copy_than_it_gains_is_not_added():
    text = "g (float[batch, 1000000] x) => (float[batch, 1] y) { y = ReduceMax<axes = [1]>(x) }"
    model = OnCpu(graphs.write("m.onnx", text))
    assert (model.padded_to({"x": normal(3, 1_000_000)}), model.proof_runs) == (None, 0)


@pytest.mark.parametrize(
    ("body", "output"),
    [
        ("y = Softmax<axis = 0>(x)", "float[batch, 8] y"),
        ("m = ReduceMean<axes = [0]>(x)\n y = Sub(x, m)", "float[batch, 8] y"),
        ("m = ReduceMax<axes = [0]>(x)\n y = Sub(x, m)", "float[batch, 8] y"),
        ("s = Shape<end = 1>(x)\n n = Cast<to = 1>(s)\n y = Div(x, n)", "float[batch, 8] y"),
        ("y = ReduceMax<axes = [0]>(x)", "float[1, 8] y"),
        ("t = Transpose(x)\n y = MatMul(x, t)", "float[batch, batch] y"),
        ("y = ArgMax<axis = 1>(x)", "int64[batch, 1] y"),
    ],
    ids=["softmax", "mean", "max", "row count", "no batch axis", "two batch axes", "integers"],
)
def test_a_batch_whose_rows_interact_is_never_padded(body, output):
    model = OnCpu(rows_model(body, output))
    assert model.padded_to({"x": normal(31, 8)}) is None
    model.proof_runs = 0
    assert (model.padded_to({"x": normal(3, 8)}), model.proof_runs) == (None, 0)


@pytest.mark.parametrize(
    ("body", "pin"),
    [
        ("y = ReduceSum<keepdims = 0>(masked, one)", (8, 64)),
        ("y = ReduceSum<keepdims = 0>(h, one)", None),
        ("y = ReduceMean<axes = [1], keepdims = 0>(masked)", None),
        ("y = Gather<axis = 1>(h, end)", None),
    ],
    ids=["masked sum", "unmasked sum", "mean over the padded length", "last position"],
)
def test_a_sequence_is_padded_only_if_the_model_ignores_padding(body, pin):
    model = OnCpu(pooled_model(body))
    assert model.padded_to(texts(range(56, 64), 63)) == pin
    assert model.padded_to(texts(range(57, 64), 64)) == (8, 64), "the batch has a verdict of its own"


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMax<axes = [1], keepdims = 0>(masked)",
        """m = ReduceMean<axes = [1], keepdims = 0>(masked)
        offset = Constant<value_float = 30.0>()\n y = Add(m, offset)""",
    ],
    ids=["a max that sees zeros", "a mean over the padded length behind an offset"],
)
def test_a_change_that_long_texts_hide_is_found(body):
    model = OnCpu(pooled_model(body))
    assert model.padded_to(texts(range(56, 64), 63)) is None
    assert model.padded_to(texts([2] * 8, 2)) is None


def test_a_change_that_the_callers_own_padding_hides_is_found():
    # The first token that has the padding's id is pooled, or the last token if there is none.
    body = """zero = Constant<value_int = 0>()\n is_pad = Equal(attention_mask, zero)\n flags = Cast<to = 1>(is_pad)
        has_pad = ReduceMax<axes = [1]>(flags)\n s = ReduceSum<keepdims = 0>(masked, one)\n y = Add(s, has_pad)"""
    assert OnCpu(pooled_model(body)).padded_to(texts([1] * 8, 63)) is None


def test_a_length_that_is_safe_says_nothing_of_a_longer_one():
    # Rotary positions with long-context scaling switch their frequencies in this way.
    body = """length = Shape<start = 1>(input_ids)\n is_long = Greater(length, limit)\n extra = Cast<to = 1>(is_long)
        s = ReduceSum<keepdims = 0>(masked, one)\n more = Mul(s, extra)\n y = Add(s, more)"""
    model = OnCpu(pooled_model(body, limit=i64([125])))
    assert model.padded_to(texts(range(56, 64), 63)) == (8, 64)
    assert model.padded_to(texts(range(113, 121), 120)) is None


@pytest.mark.parametrize("total", ["ReduceL2(x)", "ReduceL1(x)"])
def test_rows_that_interact_only_on_large_values_are_never_padded(total):
    body = f"total = {total}\n limit = Constant<value_float = 500.0>()\n scale = Max(total, limit)\n y = Div(x, scale)"
    model = OnCpu(rows_model(body))
    assert model.padded_to({"x": normal(3, 8)}) is None
    assert model.padded_to({"x": normal(3, 8, scale=1000)}) is None


def test_a_text_that_is_empty_or_padded_on_the_left_keeps_its_length():
    model = OnCpu(graphs.encoder("m.onnx"))
    feed = texts([9, 60, 5, 7, 8, 3, 2, 1], 60)
    assert model.padded_to(feed) == (8, 64)
    assert model.padded_to(texts([9, 60, 5, 7, 8, 3, 2, 0], 60)) is None
    assert model.padded_to({name: array[:, ::-1] for name, array in feed.items()}) is None


@pytest.mark.parametrize(
    "x",
    [np.tile(normal(1, 8), (3, 1)), normal(3, 8) * np.nan, -100 - np.abs(normal(3, 8))],
    ids=["equal rows", "NaN", "saturated"],
)
def test_a_degenerate_input_proves_nothing_and_stays_unpadded(x):
    model = OnCpu(rows_model("a = Abs(x)\n y = Tanh(a)"))
    assert model.padded_to({"x": x}) is None
    assert model.padded_to({"x": normal(3, 8)}) == (4, 8)
    assert model.padded_to({"x": x}) is None


def test_proofs_are_given_up_on_a_model_that_never_responds():
    model = OnCpu(rows_model("y = Sub(x, x)"))
    for seed in range(10):
        model.proof_runs = 0
        assert model.padded_to({"x": normal(3, 8, seed=seed)}) is None
    assert model.proof_runs == 0


def test_a_packed_plan_is_left_alone():
    model = OnCpu(rows_model("y = Tanh(x)"))
    name = "mgym.positions"
    inputs = [replace(model.signature.inputs[0], name=name)]
    padder = Padder(inputs, model.signature.outputs, [{name: profile["x"]} for profile in model.profiles])
    assert padder.choose({name: normal(3, 8)}, lambda feed: model.model.run({"x": feed[name]})) is None


def last_profile(engine):
    """Return the index of the profile on which the engine last ran."""
    return next(reversed(engine._pool.contexts.values())).profile


@pytest.mark.gpu
def test_an_engine_pads_texts_and_repeats_its_results():
    built = TensorRTBuilder(max_batch=8, opt_batch=8, seq_len=64, pins="auto").build(graphs.encoder("m.onnx"))
    with Engine(built) as engine:
        for lengths in ([50, 3, 20, 41, 7, 9, 9], [64] * 8, [9, 33, 12], [60, 2, 3, 4, 5, 6, 7, 8]):
            feed = texts(lengths, max(lengths))
            first, *repeats = (engine.run(feed, poison_outputs=True)["hidden"] for _ in range(4))
            assert last_profile(engine) > 0, lengths
            assert first.flags.c_contiguous
            assert relative_l2(first, run_exact("m.onnx", **feed)["hidden"]) < 2e-2
            for again in repeats:
                np.testing.assert_array_equal(again, first, strict=True)

        assert relative_l2(engine.run(feed, pad=False)["hidden"], first) < 2e-2
        assert last_profile(engine) == 0
        for pad in (True, False):
            assert len(engine.gpu_times(feed, 3, pad=pad)) == 3
            assert (last_profile(engine) > 0) == pad
        assert engine.layer_times(feed, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("pins", "is_padded"), [([{"batch": 4}], False), ("auto", True)])
def test_only_an_engine_with_a_ladder_pads(pins, is_padded):
    built = TensorRTBuilder(max_batch=4, pins=pins).build(graphs.mlp("m.onnx"))
    with Engine(built.engine.read_bytes()) as engine:
        engine.run({"x": normal(3, 64)})
        assert (last_profile(engine) > 0) == is_padded


@pytest.mark.gpu
def test_an_engine_whose_rows_interact_runs_them_as_they_are():
    built = TensorRTBuilder(max_batch=4, pins="auto").build(rows_model("y = Softmax<axis = 0>(x)"))
    x = normal(3, 8)
    with Engine(built) as engine:
        assert relative_l2(engine.run({"x": x})["y"], run_exact("m.onnx", x=x)["y"]) < 5e-3
        assert last_profile(engine) == 0


@pytest.mark.gpu
def test_an_output_whose_shape_depends_on_the_data_is_not_cut():
    if load_sdk().compiles_at_load:
        pytest.skip("TensorRT-RTX cannot build NonZero")
    text = "g (float[batch] x) => (float[1, n] y) { found = NonZero(x)\n y = Gather(x, found) }"
    with Engine(TensorRTBuilder(max_batch=4, pins="auto").build(graphs.write("m.onnx", text))) as engine:
        for x, count in (([1, 2, 3], 3), ([1, 0, 3], 2)):
            assert engine.run({"x": graphs.f32(x)})["y"].shape == (1, count)


@pytest.mark.gpu
def test_verify_passes_a_ladder_and_still_sees_the_general_profile(monkeypatch):
    built = TensorRTBuilder(max_batch=4, seq_len=16, pins="auto").build(graphs.encoder("m.onnx"))
    result = verify("m.onnx", built.engine)
    assert result.passed
    assert {"repeats", "rows", "padding"} <= {stage.name for stage in result.stages}

    run = Context.run

    def wrong_at_one_unpinned_shape(context, feed, poison_outputs=False):
        # The proof poisons nothing. If it saw the fault, the shape would never be padded.
        gain = 2 if poison_outputs and feed["input_ids"].shape == (3, 9) else 1
        return {name: array * gain for name, array in run(context, feed, poison_outputs).items()}

    # `run` pads this shape, so only a check of the general profile sees the fault.
    monkeypatch.setattr(Context, "run", wrong_at_one_unpinned_shape)
    assert not verify("m.onnx", built.engine).passed


@pytest.mark.gpu
def test_warming_up_compiles_every_profile_and_pins_keep_their_graphs():
    built = TensorRTBuilder(max_batch=4, pins="auto").build(graphs.mlp("m.onnx"))
    with Engine(built, cuda_graphs=2, runtime_cache="kernels") as engine:
        engine.warm_up()
        warmed = dict(engine._pool.contexts)
        assert [context.profile for context in warmed.values()] == [1, 2, 3]
        assert all(context.graph is not None for context in warmed.values())
        assert len(list(Path().glob("kernels/*"))) == int(load_sdk().compiles_at_load)
        for rows in [1, 2, 4, 3] * 2:
            x = normal(rows, 64)
            assert relative_l2(engine.run({"x": x})["logits"], run_exact("m.onnx", x=x)["logits"]) < 5e-3
        assert all(engine._pool.contexts[shapes] is context for shapes, context in warmed.items())


@pytest.mark.gpu
def test_warming_up_gives_a_shape_input_its_opt_values():
    tail = ShapeProfile("tail", (1, 1), (2, 3), (4, 4))
    with Engine(TensorRTBuilder(profiles=tail).build(graphs.shape_tensor_model("m.onnx"))) as engine:
        engine.warm_up()
        assert list(engine._pool.contexts) == [((8, 24), (2, 3), (), (24,))]
