"""Planted faults of the kinds that real engines show.

`python -m tests.support.faults` scores mgym and Polygraphy on them.
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
from onnx_ir import DataType

from modelgym_cli import ShapeSettings, verify
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.formats.tables.table import Table
from modelgym_cli.graph.precision.cast import apply_types
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.resolving import resolve_profiles
from tests.support import graphs, heads
from tests.support.graphs import f32, i64, write


class Planted:
    """An engine that is exactly right, except for `fault(run, feed)` in its first output."""

    def __init__(self, path, fault=lambda run, feed: run(feed), model=None):
        source = Source.open(path)
        self.inputs, self.outputs = source.signature.inputs, source.signature.outputs
        self.profiles = tuple(resolve_profiles(source.signature, ShapeSettings()))
        self._model, self._fault = CpuModel.rounded(model) if model else CpuModel.exact(source.model), fault

    def run(self, inputs, *, poison_outputs=False):
        name = self.outputs[0].name
        others = self._model.run(inputs) if self.outputs[1:] else {}
        return others | {name: self._fault(lambda feed: self._model.run(feed)[name], dict(inputs))}


def counter(path):
    text = """g (float[batch, 4] x) => (int64[batch] count) {
        positive = Greater(x, zero) ones = Cast<to = 7>(positive) sum = ReduceSum<keepdims = 0>(ones, axis)
        count = Add(sum, base) }"""
    return write(path, text, zero=f32(0), axis=i64([1]), base=i64(1_000_000))


def top_k(path):
    text = "g (float[batch, 8] x) => (int64[batch, 3] picks) { coarse = Round(x) values, picks = TopK(coarse, k) }"
    return write(path, text, k=i64([3]))


def norm(path):
    text = """g (float[batch, 64] x) => (float[batch, 64] y) {
        h = Mul(x, gain) square = Mul(h, h) mean = ReduceMean<axes = [1]>(square) size = Sqrt(mean)
        y = Div(h, size) }"""
    return write(path, text, gain=f32(100))


def with_all_in_fp16(path):
    model = Source.open(path).model
    normalize(model)
    apply_types(model, dict.fromkeys(model.graph, DataType.FLOAT16))
    return model


def with_a_wrong_scale(path):
    table = path.with_suffix(".cache")
    table.write_bytes(Table("", {"x": 4 / 127, "active": 0.3 / 127}).to_cache())
    return graphs.rewritten(path, "int8", calib_table=table)[0]


def with_other_weights(path):
    model = Source.open(graphs.mlp(path.with_name("other.onnx"), seed=9)).model
    normalize(model)
    return model


def output(change, when=lambda y: True):
    return lambda run, feed: change(y) if when(y := run(feed)) else y


def given(name, change):
    return lambda run, feed: run(feed | {name: change(feed[name])})


def put(index, value):
    def change(y):
        y = y.copy()
        y[index] = value(y[index]) if callable(value) else value
        return y

    return change


def every(period, change):
    calls = itertools.count(1)
    return output(change, lambda y: next(calls) % period == 0)


def stale():
    """A replayed CUDA graph that keeps giving the first result."""
    seen = {}
    return lambda run, feed: seen.setdefault(feed["x"].shape[1:], run(feed)[:1]).repeat(len(feed["x"]), axis=0)


def leaky_padding(run, feed):
    return 0.99 * run(feed) + 0.01 * run(feed | {"attention_mask": np.ones_like(feed["attention_mask"])})


def pooled_encoder(path):
    model = onnx.load(graphs.encoder(path))
    model.graph.node[-1].CopyFrom(onnx.helper.make_node("Gather", ["h1", "first"], ["hidden"], axis=1))
    model.graph.initializer.append(onnx.numpy_helper.from_array(i64(0), "first"))
    del model.graph.output[0].type.tensor_type.shape.dim[1]
    onnx.save(model, path)
    return path


def noisy(size):
    """Adds the same noise on every run, as a coarser rounding would."""
    return output(lambda y: y + f32(size) * np.sin(y * f32(1e4)))


def rounded_to(step):
    return output(lambda y: np.round(y / f32(step)) * f32(step))


def moved_by_their_width(boxes):
    """Move boxes that have their four coordinates on the last axis."""
    moved = boxes.copy()
    moved[..., 0] += 1.1 * boxes[..., 2]
    return moved


def runner_up_wins(scores):
    """Raise the second score just over the first wherever a change of 2.5% of the row's norm allows."""
    second, first = np.argsort(scores, axis=1)[:, -2:].T
    rows = np.arange(len(scores))
    step = (scores[rows, first] - scores[rows, second]) * f32(0.51)
    step *= step * np.sqrt(2) < 0.019 * np.linalg.norm(scores, axis=1)
    changed = scores.copy()
    changed[rows, first] -= step
    changed[rows, second] += step
    return changed


def changed_constant(name, change):
    """Return a wrong graph, in which one initializer is another."""

    def with_a_changed_constant(path):
        model = Source.open(path).model
        normalize(model)
        value = model.graph.initializers[name]
        value.const_value = onnx_ir.tensor(np.asarray(change(value.const_value.numpy())))
        return model

    return with_a_changed_constant


MLP, TEXT, IMAGE = graphs.mlp, graphs.encoder, graphs.convnet
# Each is a model and a fault, or a model and a wrong graph to run in its place.
FAULTS = {
    "wrong at batch 1": (MLP, lambda: output(np.negative, lambda y: len(y) == 1)),
    "wrong at batch 2": (MLP, lambda: output(np.negative, lambda y: len(y) == 2)),
    "wrong at the largest batch": (MLP, lambda: output(put(-1, 0), lambda y: len(y) == 32)),
    "wrong at odd lengths": (TEXT, lambda: output(put((0, -1), 0), lambda y: y.shape[1] % 2 and y.shape[1] > 1)),
    "wrong at length 1": (TEXT, lambda: output(np.zeros_like, lambda y: y.shape[1] == 1)),
    "wrong past 64 tokens": (TEXT, lambda: output(put(np.s_[:, 64:], 0))),
    "mask ignored": (TEXT, lambda: given("attention_mask", np.ones_like)),
    "first row's mask used for all": (TEXT, lambda: given("attention_mask", lambda m: m[:1].repeat(len(m), axis=0))),
    "1% of the padding leaks in": (pooled_encoder, lambda: leaky_padding),
    "token ids wrap at 64": (TEXT, lambda: given("input_ids", lambda ids: ids % 64)),
    "rows swapped": (MLP, lambda: output(lambda y: y[::-1])),
    "first row copied to all": (MLP, lambda: output(lambda y: y[:1].repeat(len(y), axis=0))),
    "1% of the next row leaks in": (MLP, lambda: output(lambda y: 0.99 * y + 0.01 * np.roll(y, 1, axis=0))),
    "5% scale error": (MLP, lambda: output(lambda y: y * f32(1.05))),
    "a bias dropped": (MLP, lambda: output(lambda y: y - f32(0.05))),
    "one channel dead": (TEXT, lambda: output(put(np.s_[..., 17], 0))),
    "one value in a large output": (TEXT, lambda: output(put((-1, -1, -1), lambda v: v + 2))),
    "negative inputs clipped": (MLP, lambda: given("x", lambda x: x.clip(0))),
    "colour channels reversed": (IMAGE, lambda: given("image", lambda x: x[:, ::-1])),
    "image read as channels last": (IMAGE, lambda: given("image", lambda x: x.transpose(0, 2, 3, 1).reshape(x.shape))),
    "last row left unwritten": (MLP, lambda: output(put(-1, np.nan), lambda y: len(y) > 8)),
    "an infinity": (MLP, lambda: output(put((0, 0), np.inf))),
    "a wrong shape": (TEXT, lambda: output(lambda y: y[:, :127])),
    "wrong on one run in four": (MLP, lambda: every(4, lambda y: y * f32(1.2))),
    "1% jitter between runs": (MLP, lambda: every(2, lambda y: y * f32(1.01))),
    "a stale result": (MLP, stale),
    "an integer off by one": (counter, lambda: output(lambda y: y + 1)),
    "a top-k index that is no tie": (top_k, lambda: given("x", np.negative)),
    "a top-k index repeated": (top_k, lambda: output(lambda y: y[:, [0, 0, 2]])),
    "an overflow with a finite result": (norm, with_all_in_fp16),
    "a wrong calibration scale": (MLP, with_a_wrong_scale),
    "other weights": (MLP, with_other_weights),
    "every detection score is 0": (heads.yolo, lambda: output(put(np.s_[:, 4:], 0))),
    "scores quantized with the boxes": (heads.yolo_in_rows, lambda: rounded_to(640 / 127)),
    "scores a tenth too low": (heads.yolo, lambda: output(put(np.s_[:, 4:], lambda v: v * f32(0.9)))),
    "detection classes off by one": (heads.yolo, lambda: output(put(np.s_[:, 4:], lambda v: np.roll(v, 1, axis=1)))),
    "boxes moved by their width": (heads.yolo_in_rows, lambda: output(moved_by_their_width)),
    "boxes moved by 2 pixels": (heads.yolo, lambda: output(put(np.s_[:, 0], lambda v: v + 2))),
    "boxes half as wide": (heads.yolo, lambda: output(put(np.s_[:, 2], lambda v: v / 2))),
    "DETR's boxes moved by 1%": (heads.detr, lambda: output(put(np.s_[..., 0], lambda v: v + f32(0.008)))),
    "boxes parted from their labels": (heads.top_k_detector, lambda: output(lambda y: np.roll(y, 1, axis=1))),
    "classes change under an offset": (heads.offset_logits, lambda: noisy(0.9)),
    "noise under an inner offset": (heads.offset_before_relu, lambda: noisy(0.2)),
    "other weights beside a filler": (heads.masked_logits, changed_constant("w_last", lambda w: w[::-1])),
    "a filler dropped": (heads.masked_logits, changed_constant("filler", lambda _: f32(-9000))),
    "the runner-up class wins": (heads.classifier, lambda: output(runner_up_wins)),
    "a softmax too sharp": (heads.probabilities, changed_constant("w_last", lambda w: w * f32(1.1))),
    "the small target is 0": (heads.regression, lambda: output(put(np.s_[:, 2], 0))),
    "an embedding turned": (heads.embedder, lambda: noisy(0.005)),
    "an embedding not normalized": (heads.embedder, lambda: output(lambda y: y * f32(1.1))),
    "reranker scores rounded": (heads.reranker, lambda: rounded_to(0.25)),
    "a wrong label table": (heads.labeller, changed_constant("ids", lambda ids: ids[[1, 0, *range(2, 10)]])),
    "the best picked row missing": (heads.picked_rows, lambda: output(put(np.s_[:, 0], lambda v: -v))),
    "a picked row repeated": (heads.picked_rows, lambda: output(lambda y: y[:, [1, *range(1, 50)]])),
    "outputs swapped after a top-2": (heads.two_experts, lambda: output(lambda y: y[:, ::-1])),
    "a threshold of 0.56 for 0.5": (heads.threshold_mask, changed_constant("half", lambda _: f32(0.56))),
    "one mask pixel in 64 cleared": (heads.threshold_mask, lambda: output(put(np.s_[..., 0, 0], False))),
    "weak scores kept": (heads.thresholded_scores, changed_constant("half", lambda _: f32(0.4))),
    "an image scaled to 240": (heads.uint8_image, changed_constant("top", lambda _: f32(240))),
    "a haze on an empty map": (heads.empty_map, lambda: output(lambda y: y + f32(0.03))),
    "a sparse map cleared": (heads.sparse_map, lambda: output(np.zeros_like)),
    "a label map transposed": (heads.segmenter, lambda: output(lambda y: y.swapaxes(1, 2))),
    "kept rows cut short": (heads.kept_rows, lambda: output(lambda y: y[: len(y) * 3 // 4])),
    "scores cleared behind a Clip": (heads.clipped_detector, lambda: output(put(np.s_[..., 4:], 0))),
    "boxes beside logits moved 2 pixels": (
        heads.detector_with_logits,
        lambda: output(put(np.s_[..., 0], lambda v: v + 2)),
    ),
    "NMS at an IoU of 0.4 for 0.5": (heads.nms_detector, changed_constant("overlap", lambda _: f32([0.4]))),
    "the small exponential is 0": (heads.exponential_regression, lambda: output(put(np.s_[:, 2], 0))),
    "classes change under a computed offset": (heads.computed_offset, lambda: noisy(0.9)),
    "noise beside a filler of -100": (heads.small_filler, lambda: noisy(0.3)),
    "other weights beside a filler of 1e9": (heads.positive_filler, changed_constant("w_last", lambda w: w[::-1])),
    "a wrong threshold inside an If": (heads.mask_inside_if, changed_constant("half", lambda _: f32(0.56))),
    "an image with its last row missing": (heads.uint8_image, lambda: output(lambda y: y[:, :, :-1])),
    "scores of 3e38": (heads.yolo, lambda: output(put(np.s_[:, 4:], 3e38))),
    "a sparse Relu cleared": (heads.sparse_relu, lambda: output(np.zeros_like)),
}


def plant(name, folder):
    make, fault = FAULTS[name]
    path = make(Path(folder, "m.onnx"))
    return path, Planted(path, model=fault(path)) if fault.__name__.startswith("with_") else Planted(path, fault())


def polygraphy_passes(path, engine):
    """Its default comparison on its default inputs, as in `polygraphy run --onnxrt --trt`."""
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator
    from polygraphy.logger import G_LOGGER

    class Faulty(OnnxrtRunner):
        def infer_impl(self, feed_dict):
            self.inference_time = 0
            return engine.run(feed_dict)

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    runners = [kind(SessionFromOnnx(str(path))) for kind in (OnnxrtRunner, Faulty)]
    results = Comparator.compare_accuracy(Comparator.run(runners))
    return all(map(bool, results if isinstance(results, list) else [results]))


if __name__ == "__main__":
    caught = {"mgym": 0, "Polygraphy": 0}
    for fault_name in FAULTS:
        with tempfile.TemporaryDirectory() as scratch:
            model_path, _ = plant(fault_name, scratch)
            assert polygraphy_passes(model_path, Planted(model_path)), "it must pass an engine with no fault"
            passes = {
                "mgym": verify(*plant(fault_name, scratch)),
                "Polygraphy": polygraphy_passes(*plant(fault_name, scratch)),
            }
        print(f"{fault_name:36}", *(f"{tool}: {'missed' if passed else 'caught'}" for tool, passed in passes.items()))
        caught = {tool: count + (not passes[tool]) for tool, count in caught.items()}
    print(f"Caught of {len(FAULTS)}:", caught)
