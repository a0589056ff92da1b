"""The gate on labelled data, in a search."""

from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import DataOptions
from modelgym_cli.settings.gate import Gate
from modelgym_cli.tuning import trial
from modelgym_cli.tuning.labelled import LabelledCheck, drop_between
from tests.api.evaluate import models
from tests.support import graphs, labelled_files


def test_the_score_step_scores_one_model():
    source, worse = models.sentiment("m.onnx"), models.sentiment("worse.onnx", film=[0, 2])
    before = trial.score(source, models.reviews())
    assert (before["metric"], before["score"], before["at_chance"]) == ("accuracy", 1, None)
    after = trial.score(source, "rows.csv", worse)
    assert drop_between(before, after) == 0.25
    assert drop_between(before | {"lower_is_better": True}, after) == -0.25
    broken = trial.score(source, "rows.csv", models.sentiment("nan.onnx", film=[np.nan, 0]))
    assert Gate(max_drop=1).miss("accuracy", drop_between(before, broken))
    assert "above chance" in trial.score(source, models.reviews(labels=("1", "0")))["at_chance"]


def test_no_score_is_reused_for_other_labels_or_another_metric():
    def digest():
        return LabelledCheck.asked_for(Gate(max_drop=0, metric="mine.py:f"), "rows.csv", None, DataOptions()).digest

    models.reviews()
    first = digest()
    models.reviews(labels=("1", "0"))
    second = digest()
    Path("mine.py").write_text("def f(labels, answers): return 1")
    assert len({first, second, digest()}) == 3


@pytest.mark.gpu
def test_a_candidate_that_loses_accuracy_does_not_win(mgym):
    model = graphs.mlp("m.onnx")
    # Only the closest calls are kept, which coarser arithmetic gets wrong.
    x = graphs.normal(20_000, 64, seed=9)
    logits = graphs.run_exact(model, x=x)["logits"]
    close = np.argsort(np.diff(np.sort(logits)[:, -2:]).ravel())[100:400]
    np.savez("close.npz", x=x[close], label=logits[close].argmax(axis=1))
    data = models.labelled_vectors(model)
    words = ["tune", model, "--data", data, "--eval-data", "close.npz", "--max-drop", "0.02", "--report", "r.html"]
    result = mgym(*words, "--json").json
    found = {each["name"]: each for each in result["candidates"]}
    assert (result["metric"], result["source_score"], result["budget"]["max_error"]) == ("accuracy", 1, None)
    assert found[result["winner"]]["drop"] <= 0.02
    assert any("its accuracy is worse by" in each["reason"] for each in found.values())
    assert "Drop from 1.0000" in Path("r.html").read_text()


def digest_of_data(path):
    return LabelledCheck.asked_for(Gate(max_drop=0), path, None, DataOptions()).digest


@pytest.mark.parametrize("write", labelled_files.NAMING_OTHERS)
def test_a_score_is_not_resumed_after_a_file_that_the_data_names_has_changed(write):
    data, named = write()
    before = digest_of_data(data)
    named.write_text(named.read_text() + "\n")
    assert digest_of_data(data) != before


def test_a_score_is_not_resumed_after_a_sample_has_moved_to_another_class():
    Path("pets/cat").mkdir(parents=True)
    Path("pets/cat/1.png").write_text("pixels")
    before = digest_of_data("pets")
    Path("pets/cat").rename("pets/dog")
    assert digest_of_data("pets") != before
