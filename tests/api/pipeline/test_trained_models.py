"""Answers equal those of each trained model's own library."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import InputError, Pipeline
from modelgym_cli.data.audio import read_audio

pytestmark = [pytest.mark.hub, pytest.mark.slow]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "Ada Lovelace worked with Charles Babbage in London.",
    "ok",
    "A dull, lifeless film that Warner Bros. should never have made.",
    "Zoë Saldaña 😀 flew from São Paulo to 東京 with Lufthansa, and loved it!",
    "Angela Merkel met Emmanuel Macron Nicolas Sarkozy at the United Nations in New York.",
]
# The first is past MiniLM's 256 tokens, and the second past BERT's 512.
LONG = [" ".join(TEXTS * 5), " ".join(TEXTS * 12)]


def exported(mgym, name):
    mgym("export", name, "-o", "m.onnx")
    return "m.onnx"


def library_pipeline(task, name, **options):
    return pytest.importorskip("transformers").pipeline(task, name, device="cpu", **options)


@pytest.fixture(scope="module")
def minilm_vectors():
    return pytest.importorskip("sentence_transformers").SentenceTransformer(MINILM, device="cpu").encode(TEXTS + LONG)


def test_embeddings(mgym, minilm_vectors):
    with Pipeline(exported(mgym, MINILM)) as embed:
        np.testing.assert_allclose(embed(TEXTS + LONG), minilm_vectors, atol=2e-6)
        assert (embed.max_tokens, embed.truncated) == (256, 2)


def test_embeddings_of_a_foreign_file(minilm_vectors):
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "tokenizer_config.json", "config.json", "onnx/model.onnx"):
        model = hf_hub_download("Xenova/all-MiniLM-L6-v2", name, local_dir="foreign")
    with pytest.raises(InputError, match="--pooling mean"):
        Pipeline(model, task="embedding")
    for options in ({"processor": MINILM}, {"pooling": "mean", "normalize": True, "max_tokens": 256}):
        with Pipeline(model, **options) as embed:
            np.testing.assert_allclose(embed(TEXTS + LONG), minilm_vectors, atol=2e-6)


def test_reranking(mgym):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("Who worked with Babbage?", text) for text in TEXTS + LONG] + [(LONG[0], LONG[1])]
    expected = pytest.importorskip("sentence_transformers").CrossEncoder(name, device="cpu").predict(pairs)
    with Pipeline(exported(mgym, name)) as rerank:
        np.testing.assert_allclose(rerank(pairs), expected, atol=1e-4)
        assert rerank.truncated == 2


def test_text_classification(mgym):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = library_pipeline("text-classification", name)(TEXTS + LONG, truncation=True)
    with Pipeline(exported(mgym, name)) as classify:
        answers = classify(TEXTS + LONG)
    assert [answer.label for answer in answers] == [each["label"] for each in expected]
    np.testing.assert_allclose([answer.score for answer in answers], [each["score"] for each in expected], atol=1e-5)


def test_entities(mgym):
    name = "dslim/bert-base-NER"
    expected = library_pipeline("token-classification", name, aggregation_strategy="simple")(TEXTS + LONG)
    with Pipeline(exported(mgym, name)) as tag:
        answers = tag(TEXTS + LONG)
    assert [entity.text for entity in answers[0]] == ["Ada Lovelace", "Charles Babbage", "London"]
    for ours, theirs in zip(answers, expected, strict=True):
        assert [(e.label, e.start, e.end) for e in ours] == [(e["entity_group"], e["start"], e["end"]) for e in theirs]
        np.testing.assert_allclose([e.score for e in ours], [e["score"] for e in theirs], atol=1e-4)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
def test_speech(mgym):
    name = "facebook/wav2vec2-base-960h"
    sentence = "The old man walked down to the river in the morning, and the children followed him. "
    Path("speech").mkdir()
    for file, text in {"a.wav": "Please close the window.", "b.wav": sentence, "long.wav": sentence * 7}.items():
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "130", "-w", f"speech/{file}", text], check=True)
    recordings = [read_audio(file, 16_000) for file in sorted(Path("speech").iterdir())]
    assert len(recordings[2]) > 35 * 16_000
    transcribe = library_pipeline("automatic-speech-recognition", name)
    expected = [transcribe(recording)["text"] for recording in recordings[:2]]
    expected.append(transcribe(recordings[2], chunk_length_s=30)["text"])
    lines = mgym("run", exported(mgym, name), "--data", "speech").stdout.splitlines()
    assert [json.loads(line)["text"] for line in lines] == expected
    assert expected[2].count("RIVER") == 7
