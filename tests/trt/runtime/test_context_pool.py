"""Which context serves a run, and which shapes keep a CUDA graph."""

from pathlib import Path

import pytest

from modelgym_cli import Engine, TensorRTBuilder
from tests.support import graphs
from tests.support.graphs import normal, relative_l2, run_exact

pytestmark = pytest.mark.gpu


def test_replayed_graphs_see_new_inputs_and_new_shapes(mlp_engine):
    results = []
    for seed, batch in enumerate([2, 2, 2, 32, 32, 32, 1, 2, 2]):
        x = normal(batch, 64, seed=seed)
        results.append((mlp_engine.run({"x": x})["logits"], run_exact("m.onnx", x=x)["logits"]))
    assert mlp_engine._pool.contexts[((2, 64),)].graph is not None
    # Compared last, to show that a later run does not write over an earlier result.
    assert max(relative_l2(*pair) for pair in results) < 5e-3


def run_and_check(engine, batches):
    for seed, batch in enumerate(batches):
        x = normal(batch, 64, seed=seed)
        assert relative_l2(engine.run({"x": x})["logits"], run_exact("m.onnx", x=x)["logits"]) < 5e-3


def has_graph_by_batch(engine):
    return {shapes[0][0]: context.graph is not None for shapes, context in engine._pool.contexts.items()}


def test_shapes_that_come_back_keep_their_graphs_up_to_the_bound():
    with Engine(TensorRTBuilder().build(graphs.mlp("m.onnx")), cuda_graphs=3) as engine:
        run_and_check(engine, [1, 2, 3] * 4)
        assert has_graph_by_batch(engine) == {1: True, 2: True, 3: True}

        # The first new shape evicts the least recently used graph. The rest take over that context, which has none.
        run_and_check(engine, [4, 5, 6, 7] * 3)
        assert has_graph_by_batch(engine) == {2: True, 3: True, 7: False}

        run_and_check(engine, [1, 2] * 3)
        assert has_graph_by_batch(engine) == {1: True, 2: True, 3: True}


def test_more_pins_than_graphs_leave_room_for_other_shapes():
    built = TensorRTBuilder(pins=[{"batch": batch} for batch in (1, 2, 3)]).build(graphs.mlp("m.onnx"))
    with Engine(built, cuda_graphs=2) as engine:
        run_and_check(engine, [1, 2, 3, 5, 6] * 4)
        assert has_graph_by_batch(engine) == dict.fromkeys([1, 2, 3, 5, 6], True)


def test_a_plan_in_memory_and_the_narrowest_profile():
    plan = TensorRTBuilder(pins=[{"batch": 4}]).build_plan(graphs.mlp("m.onnx"))
    with Engine(plan) as engine:
        for batch, profiles in ((4, [1]), (5, [1, 0])):
            x = normal(batch, 64)
            assert relative_l2(engine.run({"x": x})["logits"], run_exact("m.onnx", x=x)["logits"]) < 5e-3
            assert [context.profile for context in engine._pool.contexts.values()] == profiles
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]
