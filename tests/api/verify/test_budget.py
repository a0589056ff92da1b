"""Each limit that the user gives replaces the default that it names, and no other."""

import pytest

from modelgym_cli import InputError, verify
from tests.support import faults, graphs, heads


def check(make, fault, **budget):
    path = make("m.onnx")
    result = verify(path, faults.Planted(path, fault), **budget)
    return next(stage for stage in result.stages if stage.name == "engine").outputs[0]


def test_max_error_tightens_and_loosens(mgym):
    strict = mgym("verify", graphs.mlp("m.onnx"), "--no-engine", "--max-error", 1e-5, "--json", code=1).json
    assert strict["blame"] == ["precision"]
    assert strict["stages"][0]["outputs"][0]["limit"] == 1e-5
    assert check(graphs.mlp, faults.output(lambda y: y * 1.1), max_error=0.2).passed


def test_max_error_leaves_the_answers_judged():
    assert "top classes changed" in check(heads.classifier, faults.noisy(0.5), max_error=5).problem
    assert check(heads.classifier, faults.noisy(0.5), max_error=5, min_agreement=0.3).passed


def test_min_cosine_alone_judges_an_embedding_but_not_its_length():
    assert check(heads.embedder, faults.noisy(0.01), min_cosine=0.99).passed
    assert "the cosine is 0.99" in check(heads.embedder, faults.noisy(0.01), min_cosine=0.9999).problem
    assert "length is off" in check(heads.embedder, faults.output(lambda y: y * 2), min_cosine=0.99).problem


def test_min_cosine_leaves_other_outputs_their_limit_on_error():
    assert "relative L2" in check(heads.classifier, faults.output(lambda y: y * 2), min_cosine=0.99).problem


def test_min_agreement_replaces_the_equality_of_discrete_values():
    corner_cleared = faults.output(faults.put((..., 0, 0), False))
    assert check(heads.threshold_mask, corner_cleared, min_agreement=0.95).passed
    assert "are the source's" in check(heads.threshold_mask, corner_cleared, min_agreement=0.999).problem


def test_an_ignored_output_is_not_judged():
    path = heads.detr("m.onnx")
    engine = faults.Planted(path, faults.output(lambda y: -y))
    result = verify(path, engine, ignore_output="pred_*")
    assert result.passed
    assert {output.name for stage in result.stages for output in stage.outputs} == {"logits"}


@pytest.mark.parametrize(
    ("make", "budget", "cause"),
    [
        (heads.detr, {"ignore_output": ["boxes"]}, "matches no output"),
        (heads.detr, {"ignore_output": ["*"]}, "leaves no output"),
        (heads.embedder, {"min_agreement": 0.9}, "no answers to count"),
        (heads.reranker, {"min_cosine": 0.9}, "no vectors to compare"),
        (heads.embedder, {"min_cosine": 99}, "--min-cosine is 99"),
        (heads.embedder, {"max_error": float("nan")}, "--max-error is nan"),
    ],
)
def test_a_limit_that_cannot_apply_is_refused(make, budget, cause):
    with pytest.raises(InputError, match=cause):
        verify(make("m.onnx"), no_engine=True, **budget)


def test_build_checks_with_a_budget_and_real_samples(mgym):
    graphs.write_samples("d.npz", graphs.mlp("m.onnx"), count=20)
    flags = ("--verify", "--no-engine", "--verify-data", "d.npz", "--json")
    checked = mgym("build", "m.onnx", *flags).json["verify"]
    assert checked["inputs"] == "real"
    assert checked["samples"] == 20
    assert not mgym("build", "m.onnx", *flags, "--max-error", 1e-6, code=1).json["verify"]["passed"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-error 0.1", "--max-error has no use without --verify"),
        ("--no-engine", "--no-engine has no use without --verify"),
        ("--verify --verify-data absent.npz", "absent.npz does not exist"),
        ("--verify --ignore-output z", "matches no output"),
        ("--verify --no-engine --delete-onnx", "before its engine has ever been run"),
    ],
)
def test_build_refuses_an_unusable_check_before_it_builds(mgym, tmp_path, flags, cause):
    assert cause in mgym("build", graphs.mlp("m.onnx"), *flags.split(), code=2).stderr
    assert not (tmp_path / "m.engine").exists()
