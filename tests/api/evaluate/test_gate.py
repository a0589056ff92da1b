"""The verdict, the reports, and each kind of candidate."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from modelgym_cli import InputError, calibrate, evaluate, read_table
from tests.api.evaluate import models
from tests.support import graphs


@pytest.fixture
def pair():
    """Return a right model, and one that takes "bad film" for praise."""
    return models.sentiment("m.onnx"), models.sentiment("worse.onnx", film=[0, 2])


def test_a_drop_over_the_limit_fails(pair, mgym):
    words = ["eval", *pair, "--data", models.reviews(), "--json"]
    result = mgym(*words, "--max-drop", "0.2", code=1).json
    wanted = {"passed": False, "metric": "accuracy", "samples": 40, "source": 1, "candidate": 0.75, "drop": 0.25}
    assert wanted.items() <= result.items()
    assert result["interval"] == pytest.approx([0.125, 0.4], abs=0.03)
    assert not result["source_at_chance"]
    assert [change["place"] for change in result["changed"]] == [f"rows.csv, line {line}" for line in range(32, 42)]
    assert list(result["changed"][0].values())[1:] == ["bad film", "NEGATIVE", "NEGATIVE", "POSITIVE", "worse"]
    assert mgym(*words, "--max-drop", "0.25").json["passed"]
    assert mgym(*words).json["passed"]
    assert "One point is 0.01" in mgym(*words, "--max-drop", "1").json["notes"][0]
    assert mgym(*words, "--metric", "F1").json["candidate"] == pytest.approx((0.8 + 2 / 3) / 2)


def test_a_better_candidate_passes(pair):
    result = evaluate(*reversed(pair), data=models.reviews(), max_drop=0)
    assert result and result.drop == -0.25 and result.count("better") == 10


@pytest.mark.parametrize("labels", [("0", "1"), ("Negative", "POSITIVE"), ("0.0", "positive"), ("FALSE", "TRUE")])
def test_labels_are_numbers_or_names(pair, labels):
    assert evaluate(*pair, data=models.reviews(labels=labels)).candidate == 0.75


@pytest.mark.parametrize("label", ["neutral", "2", "-1", "0.5", ""])
def test_a_label_that_the_model_lacks_is_refused(pair, label):
    with pytest.raises(InputError, match=r"rows.csv, line 2(: .* is not one of the model's classes| has no label)"):
        evaluate(*pair, data=models.reviews(labels=("0", label)))


def test_a_source_at_chance_is_said(pair, mgym):
    data = models.reviews(labels=("1", "0"))
    outcome = mgym("eval", *pair, "--data", data, "--max-drop", "0", "--junit", "j.xml", "--report", "r.html", "-q")
    assert outcome.stdout.startswith("Passed, but the source is not clearly above chance")
    assert "line 2, the label is 'NEGATIVE' and the source's answer is 'POSITIVE'" in outcome.stdout
    assert all("not clearly above chance" in Path(name).read_text() for name in ("j.xml", "r.html"))


def test_nan_never_passes(pair):
    broken = models.sentiment("nan.onnx", film=[np.nan, 0])
    result = evaluate(pair[0], broken, data=models.reviews(), report="r.html")
    assert not result and "NaN or infinity for 10 of the samples, first at rows.csv, line 32" in result.problem
    with pytest.raises(InputError, match="The source model itself gives NaN"):
        evaluate(broken, pair[0], data="rows.csv", junit="j.xml")
    assert ElementTree.parse("j.xml").getroot().get("errors") == "1"


def test_both_models_see_the_same_tokens(pair, mgym):
    data = models.write_rows("rows.csv", "text,label", "film film bad good good,0", "good,1")
    words = ["eval", pair[0], "--no-engine", "--data", data, "--json"]
    assert mgym(*words).json["source"] == 0.5
    outcome = mgym(*words, "--seq-len", "3")
    assert outcome.stderr.count("cut to 3 tokens") == 1
    cut = outcome.json
    assert (cut["source"], cut["candidate"], cut["truncated"]) == (1, 1, 1)


def test_users_text_stays_text(pair, mgym):
    data = models.write_rows(
        "rows.jsonl", {"text": "bad film <script>\x1b[2J", "label": 0}, {"text": "good", "label": 1}
    )
    outcome = mgym("eval", *pair, "--data", data, "--max-drop", "0", "--report", "r.html", "--junit", "j.xml", code=1)
    assert r"<script>\x1b[2J" in outcome.stdout
    assert r"&lt;script&gt;\x1b[2J" in Path("r.html").read_text()
    assert "0.5000" in ElementTree.parse("j.xml").find("testcase/failure").get("message")


def test_a_users_own_metric(pair):
    Path("mine.py").write_text(
        "def false_praise(labels, answers):\n"
        "    return sum(answer > label for label, answer in zip(labels, answers))\n"
        "false_praise.lower_is_better = True\n"
        "def broken(labels, answers):\n"
        "    return 1 / 0\n"
    )
    result = evaluate(*pair, data=models.reviews(), metric="mine.py:false_praise", max_drop=5)
    assert (result.source, result.candidate, result.drop, result.passed) == (0, 10, 10, False)
    with pytest.raises(InputError, match=r"mine.py:5 raised ZeroDivisionError"):
        evaluate(*pair, data="rows.csv", metric="mine.py:broken")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric", "acuracy"], "Did you mean 'accuracy'"),
        (["--metric", "wer"], "does not suit"),
        (["--max-drop", "nan"], "--max-drop is nan"),
        (["--label-column", "gold"], "no one column 'gold'"),
        (["--precision", "bf16"], "do not apply"),
        (["--report", "rows.csv"], "rows.csv"),
    ],
)
def test_bad_flags(pair, mgym, flags, message):
    assert message in mgym("eval", *pair, "--data", models.reviews(), *flags, code=2).stderr


def test_samples_are_chosen_at_random(pair):
    results = [evaluate(*pair, data=models.reviews(), samples=20, seed=seed) for seed in (0, 0, 1)]
    assert results[0].samples == 20 and results[0].changed, "the first 20 are all positive"
    assert results[0] == results[1] and results[0].changed != results[2].changed


def spoiled_table(model, data):
    """Write a table whose scales are all 16 times too large."""
    calibrate(model, data, "good.cache")
    table = read_table("good.cache")
    spoiled = replace(table, scales={name: 16 * (scale or 0.05) for name, scale in table.scales.items()})
    Path("bad.cache").write_bytes(spoiled.to_cache())
    return "bad.cache"


def test_no_engine_passes_fp16_and_fails_a_bad_table(mgym):
    model = graphs.mlp("m.onnx")
    data = models.labelled_vectors(model)
    words = ["eval", model, "--no-engine", "--data", data, "--max-drop", "0.02", "--json"]
    assert mgym(*words).json["source"] == 1
    assert mgym(*words, "--int8", "--calib-table", spoiled_table(model, data), code=1).json["interval"][0] > 0.02


@pytest.mark.gpu
def test_an_engine_passes_in_fp16_and_fails_with_a_bad_table(mgym):
    model = graphs.mlp("m.onnx")
    data = models.labelled_vectors(model)
    words = ["eval", model, "--data", data, "--max-drop", "0.02", "--json"]
    mgym("build", model)
    assert mgym(*words).json["engine_ran"]
    mgym("build", model, "--int8", "--calib-table", spoiled_table(model, data), "-o", "bad.engine")
    assert mgym(*words, "bad.engine", code=1).json["drop"] > 0.1
    assert "int8" in mgym(*words, "bad.engine", "--no-engine", code=1).json["candidate_name"]


@pytest.mark.gpu
def test_the_source_is_cut_where_the_engine_is(pair, mgym):
    data = models.write_rows("rows.csv", "text,label", "film film film bad good good,0", "good,1")
    mgym("build", pair[0], "--seq-len", "4")
    result = evaluate(pair[0], data=data)
    assert (result.source, result.candidate, result.truncated) == (1, 1, 1)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "mine.py", "m.engine.json"])
def test_a_report_replaces_nothing_that_is_read(pair, name):
    models.write_rows("mine.py", "def one(labels, answers): return 1")
    with pytest.raises(InputError, match="is also an input"):
        evaluate(pair[0], data=models.reviews(), metric="mine.py:one", report=name)
