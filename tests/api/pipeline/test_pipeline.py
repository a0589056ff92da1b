"""`Pipeline`: order, batching, truncation, bad samples and streaming."""

import itertools
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

from modelgym_cli import InputError, Pipeline, ShapeProfile
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.packing import pack
from modelgym_cli.tensors.packing import PackedRunner
from tests.api.evaluate import models
from tests.support import answering, graphs


class Ranged(CpuModel):
    """Takes only the shapes of one profile, as an engine does, and notes those that it was given."""

    def __init__(self, path, smallest, largest):
        super().__init__(Source.open(path).model)
        self.profiles = ({spec.name: ShapeProfile(spec.name, smallest, largest, largest) for spec in self.inputs},)
        self.shapes = set()

    def run(self, feed, **options):
        bounds, shape = self.profiles[0]["input_ids"], feed["input_ids"].shape
        assert all(low <= size <= high for low, size, high in zip(bounds.min, shape, bounds.max, strict=True))
        self.shapes.add(shape)
        return super().run(feed)


RUNNERS = {
    "file": lambda path: path,
    "range": lambda path: Ranged(path, (1, 1), (8, 32)),
    "fixed": lambda path: Ranged(path, (8, 24), (8, 24)),
    "packed": lambda path: PackedRunner(CpuModel(pack(Source.open(path), 32).model)),
}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("head", ["mean", "tokens"])
def test_each_text_gets_the_result_that_it_has_alone(runner, head):
    model = answering.encoder(head)
    texts = answering.sentences(301, longest=25)
    with Pipeline(RUNNERS[runner](model), source=model) as pipeline:
        answers = pipeline(texts)
    for answer, expected in zip(answers, answering.each_alone(texts), strict=True):
        np.testing.assert_allclose(answer["y"], expected, atol=1e-5)
    assert pipeline.truncated == sum(len(text.split()) > 22 for text in texts) > 0


def test_an_engine_sees_few_shapes_and_cuts_at_its_own_limit(caplog):
    runner = Ranged(answering.encoder(), (1, 1), (8, 20))
    Pipeline(runner, source="m.onnx")(answering.sentences(1001))
    assert len(runner.shapes) <= 4
    assert "cut to 20 tokens. To keep more, build" in caplog.text
    with pytest.raises(InputError, match="takes 20 tokens"):
        Pipeline(runner, source="m.onnx", max_tokens=21)(["a"])


def test_a_longer_engine_is_not_advised_where_the_library_cuts_too(caplog):
    runner = Ranged(answering.encoder("tokens"), (1, 1), (8, 20))
    answering.write_json("sentence_bert_config.json", {"max_seq_length": 20})
    Pipeline(runner, source="m.onnx", task="embedding", pooling="mean")(["a " * 30])
    assert "cut to 20 tokens. The model's own library cuts there too." in caplog.text


@pytest.mark.parametrize("batch", ["batch", 4])
def test_a_model_with_no_mask_never_reads_padding(batch):
    model = answering.lookup(np.ones((20, 1)), f"{batch}, 1", "logits = ReduceSum<keepdims = 0>(rows, axis1)", batch)
    texts = answering.sentences(30, longest=5)
    assert [answer["logits"][0] for answer in Pipeline(model)(texts)] == [len(text.split()) + 2 for text in texts]


@pytest.mark.parametrize("bad", [None, 3, "\ud83d", ("a", "b", "c")], ids=ascii)
def test_a_bad_sample(bad):
    with Pipeline(answering.encoder(), task="embedding") as embed:
        with pytest.raises(InputError, match="Sample 1: "):
            embed(["a", bad, "b"])
        first, problem, last = embed.stream(["a", bad, "b"], keep_going=True)
    assert isinstance(problem, InputError)
    np.testing.assert_allclose([first, last], answering.each_alone(["a", "b"]), atol=1e-6)


def test_a_stream_reads_a_bounded_way_ahead_on_the_callers_thread():
    readers = []
    endless = (readers.append(threading.get_ident()) or "a" for _ in itertools.count())
    with Pipeline(answering.encoder(), task="embedding") as embed:
        stream = embed.stream(endless)
        assert len(list(itertools.islice(stream, 10_000))) == 10_000
        stream.close()
    assert len(readers) < 10_000 + 5 * 256
    assert set(readers) == {threading.get_ident()}
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mgym")]
    with pytest.raises(InputError, match="closed"):
        embed(["a"])


def test_arrays_as_samples():
    model = graphs.mlp("m.onnx")
    rows = graphs.samples(model, count=21)["x"]
    [(name, expected)] = graphs.run_exact(model, x=rows).items()
    with Pipeline(model) as pipeline:
        for samples in (rows, [{"x": row} for row in rows]):
            np.testing.assert_allclose([answer[name] for answer in pipeline(samples)], expected, atol=1e-5)
        assert pipeline([]) == []


def test_outputs_that_are_not_finite_are_reported(caplog):
    table = np.zeros((20, 1))
    table[4] = np.inf
    Pipeline(answering.lookup(table, "batch, sequence, 1"))(["a", "b", "b a"])
    assert "NaN or infinity for 2 of 3 samples" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [(), ("--pack",)], ids=["default", "packed"])
def test_an_engine_that_was_copied_alone(mgym, flags):
    texts = answering.sentences(300, longest=25)
    mgym("build", answering.encoder(), "-o", "built/m.engine", "--seq-len=32", "--max-batch=4", *flags)
    expected = answering.each_alone(texts)
    shutil.move("built", "elsewhere")
    for name in ("m.onnx", "tokenizer.json", "tokenizer_config.json"):
        Path(name).unlink()
    mgym("run", "elsewhere/m.engine", "--data", answering.write_lines("t.txt", texts), "-o", "v.npy")
    np.testing.assert_allclose(np.load("v.npy"), expected, atol=0.02)


@pytest.mark.gpu
def test_the_engine_of_a_foreign_encoder_still_knows_how_to_pool(mgym):
    answering.write_json("modules.json", [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])
    answering.write_json("1_Pooling/config.json", {"pooling_mode": "cls"})
    answering.write_json("sentence_bert_config.json", {"max_seq_length": 4})
    mgym("build", answering.encoder("tokens"), "-o", "built/m.engine", "--seq-len=32")
    with Pipeline("built/m.engine", task="embedding") as embed:
        np.testing.assert_allclose(embed("a b c"), answering.each_alone(["a b"])[0][0], atol=0.02)


def test_a_cut_is_counted_with_no_special_tokens():
    with Pipeline(models.sentiment("m.onnx"), max_tokens=3) as classify:
        classify(["good bad", "good bad film", "good bad film film", "good bad films"])
        assert classify.truncated == 2


def test_a_checkpoint_with_no_tokenizer_json_leaves_the_model_its_own():
    model = models.sentiment("m.onnx")
    answering.write_json("checkpoint/config.json", {"id2label": {"0": "no", "1": "yes"}})
    with Pipeline(model, task="text-classification", processor="checkpoint") as classify:
        assert classify("good").label == "yes"
    Path("empty").mkdir()
    with Pipeline(model, processor="empty") as pipeline, pytest.raises(InputError, match=r"tokenizer\.json"):
        pipeline("good")


def other_tokenizer(**vocabulary):
    """Save a copy of tokenizer.json in which these words have other ids."""
    content = json.loads(Path("tokenizer.json").read_text())
    content["model"]["vocab"] |= vocabulary
    answering.write_json("other/tokenizer.json", content)
    return "other"


@pytest.mark.parametrize(("vocabulary", "warns"), [({}, False), ({"good": 2, "bad": 1}, True)])
def test_a_processor_with_another_vocabulary_is_said(caplog, vocabulary, warns):
    with Pipeline(models.sentiment("m.onnx"), processor=other_tokenizer(**vocabulary)) as pipeline:
        pipeline("good")
    assert ("another vocabulary" in caplog.text) == warns


def test_a_prompt_that_must_not_be_pooled_is_refused():
    answering.write_json("modules.json", [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])
    answering.write_json("1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": False})
    Pipeline(answering.encoder("tokens"), task="embedding").close()
    answering.write_json("config_sentence_transformers.json", {"prompts": {"q": "a "}, "default_prompt_name": "q"})
    with pytest.raises(InputError, match="include_prompt=false"):
        Pipeline("m.onnx", task="embedding")


@pytest.mark.gpu
def test_an_engine_refuses_tokens_past_its_table(mgym):
    mgym("build", models.sentiment("m.onnx"), "-o", "built/m.engine")
    pipeline = Pipeline("built/m.engine", processor=other_tokenizer(good=99))
    with pipeline, pytest.raises(InputError, match="token 99, but the model's table ends at 7"):
        pipeline("good")


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [(), ("--uint8-images",)], ids=["float", "uint8"])
def test_an_engine_keeps_its_mean_and_std(mgym, flags):
    mgym("build", models.colours("m.onnx"), "-o", "built/m.engine", "--mean=0.5", "--std=0.25", *flags)
    red = np.full((8, 8, 3), (255, 0, 0), np.uint8)
    with Pipeline("built/m.engine", task="raw") as pipeline:
        np.testing.assert_allclose(pipeline(red)["logits"], [2, -2, -2], atol=0.01)
    if flags:
        with pytest.raises(InputError, match="normalizes its images itself"):
            Pipeline("built/m.engine", mean=(0,), std=(1,))
    else:
        with Pipeline("built/m.engine", task="raw", mean=(0,), std=(1,)) as pipeline:
            np.testing.assert_allclose(pipeline(red)["logits"], [1, 0, 0], atol=0.01)


def test_a_task_with_no_answers_is_said(caplog):
    model = onnx.load(answering.encoder())
    metadata = ExportMetadata(source="me/whisper", task="speech-to-text")
    model.metadata_props.add(key="mgym", value=json.dumps(metadata.to_json()))
    onnx.save(model, "m.onnx")
    caplog.set_level("INFO", "modelgym_cli")
    Pipeline("m.onnx", task="raw").close()
    assert "raw outputs" not in caplog.text
    Pipeline("m.onnx").close()
    assert "exported for speech-to-text gives raw outputs" in caplog.text


def test_an_embedder_from_an_earlier_export_is_said(caplog):
    model = onnx.load(answering.encoder())
    metadata = ExportMetadata(source="me/encoder", task="sentence-embedding")
    model.metadata_props.add(key="mgym", value=json.dumps(metadata.to_json()))
    onnx.save(model, "m.onnx")
    for has_config in (False, True):
        caplog.clear()
        with Pipeline("m.onnx") as embed:
            embed("a b")
        assert ("An earlier mgym exported" in caplog.text) != has_config
        answering.write_json("config.json", {"model_type": "bert"})
