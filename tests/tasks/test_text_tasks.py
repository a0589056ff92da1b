"""Each task's answers, on models whose outputs are written out by hand."""

import numpy as np
import pytest

from modelgym_cli import InputError, Pipeline
from tests.support import answering
from tests.support.answering import write_json

SUMMED = "logits = ReduceSum<keepdims = 0>(rows, axis1)"


def table(width, **rows):
    values = np.zeros((len(answering.WORDS), width))
    for word, row in rows.items():
        values[answering.WORDS.index(word)] = row
    return values


def write_config(head, labels, **more):
    write_json("config.json", {"architectures": [f"BertFor{head}"], "id2label": dict(enumerate(labels)), **more})


@pytest.mark.parametrize(
    ("problem_type", "scores"),
    [(None, [0.1, 0.9]), ("multi_label_classification", [0.5, 0.9]), ("regression", [0, np.log(9)])],
)
def test_classification(problem_type, scores):
    write_config("SequenceClassification", ["no", "yes"], problem_type=problem_type)
    with Pipeline(answering.lookup(table(2, a=[0, np.log(9)], b=[5, 0]), "batch, 2", SUMMED)) as classify:
        first, second = classify(["a", "b c"])
        assert (classify.task, classify.labels) == ("text-classification", ("no", "yes"))
    assert (first.label, first.class_id, second.label) == ("yes", 1, "no")
    np.testing.assert_allclose([*first.scores, first.score], [*scores, scores[1]], rtol=1e-6)


def test_the_labels_of_another_model_are_refused():
    write_config("SequenceClassification", "xyz")
    with pytest.raises(InputError, match=r"scores 2 classes, but its config\.json names 3"):
        Pipeline(answering.lookup(table(2), "batch, 2", SUMMED))(["a"])


@pytest.mark.parametrize(
    ("config", "score"),
    [({}, 0.9), ({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}, np.log(9))],
)
def test_reranking(config, score):
    write_config("SequenceClassification", ["LABEL_0"], **config)
    with Pipeline(answering.lookup(table(1, b=[np.log(9)]), "batch, 1", SUMMED)) as rerank:
        assert rerank([("a", "b")]) == [pytest.approx(score)]
        with pytest.raises(InputError, match="scores pairs"):
            rerank(["a"])


def test_entities():
    write_config("TokenClassification", ["O", "B-PER", "I-PER", "I-LOC"])
    b_per, i_per, i_loc = 30 * np.eye(4)[1:]
    with Pipeline(answering.lookup(table(4, a=b_per, b=i_per, c=i_loc), "batch, sequence, 4")) as tag:
        found, none = tag(["é a  b a c d b", "d"])
    spans = [(entity.label, entity.start, entity.end, entity.text) for entity in found]
    assert spans == [("PER", 2, 6, "a  b"), ("PER", 7, 8, "a"), ("LOC", 9, 10, "c"), ("PER", 13, 14, "b")]
    assert none == []


@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_pooling_is_that_of_an_export(mode):
    import torch

    from modelgym_cli.export.pooling import _pool

    texts = answering.sentences(5)
    vectors = Pipeline(answering.encoder("tokens"), pooling=mode)(texts)
    for vector, tokens in zip(vectors, answering.each_alone(texts), strict=True):
        expected = _pool(mode, torch.from_numpy(tokens)[None], torch.ones(1, len(tokens), 1))[0]
        np.testing.assert_allclose(vector, expected, atol=1e-5)


def test_token_vectors_are_pooled_as_the_modules_say():
    model = answering.encoder("tokens")
    with pytest.raises(InputError, match="--pooling mean"):
        Pipeline(model, task="embedding")
    modules = [{"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in ("Pooling", "Normalize")]
    write_json("modules.json", modules)
    write_json("Pooling/config.json", {"pooling_mode_cls_token": True})
    write_json("sentence_bert_config.json", {"max_seq_length": 5, "do_lower_case": True})
    write_json("config_sentence_transformers.json", {"prompts": {"query": "p "}, "default_prompt_name": "query"})
    first = answering.each_alone(["p a b"])[0][0]
    np.testing.assert_allclose(Pipeline(model, task="embedding")("A B C"), first / np.linalg.norm(first), atol=1e-6)
    write_json("modules.json", [*modules, {"path": "d", "type": "Dense"}])
    with pytest.raises(InputError, match="lacks the model's Dense"):
        Pipeline(model, task="embedding")
