"""Small seeded models that end as real ones do: in boxes, classes, masks, rankings and embeddings."""

import numpy as np

from tests.support.graphs import f32, i64, normal, write

_FEATURES = "stem = Conv<strides = [4, 4]>(image, w_stem) features = Relu(stem)"
_HIDDEN = "first = MatMul(x, w_first) hidden = Relu(first)"


def _on_images(path, outputs, body, batch="batch", **weights):
    text = f"g (float[{batch}, 3, 32, 32] image) => ({outputs}) {{ {_FEATURES} {body} }}"
    return write(path, text, w_stem=normal(16, 3, 4, 4, scale=0.2), **weights)


def _on_vectors(path, outputs, body, **weights):
    text = f"g (float[batch, 64] x) => ({outputs}) {{ {_HIDDEN} {body} }}"
    return write(path, text, w_first=normal(64, 128, scale=0.17), **weights)


_BOXES_AND_SCORES = """
    raw_boxes = Conv(features, w_boxes) unit_boxes = Sigmoid(raw_boxes) pixel_boxes = Mul(unit_boxes, extent)
    raw_scores = Conv(features, w_scores, b_scores) all_scores = Sigmoid(raw_scores)
    joined = Concat<axis = 1>(pixel_boxes, all_scores) columns = Reshape(joined, flat)"""


def _detector_weights():
    """Boxes are about 20 pixels wide in an image of 640, and few scores are high."""
    return {
        "w_boxes": normal(4, 16, 1, 1, seed=1, scale=0.3),
        "extent": f32([640, 640, 40, 40]).reshape(4, 1, 1),
        "w_scores": normal(20, 16, 1, 1, seed=2, scale=0.5),
        "b_scores": np.full(20, -4, np.float32),
        "flat": i64([0, 24, 64]),
    }


def yolo(path):
    body = f"{_BOXES_AND_SCORES} output0 = Identity(columns)"
    return _on_images(path, "float[batch, 24, 64] output0", body, **_detector_weights())


def yolo_in_rows(path):
    body = f"{_BOXES_AND_SCORES} output0 = Transpose<perm = [0, 2, 1]>(columns)"
    return _on_images(path, "float[batch, 64, 24] output0", body, **_detector_weights())


def top_k_detector(path):
    """Gives the 16 best candidates' boxes, scores and labels as three outputs."""
    body = f"""{_BOXES_AND_SCORES} rows = Transpose<perm = [0, 2, 1]>(columns)
        every_box, every_score = Split<axis = 2>(rows, widths)
        best = ReduceMax<axes = [2], keepdims = 0>(every_score)
        every_label = ArgMax<axis = 2, keepdims = 0>(every_score)
        scores, picks = TopK(best, k) column = Unsqueeze(picks, last) four = Tile(column, repeats)
        boxes = GatherElements<axis = 1>(every_box, four) labels = GatherElements<axis = 1>(every_label, picks)"""
    outputs = "float[batch, 16, 4] boxes, float[batch, 16] scores, int64[batch, 16] labels"
    constants = {"widths": i64([4, 20]), "k": i64([16]), "last": i64([2]), "repeats": i64([1, 1, 4])}
    return _on_images(path, outputs, body, **_detector_weights(), **constants)


def detr(path):
    """Gives boxes as a centre and a size from 0 to 1, and logits whose last class is "no object"."""
    body = """flat = Reshape(features, shape) queries = Transpose<perm = [0, 2, 1]>(flat)
        raw = MatMul(queries, w_boxes) unit = Sigmoid(raw) pred_boxes = Mul(unit, extent)
        unbiased = MatMul(queries, w_classes) logits = Add(unbiased, b_classes)"""
    return _on_images(
        path,
        "float[batch, 64, 4] pred_boxes, float[batch, 64, 6] logits",
        body,
        shape=i64([0, 16, 64]),
        w_boxes=normal(16, 4, seed=1, scale=0.3),
        extent=f32([1, 1, 0.07, 0.07]),
        w_classes=normal(16, 6, seed=2, scale=0.5),
        b_classes=f32([0, 0, 0, 0, 0, 4]),
    )


def _classifier(path, tail, output="logits", **weights):
    body = f"raw = MatMul(hidden, w_last) {output} = {tail}"
    return _on_vectors(path, f"float[batch, 10] {output}", body, w_last=normal(128, 10, seed=1, scale=0.12), **weights)


def classifier(path):
    return _classifier(path, "Identity(raw)")


def offset_logits(path):
    return _classifier(path, "Add(raw, offset)", "y", offset=f32(60))


def offset_before_relu(path):
    """The graph's last nodes do not show this offset."""
    body = "raw = MatMul(hidden, w_last) raised = Add(raw, offset) y = Relu(raised)"
    return _on_vectors(path, "float[batch, 32] y", body, w_last=normal(128, 32, seed=1, scale=0.12), offset=f32(12))


def masked_logits(path):
    return _classifier(path, "Where(banned, filler, raw)", banned=np.arange(10) % 4 == 0, filler=f32(-1e4))


def probabilities(path):
    return _classifier(path, "Softmax(raw)", "y")


def regression(path):
    """Predicts a price in thousands, a temperature and a rate in thousandths."""
    weights = normal(128, 3, seed=1, scale=0.12) * f32([2000, 1, 0.01])
    return _on_vectors(path, "float[batch, 3] y", "y = MatMul(hidden, w_last)", w_last=weights)


def embedder(path):
    body = "raw = MatMul(hidden, w_last) y = LpNormalization(raw)"
    return _on_vectors(path, "float[batch, 96] y", body, w_last=normal(128, 96, seed=1, scale=0.1))


def reranker(path):
    return _on_vectors(path, "float[batch, 1] logits", "logits = MatMul(hidden, w)", w=normal(128, 1, scale=0.12))


def labeller(path):
    """Looks the top class up in a table of ids."""
    body = "raw = MatMul(hidden, w_last) top = ArgMax<axis = 1, keepdims = 0>(raw) label = Gather(ids, top)"
    weights = {"w_last": normal(128, 10, seed=1, scale=0.12), "ids": i64([7, 3, 9, 1, 5, 0, 8, 2, 6, 4])}
    return _on_vectors(path, "int64[batch] label", body, **weights)


def picked_rows(path):
    body = "raw = MatMul(hidden, w_last) best, picks = TopK(raw, k) rows = Gather(table, picks)"
    weights = {"w_last": normal(128, 500, seed=1, scale=0.12), "k": i64([50]), "table": normal(500, 4, seed=2)}
    return _on_vectors(path, "float[batch, 50, 4] rows", body, **weights)


def two_experts(path):
    """Has a TopK of 2 inside and two outputs, whose order is no matter of a TopK's."""
    body = """gates = MatMul(hidden, w_gates) best, picks = TopK(gates, k) chosen = Gather(experts, picks)
        y = ReduceSum<keepdims = 0>(chosen, axis)"""
    weights = {"w_gates": normal(128, 8, seed=1, scale=0.12), "k": i64([2]), "experts": normal(8, 2, seed=2)}
    return _on_vectors(path, "float[batch, 2] y", body, axis=i64([1]), **weights)


def _pixel_map(path, output_type, tail, bias=0, **weights):
    body = f"raw = Conv(features, w_map, b_map) chance = Sigmoid(raw) {tail}"
    weights |= {"w_map": normal(3, 16, 1, 1, seed=1, scale=0.4), "b_map": np.full(3, bias, np.float32)}
    return _on_images(path, f"{output_type}[batch, 3, 8, 8] y", body, **weights)


def threshold_mask(path):
    return _pixel_map(path, "bool", "y = Greater(chance, half)", half=f32(0.5))


def thresholded_scores(path):
    return _pixel_map(
        path, "float", "keep = Greater(chance, half) y = Where(keep, chance, zero)", half=f32(0.5), zero=f32(0)
    )


def uint8_image(path):
    return _pixel_map(path, "uint8", "scaled = Mul(chance, top) y = Cast<to = 2>(scaled)", top=f32(255))


def empty_map(path):
    """Its probabilities are all near zero, as a text detector's are on an image with no text."""
    return _pixel_map(path, "float", "y = Identity(chance)", bias=-17)


def sparse_map(path):
    return _pixel_map(path, "float", "y = Identity(chance)", bias=-4)


def segmenter(path):
    body = "raw = Conv(features, w_map) y = ArgMax<axis = 1, keepdims = 0>(raw)"
    return _on_images(path, "int64[batch, 8, 8] y", body, w_map=normal(12, 16, 1, 1, seed=1, scale=0.4))


def kept_rows(path):
    """Gives as many rows as have a score over a threshold."""
    body = """raw = MatMul(hidden, w_last) flat = Reshape(raw, all) keep = Greater(flat, limit)
        found = NonZero(keep) places = Squeeze(found, first_axis) y = Gather(flat, places)"""
    weights = {
        "w_last": normal(128, 200, seed=1, scale=0.12),
        "all": i64([-1]),
        "limit": f32(1),
        "first_axis": i64([0]),
    }
    return _on_vectors(path, "float[count] y", body, **weights)


def clipped_detector(path):
    """Its last nodes do not show where the boxes end and the scores begin."""
    body = f"{_BOXES_AND_SCORES} rows = Transpose<perm = [0, 2, 1]>(columns) y = Clip(rows, zero, size)"
    return _on_images(path, "float[batch, 64, 24] y", body, zero=f32(0), size=f32(640), **_detector_weights())


def detector_with_logits(path):
    body = f"""{_BOXES_AND_SCORES} raw = Concat<axis = 1>(pixel_boxes, raw_scores) flat_raw = Reshape(raw, flat)
        y = Transpose<perm = [0, 2, 1]>(flat_raw)"""
    return _on_images(path, "float[batch, 64, 24] y", body, **_detector_weights())


def nms_detector(path):
    """Its boxes are large, so that many overlap by about the limit."""
    body = """flat = Reshape(features, shape) cells = Transpose<perm = [0, 2, 1]>(flat)
        raw = MatMul(cells, w_boxes) unit = Sigmoid(raw) every_box = Mul(unit, extent)
        raw_scores = MatMul(w_scores, flat) scores = Sigmoid(raw_scores)
        kept = NonMaxSuppression<center_point_box = 1>(every_box, scores, most, overlap, least)
        picks = Gather<axis = 1>(kept, box_column) rows = Squeeze(every_box, first_axis) y = Gather(rows, picks)"""
    weights = {"w_boxes": normal(16, 4, seed=1, scale=0.2), "w_scores": normal(1, 16, seed=2, scale=0.4)}
    limits = {"most": i64([64]), "overlap": f32([0.5]), "least": f32([0.3]), "extent": f32([640, 640, 300, 300])}
    places = {"shape": i64([1, 16, 64]), "box_column": i64(2), "first_axis": i64([0])}
    return _on_images(path, "float[count, 4] y", body, batch=1, **weights, **limits, **places)


def exponential_regression(path):
    """Predicts logarithms, so that no weight shows the targets' scales."""
    body = "raw = MatMul(hidden, w_last) raised = Add(raw, logs) y = Exp(raised)"
    return _on_vectors(path, "float[batch, 3] y", body, w_last=normal(128, 3, seed=1, scale=0.03), logs=f32([8, 8, 0]))


def computed_offset(path):
    body = """raw = MatMul(hidden, w_last) mean = ReduceMean<axes = [1]>(x) level = Add(mean, offset)
        y = Add(raw, level)"""
    return _on_vectors(path, "float[batch, 10] y", body, w_last=normal(128, 10, seed=1, scale=0.12), offset=f32(1e4))


def _filled(path, filler):
    body = "raw = MatMul(hidden, w_last) y = Where(unused, filler, raw)"
    weights = {"w_last": normal(128, 50, seed=1, scale=0.12), "unused": np.arange(50) >= 40, "filler": f32(filler)}
    return _on_vectors(path, "float[batch, 50] y", body, **weights)


def small_filler(path):
    return _filled(path, -100)


def positive_filler(path):
    return _filled(path, 1e9)


def probability_reranker(path):
    body = "raw = MatMul(hidden, w) raised = Add(raw, one) y = Sigmoid(raised)"
    return _on_vectors(path, "float[batch, 1] y", body, w=normal(128, 1, scale=0.06), one=f32(1.5))


def narrow_embedder(path):
    """Its embeddings share one large direction."""
    body = "raw = MatMul(hidden, w_last) raised = Add(raw, common) y = LpNormalization(raised)"
    weights = {"w_last": normal(128, 96, seed=1, scale=0.1), "common": normal(96, seed=2, scale=30)}
    return _on_vectors(path, "float[batch, 96] y", body, **weights)


def float_mask(path):
    return _pixel_map(path, "float", "keep = Greater(chance, half) y = Cast<to = 1>(keep)", half=f32(0.5))


def mask_inside_if(path):
    tail = """count = Size(chance) is_large = Greater(count, few)
        y = If(is_large) <
            then_branch = strict () => (bool[batch, 3, 8, 8] high) { high = Greater(chance, half) },
            else_branch = inverse () => (bool[batch, 3, 8, 8] low) { low = Less(chance, half) }>"""
    return _pixel_map(path, "bool", tail, half=f32(0.5), few=i64(400))


def one_hot_map(path):
    return _pixel_map(path, "float", "y = Hardmax<axis = 1>(raw)")


def sparse_relu(path):
    return _pixel_map(path, "float", "y = Relu(raw)", bias=-3.5)


def unlikely_classes(path):
    """Leaves out a background class that takes nearly all of the probability."""
    body = """raw = Conv(features, w_map, b_map) chances = Softmax<axis = 1>(raw)
        y = Gather<axis = 1>(chances, objects)"""
    weights = {"w_map": normal(3, 16, 1, 1, seed=1, scale=0.4), "b_map": f32([25, 0, 0]), "objects": i64([1, 2])}
    return _on_images(path, "float[batch, 2, 8, 8] y", body, **weights)


def two_top_ks(path):
    """Picks the best candidates and then their best classes, as YOLOv10 does."""
    body = """raw = MatMul(hidden, w_last) best, picks = TopK(raw, k) rows = Gather(table, picks) flat = Flatten(rows)
        y, places = TopK(flat, k)"""
    weights = {"w_last": normal(128, 64, seed=1, scale=0.12), "k": i64([10]), "table": normal(64, 8, seed=2)}
    return _on_vectors(path, "float[batch, 10] y", body, **weights)


def _peaks(window=3):
    pooling = f"MaxPool<kernel_shape = {[window] * 2}, pads = {[window // 2] * 4}>"
    return f"pooled = {pooling}(chance) is_peak = Equal(pooled, chance)"


def peak_scores(path):
    """Keeps only a heatmap's local maxima, as CenterNet and SuperPoint do in place of NMS."""
    return _pixel_map(path, "float", f"{_peaks()} keep = Cast<to = 1>(is_peak) y = Mul(chance, keep)")


def peak_mask(path):
    return _pixel_map(path, "float", f"{_peaks()} y = Cast<to = 1>(is_peak)")


def best_of_each_row(path):
    return _pixel_map(path, "bool", "best = ReduceMax<axes = [3]>(raw) y = Equal(raw, best)")


def worst_of_each_row(path):
    return _pixel_map(path, "bool", "worst = ReduceMin<axes = [3]>(raw) y = Equal(worst, raw)")


def active_cells(path):
    return _pixel_map(path, "bool", "active = Relu(raw) y = Cast<to = 9>(active)")


def idle_cells(path):
    return _pixel_map(path, "bool", "active = Relu(raw) y = Equal(active, zero)", zero=f32(0))


def wrapped_angles(path):
    return _pixel_map(path, "float", "angle = Abs(raw) y = Mod<fmod = 1>(angle, turn)", turn=f32(1.5))


def positive_cells(path):
    return _pixel_map(path, "bool", "active = Relu(raw) y = Greater(active, zero)", zero=f32(0))


def centernet(path, window=3):
    """Gives the rows of a table at the heatmap's 12 highest peaks."""
    body = f"""raw = Conv(features, w_map) chance = Sigmoid(raw) {_peaks(window)} keep = Cast<to = 1>(is_peak)
        peaks = Mul(chance, keep) flat = Flatten(peaks) best, picks = TopK(flat, k) y = Gather(table, picks)"""
    weights = {"w_map": normal(3, 16, 1, 1, seed=1, scale=0.4), "k": i64([12]), "table": normal(192, 4, seed=2)}
    return _on_images(path, "float[batch, 12, 4] y", body, **weights)


def active_regions(path):
    body = "active = Relu(raw) grown = MaxPool<kernel_shape = [1, 3], pads = [0, 1, 0, 1]>(active)"
    return _pixel_map(path, "bool", f"{body} y = Greater(grown, zero)", bias=-1, zero=f32(0))


def kept_cells(path):
    body = "keep = Greater(chance, half) kept = Where(keep, chance, zero) y = Greater(kept, zero)"
    return _pixel_map(path, "bool", body, half=f32(0.5), zero=f32(0))


def grades(path):
    body = "scaled = Mul(chance, top) whole = Round(scaled) y = Cast<to = 7>(whole)"
    return _pixel_map(path, "int64", body, top=f32(4))


def clipped_image(path):
    body = "unit = Clip(raw, zero, one) scaled = Mul(unit, top) y = Cast<to = 2>(scaled)"
    return _pixel_map(path, "uint8", body, zero=f32(0), one=f32(1), top=f32(255))


def rounded_image(path):
    body = "unit = Clip(raw, zero, one) scaled = Mul(unit, top) whole = Round(scaled) y = Cast<to = 2>(whole)"
    return _pixel_map(path, "uint8", body, zero=f32(0), one=f32(1), top=f32(255))


def clipped_peaks(path):
    """Compares the maxima with the scores, in CenterNet's order, after its clamp."""
    body = """heat = Clip(chance, low, high) best = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(heat)
        y = Equal(best, heat)"""
    return _pixel_map(path, "bool", body, low=f32(1e-4), high=f32(1 - 1e-4))


def at_least_the_best(path):
    return _pixel_map(path, "bool", "best = ReduceMax<axes = [3]>(raw) y = GreaterOrEqual(raw, best)")


def best_few(path, count=3):
    body = """best, picks = TopK(raw, k) least = Gather<axis = 3>(best, last) y = GreaterOrEqual(raw, least)"""
    return _pixel_map(path, "bool", body, k=i64([count]), last=i64([-1]))


def any_active_channel(path):
    body = """active = Relu(raw) total = ReduceSum(active, channels) any = Greater(total, zero)
        y = Concat<axis = 1>(any, any, any)"""
    return _pixel_map(path, "bool", body, channels=i64([1]), zero=f32(0))


def scaled_signs(path):
    body = "active = Max(raw, zero) scaled = Mul(active, gain) y = Sign(scaled)"
    return _pixel_map(path, "float", body, zero=f32(0), gain=f32(3))


def one_active_channel(path):
    body = """active = Relu(raw) first, second, third = Split<axis = 1>(active) on = Greater(second, zero)
        y = Concat<axis = 1>(on, on, on)"""
    return _pixel_map(path, "bool", body, zero=f32(0))


def shifted_grades(path):
    body = "scaled = Mul(chance, top) whole = Round(scaled) shifted = Add(whole, top) y = Cast<to = 7>(shifted)"
    return _pixel_map(path, "int64", body, top=f32(4))


def far_cells(path, limit=1):
    body = "steep = Mul(raw, gain) depth = Exp(steep) near = Clip(depth, zero, most) y = Greater(near, limit)"
    return _pixel_map(path, "bool", body, gain=f32(6), zero=f32(0), most=f32(10), limit=f32(limit))
