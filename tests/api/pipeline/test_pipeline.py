"""`Pipeline`: order, batching, truncation, bad samples and streaming."""

import itertools
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import InputError, Pipeline, ShapeProfile
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.packing import pack
from modelgym_cli.tensors.packing import PackedRunner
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
