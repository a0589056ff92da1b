import numpy as np
import onnx_ir as ir
import pytest

from modelgym_cli import InputError, ShapeProfile
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.feeds import shapes_of
from modelgym_cli.tensors.packing import POSITIONS, TOKENS, PackedRunner, Packing, is_packed
from modelgym_cli.tensors.profiles import best_profile
from modelgym_cli.tensors.signature import TensorSpec
from tests.support import packed_graphs
from tests.tuning.helpers import texts

MIXED = np.random.default_rng(0).integers(1, 33, 50)


def test_the_packed_tensors_are_as_documented():
    inputs = [
        TensorSpec("ids", "int64", (None, 4)),
        TensorSpec("mask.segments", "int32", (None, 4)),
        TensorSpec(POSITIONS, "int32", (None, 4)),
        TensorSpec(TOKENS, "int32", (None, 4)),
    ]
    profile = {spec.name: ShapeProfile(spec.name, (1, 4), (4, 4), (4, 4)) for spec in inputs}
    packing = Packing(inputs, [], [profile])
    assert is_packed(inputs)
    assert not is_packed(packing.inputs)
    ids = np.array([[1, 9, 9], [2, 3, 4], [5, 6, 9]])
    (run,) = packing.runs({"ids": ids, "mask": (ids != 9).astype(np.int32)})
    assert {name: array.tolist() for name, array in run.feed.items()} == {
        "ids": [[2, 3, 4, 1], [5, 6, 1, 1]],
        "mask.segments": [[1, 1, 1, 2], [1, 1, 0, 0]],
        POSITIONS: [[0, 1, 2, 0], [0, 1, 0, 0]],
        TOKENS: [[0, 1, 2, -1], [3, -1, -1, -1], [4, 5, -1, -1], [4, 5, -1, -1]],
    }
    assert [run.feed[spec.name].dtype for spec in inputs] == [spec.dtype for spec in inputs]


@pytest.mark.parametrize("profiles", [None, packed_graphs.profiles(3), packed_graphs.profiles(4, (1, 4))])
@pytest.mark.parametrize("lengths", [[1], [32], [32, 1, 32], [1] * 40, MIXED])
def test_results_are_the_padded_models_in_the_same_order(profiles, lengths):
    runner = packed_graphs.runner(profiles)
    feed = texts(lengths, 32)
    packed_graphs.assert_matches_padded(runner.run(feed), feed)
    if profiles:
        fitted = {best_profile(profiles, shapes_of(run.feed)) for run in runner.packing.runs(feed)}
        assert (0 in fitted) == (len(profiles) == 1)


@pytest.mark.parametrize("width", [9, 50])
def test_the_padded_width_need_not_be_the_rows(width):
    feed = texts([9, 2, 5], width)
    actual = packed_graphs.runner().run({name: np.asfortranarray(array) for name, array in feed.items()})
    assert actual["by_text"].shape == (3, width, 16)
    cut = {name: array[:, :9] for name, array in feed.items()}
    packed_graphs.assert_matches_padded(actual | {"by_text": actual["by_text"][:, :9]}, cut)


def test_it_shows_the_sources_tensors_and_its_own_ladder():
    runner = packed_graphs.runner(packed_graphs.profiles(4, (4, 1)))
    assert [(spec.name, spec.shape_text()) for spec in (*runner.inputs, *runner.outputs)] == [
        ("input_ids", "[batch, sequence]"),
        ("attention_mask", "[batch, sequence]"),
        ("by_text", "[batch, sequence, 16]"),
        ("first", "[batch, 16]"),
        ("mean", "[batch, 16]"),
    ]
    assert [profile["attention_mask"] for profile in runner.profiles] == [
        ShapeProfile("attention_mask", (1, 1), (4, 32), (4, 32))
    ]
    assert (runner.packing.row_length, runner.packing.ladder) == (32, (1, 4))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([1] * 33, "Row 1 has 33 tokens"),
        ([], "Row 1 of 'attention_mask' has no tokens"),
        ([0, 1, 1], "Row 1 of 'attention_mask' is not ones followed by zeros"),
        ([1, 0, 1], "Row 1 of 'attention_mask' is not ones followed by zeros"),
        ([1, 2], "Row 1 of 'attention_mask' is not ones followed by zeros"),
    ],
)
def test_a_text_that_cannot_be_packed_is_refused_by_row(row, message):
    feed = texts([3, 0, 4], 40)
    feed["attention_mask"][1, : len(row)] = row
    with pytest.raises(InputError, match=message):
        packed_graphs.runner().run(feed)


def test_no_texts_and_a_model_that_only_looks_packed_are_refused():
    with pytest.raises(InputError, match=r"has shape \[0, 64\]"):
        packed_graphs.runner().run(texts([]))
    with pytest.raises(InputError, match="marks the model as packed"):
        Packing([TensorSpec(POSITIONS, "int32", (None, 4))], [])


def test_a_nan_in_one_text_stays_in_that_text():
    source = Source.open(packed_graphs.packed("packed.onnx"))
    table = source.model.graph.initializers["table"]
    weights = table.const_value.numpy().copy()
    weights[99] = np.nan
    table.const_value = ir.tensor(weights, name="table")
    runner = PackedRunner(CpuModel.exact(source.model))
    feed = texts([5, 4, 3], 8)
    feed["input_ids"] %= 99
    feed["input_ids"][1, 2] = 99
    assert np.isnan(runner.run(feed, poison_outputs=True)["mean"]).all()
    results = runner.run(feed)
    assert np.isnan(results["mean"][1]).all()
    others = {name: array[[0, 2]] for name, array in feed.items()}
    packed_graphs.assert_matches_padded({name: array[[0, 2]] for name, array in results.items()}, others)
