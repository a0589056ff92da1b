"""Each task and each form of data, with scores that are worked out by hand."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from modelgym_cli import InputError, evaluate
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from tests.api.evaluate import models
from tests.api.evaluate.models import write_rows
from tests.support import graphs
from tests.support.graphs import f32, i64


def scores(result):
    return pytest.approx((result.source, result.candidate))


def save_image(path, colour, size=(8, 8)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)


def test_class_folders_and_listed_images():
    pair = models.colours("m.onnx"), models.colours("swapped.onnx", order=(1, 0, 2))
    Path("preprocessor_config.json").write_text('{"do_resize": false, "do_rescale": true, "do_normalize": false}')
    for name, colour in {"RED/a": "red", "Dark_Green/a": "green", "azure/a": "blue", "2/inner/b": "blue"}.items():
        save_image(f"images/{name}.png", colour)
    assert scores(evaluate(*pair, data="images")) == (1, 0.5)
    save_image("images/mauve/a.png", "red")
    with pytest.raises(InputError, match="'mauve' is not one of the model's classes"):
        evaluate(*pair, data="images")
    write_rows("images/metadata.csv", "file_name,label", "mauve/a.png,red")
    assert scores(evaluate(*pair, data="images")) == (1, 0)


def test_class_folders_are_not_matched_by_their_order():
    model = models.bag_of_words("m.onnx", good=[0, 1], bad=[1, 0])
    write_rows("texts/neg/1.txt", "bad"), write_rows("texts/pos/1.txt", "good")
    with pytest.raises(InputError, match="does not name its classes"):
        evaluate(model, model, data="texts")


def test_several_labels_at_once():
    pair = [models.bag_of_words(name, good=[3, -1], film=[-1, film]) for name, film in (("m.onnx", 3), ("w.onnx", -1))]
    models.save_config("ForSequenceClassification", ["praise", "cinema"], problem_type="multi_label_classification")
    rows = [("good film", "Praise; cinema"), ("good", [1, 0]), ("film", ["cinema"]), ("bad", [])]
    data = write_rows("rows.jsonl", *({"text": text, "label": label} for text, label in rows))
    assert scores(evaluate(*pair, data=data)) == (1, 2 / 3)


@pytest.fixture
def embedders():
    """In the second, "film" has moved from near "good" to near "bad"."""
    return [
        models.bag_of_words(name, "sentence_embedding", good=[1, 0], bad=[0, 1], rome=[1, 1], film=film)
        for name, film in (("m.onnx", [9, 1]), ("worse.onnx", [1, 9]))
    ]


@pytest.mark.parametrize(
    ("metric", "wanted"), [(None, (1 + 1 / math.log2(4)) / 2), ("map", (1 + 1 / 3) / 2), ("recall@2", 0.5)]
)
def test_a_beir_folder(embedders, metric, wanted, monkeypatch):
    monkeypatch.setattr("modelgym_cli.api.evaluate.retrieval._DOCUMENTS_AT_ONCE", 2)
    write_rows("beir/corpus.jsonl", *({"_id": word, "title": "", "text": word} for word in ("bad", "rome", "good")))
    write_rows("beir/queries.jsonl", {"_id": 1, "text": "film"}, {"_id": 2, "text": "bad"}, {"_id": 3, "text": "ann"})
    write_rows("beir/qrels/test.tsv", "query-id\tcorpus-id\tscore", "1\tgood\t1", "2\tbad\t2", "3\tbad\t0")
    result = evaluate(*embedders, data="beir", metric=metric)
    assert scores(result) == (1, wanted) and result.samples == 2
    assert [(change.place, change.source) for change in result.changed] == [("query 1", "at rank 1")]


def test_pairs_with_a_similarity(embedders):
    data = write_rows("sts.csv", "sentence1;sentence2;score", "film;good;4,5", "film;rome;2,5", "film;bad;0")
    assert scores(evaluate(*embedders, data=data)) == (1, -1)
    assert evaluate(*embedders, data=data, metric="ndcg@1").candidate == 0
    with pytest.raises(InputError, match="not a number, so there is nothing to compare"):
        evaluate(*embedders, data=write_rows("same.csv", "sentence1,sentence2,score", "film,good,1", "film,bad,1"))


def test_a_reranker_that_gives_one_score_to_all_is_not_perfect():
    pair = [models.bag_of_words(name, good=[weight]) for name, weight in (("m.onnx", 1), ("flat.onnx", 0))]
    models.save_config("ForSequenceClassification", ["score"])
    write_rows("beir/corpus.jsonl", *({"_id": n, "text": "bad" if n else "good"} for n in range(30)))
    write_rows("beir/queries.jsonl", *({"_id": n, "text": "film"} for n in range(10)))
    write_rows("beir/qrels/dev.tsv", *(f"{n}\t0\t1" for n in range(10)))
    result = evaluate(*pair, data="beir")
    assert result.source == 1 and result.candidate < 0.5


@pytest.mark.parametrize("task", [None, "text-classification", "raw"])
def test_a_model_that_gives_one_number(task):
    pair = [models.bag_of_words(name, good=[weight]) for name, weight in (("m.onnx", 1), ("worse.onnx", -1))]
    data = write_rows("rows.csv", "text,label", "bad,1", "good,3", "good good,5")
    assert scores(evaluate(*pair, data=data, task=task)) == (1, -1)


def test_outputs_with_no_known_meaning_need_a_users_metric():
    model = graphs.write("m.onnx", "g (float[batch, 4, 4] x) => (float[batch, 4, 4] y) { y = Relu(x) }")
    x = graphs.normal(8, 4, 4)
    np.savez("masks.npz", x=x, label=x > 0)
    with pytest.raises(InputError, match="not a score for each class"):
        evaluate(model, model, data="masks.npz")
    write_rows("mine.py", "import numpy", "def same(masks, y): return numpy.mean(masks == (numpy.array(y) > 0))")
    assert evaluate(model, model, data="masks.npz", metric="mine.py:same").source == 1


SPANS = [{"label": "per", "start": 0, "end": 7}, {"label": "LOC", "start": 13, "end": 17}]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("rows.jsonl", [{"tokens": ["ann", "lee", "film", "romes"], "ner_tags": [1, 2, 0, 3]}]),
        ("rows.jsonl", [{"text": "ann lee film rome", "entities": SPANS}]),
        ("rows.jsonl", [{"text": "ann lee film rome", "label": [[0, 7, "PER"], [13, 17, "LOC"]]}]),
        ("rows.jsonl", [{"text": "  ann lee film rome", "label": [[2, 9, "PER"], [15, 19, "LOC"]]}]),
        ("rows.tsv", ["text\tlabel", "ann lee film rome\t[(0, 7, 'PER'), (13, 17, 'LOC')]"]),
        ("rows.csv", ["text,label", "ann lee film romes,b-per E-PER O S-LOC"]),
        ("rows.txt", ["-DOCSTART- -X- O", "", "ann NNP I-PER", "lee NNP I-PER", "film NN O", "", "rome NNP I-LOC"]),
    ],
)
def test_entities_must_be_whole(name, rows):
    tags = {"ann": "B-PER", "rome": "B-LOC", "##s": "B-LOC"}
    pair = models.tagger("m.onnx", lee="I-PER", **tags), models.tagger("worse.onnx", **tags)
    result = evaluate(*pair, data=write_rows(name, *rows))
    assert scores(result) == (1, 0.5) and result.metric == "f1"
    assert result.changed[0].candidate.startswith("ann (PER)")


def test_tags_that_do_not_fit_are_refused():
    model = models.tagger("m.onnx", ann="B-PER")
    for tags, message in (("B-PER", "2 words and 1 tags"), ("B-DATE O", "'B-DATE' is not one of")):
        with pytest.raises(InputError, match=message):
            evaluate(model, model, data=write_rows("rows.csv", "text,label", f"ann lee,{tags}"))


def test_the_hubs_names_for_its_numbers_are_used():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def save(columns, features):
        table = arrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
        parquet.write_table(table, "rows.parquet")
        return "rows.parquet"

    model = models.sentiment("m.onnx")
    data = save({"text": ["good", "bad"], "label": [0, 1]}, {"label": {"names": ["positive", "negative"]}})
    assert evaluate(model, model, data=data).source == 1
    model = models.tagger("m.onnx", rome="B-LOC")
    data = save({"tokens": [["rome"]], "ner_tags": [[1]]}, {"ner_tags": {"feature": {"names": ["O", "B-LOC"]}}})
    assert evaluate(model, model, data=data).source == 1


def speaker(path, letters):
    """Write a CTC model that hears the same letters in any recording."""
    vocabulary = ["<pad>", "|", "A", "B"]
    Path("vocab.json").write_text(json.dumps({token: number for number, token in enumerate(vocabulary)}))
    Path("preprocessor_config.json").write_text('{"sampling_rate": 16000, "do_normalize": false}')
    models.save_config("ForCTC", [])
    text = f"""g (float[batch, samples] input_values) => (float[batch, {len(letters)}, 4] logits) {{
        mean = ReduceMean<axes = [1]>(input_values)\n wide = Unsqueeze(mean, last)\n logits = Add(wide, frames) }}"""
    return graphs.write(path, text, last=i64([2]), frames=f32(np.eye(4)[[vocabulary.index(each) for each in letters]]))


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("one.txt", ["A, b."]),
        ("1.trans.txt", ["one A B"]),
        ("metadata.csv", ["file_name,transcription", "one.wav,a b"]),
        ("manifest.jsonl", [{"audio_filepath": "one.wav", "duration": 1, "text": "a b"}]),
    ],
)
def test_more_word_errors_are_a_drop(name, rows):
    pair = speaker("m.onnx", "A|B"), speaker("worse.onnx", "A|A")
    write_rows(f"speech/{name}", *rows)
    soundfile.write("speech/one.wav", np.zeros(16000), 16000)
    result = evaluate(*pair, data="speech", max_drop=0.1)
    assert (result.source, result.candidate, result.drop, result.passed) == (0, 0.5, 0.5, False)
    assert evaluate(*reversed(pair), data="speech", max_drop=0)


def detector(path, box):
    """Write a model in DETR's layout that finds one cat in any image. `box` is its centre and size, from 0 to 1."""
    models.save_config("ForObjectDetection", ["dog", "cat"], model_type="detr")
    Path("preprocessor_config.json").write_text('{"size": {"height": 8, "width": 8}, "do_normalize": false}')
    text = """g (float[batch, 3, 8, 8] pixel_values) => (float[batch, 1, 3] logits, float[batch, 1, 4] pred_boxes) {
        mean = ReduceMean<axes = [1, 2, 3]>(pixel_values)\n flat = Squeeze(mean, last)\n none = Mul(flat, zero)
        logits = Add(none, scores)\n pred_boxes = Add(none, box) }"""
    return graphs.write(path, text, last=i64([3]), zero=f32(0), scores=f32([0, 5, 0]), box=f32(box))


def test_coco_json():
    # The second box has an IoU of 0.62, so it passes three of the ten thresholds.
    pair = detector("m.onnx", [0.5, 0.5, 0.5, 0.5]), detector("worse.onnx", [0.5, 0.5, 0.31, 0.5])
    save_image("coco/val/a.png", "red", (200, 100))
    document = {
        "images": [{"id": 7, "file_name": "a.png"}],
        "categories": [{"id": 17, "name": "Cat"}, {"id": 18, "name": "unused"}],
        "annotations": [{"image_id": 7, "category_id": 17, "bbox": [50, 25, 100, 50]}],
    }
    result = evaluate(*pair, data=write_rows("coco/annotations/instances_val.json", document))
    assert scores(result) == (1, 0.3)
    assert [change.effect for change in result.changed] == ["worse"]
    document["categories"][0]["name"] = "lynx"
    write_rows("coco/annotations/instances_val.json", document)
    with pytest.raises(InputError, match="'lynx' is not one of"):
        evaluate(*pair, data="coco")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "no array 'label'"),
        ({"label": np.zeros(3)}, "has the shape"),
        ({"label": np.array([{}] * 4)}, "Cannot read"),
    ],
)
def test_arrays_need_a_label_for_each_row(arrays, message):
    model = graphs.mlp("m.onnx")
    np.savez("data.npz", x=graphs.normal(4, 64), **arrays)
    with pytest.raises(InputError, match=message):
        evaluate(model, model, data="data.npz")


def yolo(path, *anchors):
    """Write a model in YOLOv8's layout. An anchor is a centre and a size in its 8x8 input, and two classes' scores."""
    models.save_config("ForObjectDetection", ["dog", "cat"], model_type="yolo")
    text = """g (float[batch, 3, 8, 8] images) => (float[batch, 6, 9] output0) {
        mean = ReduceMean<axes = [1, 2, 3]>(images)\n flat = Squeeze(mean, last)\n none = Mul(flat, zero)
        output0 = Add(none, anchors) }"""
    rows = [*anchors, *[[1, 1, 1, 1, 0, 0]] * (9 - len(anchors))]
    return graphs.write(path, text, last=i64([3]), zero=f32(0), anchors=f32(rows).T.copy())


def one_cat():
    save_image("coco/a.png", "red", (200, 100))
    document = {
        "images": [{"id": 7, "file_name": "a.png"}],
        "categories": [{"id": 17, "name": "cat"}],
        "annotations": [{"image_id": 7, "category_id": 17, "bbox": [50, 25, 100, 50]}],
    }
    return write_rows("coco/boxes.json", document)


def test_yolos_boxes_are_scored_outside_their_letterbox():
    pair = yolo("m.onnx", [4, 4, 4, 2, 0, 0.9]), yolo("worse.onnx", [4, 4, 2.48, 2, 0, 0.9])
    assert scores(evaluate(*pair, data=one_cat())) == (1, 0.3)


def a_tagger():
    return models.tagger("m.onnx", ann="B-PER"), write_rows("rows.csv", "text,label", "ann film,B-PER O")


def a_speaker():
    write_rows("speech/one.txt", "a b")
    soundfile.write("speech/one.wav", np.zeros(16000), 16000)
    return speaker("m.onnx", "A|B"), "speech"


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("make", [a_tagger, a_speaker, lambda: (detector("m.onnx", [0.5] * 4), one_cat())])
def test_one_value_that_is_not_finite_fails_any_task(make, value):
    class Damaged(CpuModel):
        def run(self, feed, **options):
            outputs = super().run(feed)
            outputs["logits"][0, -1, 0] = value
            return outputs

    model, data = make()
    result = evaluate(model, Damaged(Source.open(Path(model)).model), data=data)
    assert result.source == (0 if make is a_speaker else 1)
    assert not result and "NaN or infinity for 1 of the samples" in result.problem
