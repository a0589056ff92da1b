"""The stages that show whether a packed model keeps its texts apart."""

import pytest

from modelgym_cli import ShapeSettings, verify
from modelgym_cli.api.verify.neighbours import counts_by_step, short_texts
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.packing import PackedRunner
from tests.support import packed_graphs
from tests.tuning.helpers import texts


def checked(runner):
    result = verify(packed_graphs.padded("m.onnx"), runner, shapes=ShapeSettings(seq_len=32))
    return result, {stage.name: stage.passed for stage in result.stages}


def test_a_right_packed_model_passes_though_it_gives_zeros_under_the_padding():
    _, stages = checked(packed_graphs.runner(packed_graphs.profiles(8, (1, 8))))
    assert stages == {"engine": True, "repeats": True, "neighbours": True, "company": True}


def test_a_leak_of_one_percent_is_caught():
    result, stages = checked(packed_graphs.runner(leak=0.01))
    assert not stages["neighbours"]
    assert "packing" in result.blame
    assert "without --pack" in result.advice[-1]


def test_a_leak_too_small_for_the_limit_on_the_engine_is_caught():
    result, stages = checked(packed_graphs.runner(leak=0.001))
    assert [name for name, passed in stages.items() if not passed] == ["neighbours"]
    assert result.blame == ("packing",)


def test_a_result_that_depends_on_the_number_of_texts_is_caught():
    runner = packed_graphs.runner()
    run = runner.run
    runner.run = lambda feed, **_: {name: array * (1 + 0.1 * (len(array) == 1)) for name, array in run(feed).items()}
    _, stages = checked(runner)
    assert (stages["neighbours"], stages["company"]) == (True, False)


@pytest.mark.parametrize("step", [1, 3, 12])
def test_a_fault_in_one_step_of_the_ladder_is_caught(step):
    inner = CpuModel.exact(Source.open(packed_graphs.packed("packed.onnx")).model)
    run = inner.run
    inner.run = lambda feed, **_: {
        name: array * (1 + 0.1 * (len(feed["input_ids"]) == step)) for name, array in run(feed).items()
    }
    _, stages = checked(PackedRunner(inner, packed_graphs.profiles(16, (1, 2, 3, 8, 12, 16))))
    assert not stages["company"]


@pytest.mark.parametrize("lengths", [[32], [1], [3, 32, 9]])
def test_any_case_gives_texts_that_share_rows(lengths):
    packing = packed_graphs.runner().packing
    (run,) = packing.runs(short_texts(texts(lengths, 32), packing))
    assert run.feed["attention_mask.segments"].max(axis=1).min() > 1


@pytest.mark.parametrize("lengths", [[32], [1], [3, 32, 9]])
def test_any_case_reaches_each_step_of_the_ladder(lengths):
    ladder = (1, 2, 3, 5, 8, 12, 16)
    packing = packed_graphs.runner(packed_graphs.profiles(16, ladder)).packing
    assert tuple(counts_by_step(short_texts(texts(lengths, 32), packing), packing)) == ladder


def test_with_no_engine_the_packed_graph_is_checked_and_inspect_gives_the_ladder(mgym):
    mgym("build", packed_graphs.padded("m.onnx"), "--pack", "--seq-len=32", "--max-batch=2")
    stages = mgym("verify", "m.onnx", "m.engine", "--no-engine", "--json").json["stages"]
    assert [stage["name"] for stage in stages] == ["graph", "neighbours", "company"]
    assert all(len(stage["outputs"]) == 3 for stage in stages)
    assert "in rows of 32 tokens, with exact profiles for 1, 2 rows" in mgym("inspect", "m.engine").stdout
