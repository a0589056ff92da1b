"""Each metric equals the library that its field reports with, also on a resample."""

import numpy as np
import pytest

from modelgym_cli.metrics.quality import classes, coco, correlation, ranking, words

SAMPLES = 40


@pytest.fixture(params=[0, 1, 2])
def rng(request):
    return np.random.default_rng(request.param)


def assert_equals_peer(prepare, peer, labels, answers, rng):
    score = prepare(labels, answers)
    for weights in (np.ones(len(labels), int), rng.integers(3, size=len(labels))):
        drawn = np.repeat(np.arange(len(labels)), weights)
        wanted = peer([labels[index] for index in drawn], [answers[index] for index in drawn])
        assert wanted != 0
        assert score(weights) == pytest.approx(wanted, abs=1e-9)


def test_accuracy_and_macro_f1(rng):
    metrics = pytest.importorskip("sklearn.metrics")
    # One class is never a label, and one is never an answer.
    labels, answers = rng.choice(list("abcd"), SAMPLES).tolist(), rng.choice(list("bcde"), SAMPLES).tolist()
    assert_equals_peer(classes.accuracy, metrics.accuracy_score, labels, answers, rng)
    assert_equals_peer(classes.macro_f1, lambda *both: metrics.f1_score(*both, average="macro"), labels, answers, rng)


def test_micro_f1(rng):
    metrics = pytest.importorskip("sklearn.metrics")
    labels, answers = ([set(np.flatnonzero(row)) for row in rng.random((SAMPLES, 5)) < 0.3] for _ in range(2))

    def peer(*both):
        tables = [[[member in row for member in range(5)] for row in rows] for rows in both]
        return metrics.f1_score(*tables, average="micro")

    assert_equals_peer(classes.micro_f1, peer, labels, answers, rng)


def test_spearman_with_ties(rng):
    stats = pytest.importorskip("scipy.stats")
    labels = rng.integers(6, size=SAMPLES)
    answers = np.round(labels + 2 * rng.normal(size=SAMPLES), 1)
    assert_equals_peer(correlation.spearman, lambda *both: stats.spearmanr(*both).statistic, labels, answers, rng)


@pytest.mark.parametrize(
    ("metric", "measure"),
    [(ranking.ndcg, "ndcg_cut"), (ranking.recall, "recall"), (ranking.average_precision, "map_cut")],
)
@pytest.mark.parametrize("depth", [5, 100])
def test_ranking(metric, measure, depth, rng):
    pytrec_eval = pytest.importorskip("pytrec_eval")
    documents = [f"d{number}" for number in range(30)]
    grades = [3, 1, 2, 0, 0, 1, 1, 2]
    labels = [dict(zip(rng.permutation(documents).tolist(), grades[: 1 + n % 8], strict=False)) for n in range(SAMPLES)]
    answers = [rng.permutation(documents).tolist()[:20] for _ in range(SAMPLES)]

    def peer(labels, answers):
        evaluator = pytrec_eval.RelevanceEvaluator({str(n): x for n, x in enumerate(labels)}, {f"{measure}.{depth}"})
        run = {str(n): {name: -float(rank) for rank, name in enumerate(found)} for n, found in enumerate(answers)}
        return np.mean([values[f"{measure}_{depth}"] for values in evaluator.evaluate(run).values()])

    assert_equals_peer(lambda *both: metric(*both, depth), peer, labels, answers, rng)


def test_word_error_rate(rng):
    jiwer = pytest.importorskip("jiwer")
    labels = [" ".join(rng.choice(list("abc"), rng.integers(1, 9))) for _ in range(SAMPLES)]
    answers = [" ".join(rng.choice(list("abc"), rng.integers(0, 9))) for _ in range(SAMPLES)]
    assert_equals_peer(words.word_error_rate, jiwer.wer, labels, answers, rng)


def test_case_and_punctuation_are_not_word_errors():
    text = "'Well,' she said: \N{LEFT DOUBLE QUOTATION MARK}it\N{RIGHT SINGLE QUOTATION MARK}s half-past TWO.\""
    assert words.words_of(text) == ["well", "she", "said", "it's", "half", "past", "two"]


def drawn_images(rng):
    """Return true objects, some of them crowds, and found ones that are near them, repeated or stray."""

    def box():
        corner = rng.uniform(0, 60, 2)
        return np.concatenate([corner, corner + rng.uniform(20, 60, 2)])

    labels, answers = [], []
    for image in range(12):
        true = [{"label": int(rng.integers(1, 4)), "box": box(), "is_crowd": rng.random() < 0.2} for _ in range(image)]
        near = [{"label": each["label"], "box": each["box"] + rng.normal(0, 2, 4)} for each in true[1:] + true[::3]]
        stray = [{"label": int(rng.integers(1, 5)), "box": box()} for _ in range(450 if image == 5 else 3)]
        labels.append(true)
        answers.append([{**each, "score": rng.random()} for each in near + stray])
    return labels, answers


def test_coco_map(rng):
    library = pytest.importorskip("faster_coco_eval")

    def annotations(images):
        for image, objects in enumerate(images, start=1):
            for each in objects:
                x1, y1, x2, y2 = each["box"].tolist()
                shape = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
                kind = {"score": each["score"]} if "score" in each else {"iscrowd": int(each["is_crowd"])}
                yield {"image_id": image, "category_id": each["label"], **shape, **kind}

    def peer(labels, answers):
        true = library.COCO(
            {
                "images": [{"id": image + 1} for image in range(len(labels))],
                "categories": [{"id": number} for number in range(1, 5)],
                "annotations": [{"id": number, **each} for number, each in enumerate(annotations(labels), start=1)],
            }
        )
        evaluation = library.COCOeval_faster(true, true.loadRes(list(annotations(answers))), "bbox")
        evaluation.run()
        return evaluation.stats[0]

    assert_equals_peer(coco.mean_average_precision, peer, *drawn_images(rng), rng)
