"""`Engine` on a packed plan."""

from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import Engine, InputError
from modelgym_cli.tensors.packing import Packing
from tests.support import graphs, packed_graphs
from tests.tuning.helpers import texts

pytestmark = pytest.mark.gpu

MIXED = np.random.default_rng(0).integers(1, 33, 60)


@pytest.fixture
def engine(mgym):
    """The hand-packed graph, with a ladder of one step."""
    shapes = ["--dim", "rows=1:4:4", "--dim", "texts=1:16:16", "--pin", "rows=1,texts=1"]
    mgym("build", packed_graphs.packed("m.onnx"), "--precision", "fp32", "--no-tf32", *shapes)
    with Engine("m.engine") as loaded:
        yield loaded


def test_any_number_of_texts_give_the_padded_models_results_each_time(engine):
    assert [spec.name for spec in engine.inputs] == ["input_ids", "attention_mask"]
    assert engine.profiles[0]["attention_mask"].max == (4, 32)
    assert (engine.packing.row_length, engine.packing.ladder) == (32, (1,))
    for lengths in ([1], [32], [32] * 13, [1] * 40, MIXED):
        feed = texts(lengths, 32)
        # Contexts are made, then graphs are recorded, then they are replayed.
        for _ in range(4):
            feed["input_ids"] = np.roll(feed["input_ids"], 1)
            packed_graphs.assert_matches_padded(engine.run(feed, poison_outputs=True), feed, atol=1e-3)
    packed_graphs.assert_matches_padded(engine.run_ragged(feed), feed, atol=1e-3)


def test_warming_up_runs_the_packed_profiles(engine):
    engine.warm_up()
    assert [context.profile for context in engine._pool.contexts.values()] == [0, 1]


def test_times_cover_every_run(engine):
    one_run, ten_runs = texts([32] * 4, 32), texts([32] * 40, 32)
    times = engine.gpu_times(ten_runs, 20)
    assert len(times) == 20
    assert np.median(times) > 3 * np.median(engine.gpu_times(one_run, 20))
    assert sum(engine.layer_times(ten_runs, 5).values()) > 3 * sum(engine.layer_times(one_run, 5).values())


def test_it_still_runs_after_a_refusal_or_an_interrupt(engine, monkeypatch):
    feed = texts(MIXED, 32)
    with pytest.raises(InputError, match="packs its texts on the host"):
        engine.run_on_device(feed)
    with pytest.raises(InputError, match="Row 1 has 40 tokens"):
        engine.run(texts([3, 40]))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Packing, "unpack", interrupt)
        engine.run(feed)
    packed_graphs.assert_matches_padded(engine.run(feed), feed, atol=1e-3)


def test_an_engine_from_build_pack_is_run_verified_timed_and_described(mgym):
    mgym("build", packed_graphs.padded("m.onnx"), "--pack", "--seq-len=32", "--max-batch=4", "--pin=batch=2")
    feed = texts(MIXED, 32)
    expected = graphs.run_exact("m.onnx", **feed)
    expected["by_text"] *= feed["attention_mask"][..., None]
    with Engine("m.engine") as engine:
        actual = engine.run(feed)
    for name in ("first", "mean", "by_text"):
        assert max(map(graphs.relative_l2, actual[name], expected[name])) < 1e-2, name

    stages = mgym("verify", "m.onnx", "--json").json["stages"]
    assert [stage["name"] for stage in stages] == ["graph", "engine", "repeats", "neighbours", "company"]

    np.savez("d.npz", **feed)
    flags = ["--data=d.npz", "--backends=trt", "--batch-sizes=50", "--runs=8", "--layers", "--json"]
    (timing,) = mgym("bench", "m.onnx", *flags).json["timings"]
    assert timing["batch"] == 50
    assert timing["gpu"]["median"] > 0
    assert timing["layers"]

    Path("m.engine.json").unlink()
    assert mgym("inspect", "m.engine", "--json").json["packing"] == {"row_length": 32, "ladder": [2]}
    assert mgym("verify", "m.onnx", "m.engine", "--json").json["stages"][-1]["name"] == "company"
