"""verify passes right models whatever they end in, and reads the answers that a user would."""

import numpy as np
import pytest

from modelgym_cli import InputError, PrecisionSettings, verify
from tests.support import faults, graphs, heads

KINDS = {
    heads.yolo: ["detections"],
    heads.yolo_in_rows: ["detections"],
    heads.top_k_detector: ["detections", "classes", "discrete"],
    heads.detr: ["detections", "classes"],
    heads.classifier: ["classes"],
    heads.offset_logits: ["classes"],
    heads.offset_before_relu: ["values"],
    heads.masked_logits: ["classes"],
    heads.probabilities: ["classes"],
    heads.regression: ["values"],
    heads.embedder: ["embedding"],
    heads.reranker: ["score"],
    heads.labeller: ["discrete"],
    heads.picked_rows: ["values"],
    heads.threshold_mask: ["discrete"],
    heads.thresholded_scores: ["values"],
    heads.uint8_image: ["discrete"],
    heads.empty_map: ["values"],
    heads.sparse_map: ["values"],
    heads.segmenter: ["discrete"],
    heads.kept_rows: ["values"],
    heads.clipped_detector: ["detections"],
    heads.detector_with_logits: ["detections"],
    heads.exponential_regression: ["values"],
    heads.small_filler: ["values"],
    heads.positive_filler: ["values"],
    heads.probability_reranker: ["score"],
    heads.narrow_embedder: ["embedding"],
    heads.two_top_ks: ["values"],
    heads.float_mask: ["discrete"],
    heads.mask_inside_if: ["discrete"],
    heads.one_hot_map: ["discrete"],
    heads.sparse_relu: ["values"],
    heads.unlikely_classes: ["values"],
    heads.peak_scores: ["values"],
    heads.peak_mask: ["discrete"],
    heads.centernet: ["values"],
    heads.best_of_each_row: ["discrete"],
    heads.worst_of_each_row: ["discrete"],
    heads.active_cells: ["discrete"],
    heads.idle_cells: ["discrete"],
    heads.positive_cells: ["discrete"],
    heads.active_regions: ["discrete"],
    heads.kept_cells: ["discrete"],
    heads.grades: ["discrete"],
    heads.clipped_image: ["discrete"],
    heads.rounded_image: ["discrete"],
    heads.wrapped_angles: ["values"],
    heads.clipped_peaks: ["discrete"],
    heads.at_least_the_best: ["discrete"],
    heads.best_few: ["discrete"],
    heads.any_active_channel: ["discrete"],
    heads.scaled_signs: ["discrete"],
    heads.one_active_channel: ["discrete"],
    heads.shifted_grades: ["discrete"],
    heads.far_cells: ["discrete"],
}


def problems(result):
    return [output.problem for stage in result.stages for output in stage.outputs if output.problem]


def first_output(result, stage="engine"):
    return next(each for each in result.stages if each.name == stage).outputs[0]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("make", KINDS)
def test_a_right_graph_passes_and_is_read_as_what_it_is(make, precision):
    result = verify(make("m.onnx"), no_engine=True, precision=precision, samples=200)
    assert problems(result) == []
    assert [output.kind for output in result.stages[0].outputs] == KINDS[make]


@pytest.mark.parametrize("make", [heads.classifier, heads.embedder, heads.reranker, heads.threshold_mask, heads.yolo])
def test_a_right_int8_graph_passes(make):
    samples = graphs.samples(make("m.onnx"), 64, seed=5)
    settings = PrecisionSettings("int8", calib_data=[samples])
    assert problems(verify("m.onnx", no_engine=True, precision=settings)) == []


@pytest.mark.parametrize("make", [heads.threshold_mask, heads.uint8_image, heads.segmenter, heads.labeller])
def test_close_calls_lower_the_agreement_and_do_not_fail(make):
    result = verify(make("m.onnx"), no_engine=True, precision="bf16", samples=1000)
    assert result.passed
    assert 0.5 < first_output(result, "graph").agreement < 1
    assert (
        "are the source's, under"
        in problems(verify("m.onnx", no_engine=True, precision="bf16", samples=1000, min_agreement=1))[0]
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("every detection score is 0", "in the values from 'all_scores'"),
        ("boxes moved by 2 pixels", "detections changed"),
        ("DETR's boxes moved by 1%", "detections changed"),
        ("the runner-up class wins", "top classes changed"),
        ("the small target is 0", "in the values from 'y' at 1/"),
    ],
)
def test_a_failure_names_what_a_user_would_see(fault, cause):
    assert cause in first_output(verify(*faults.plant(fault, "."))).problem


@pytest.mark.parametrize(("last", "unit", "passes"), [("Identity", 0, True), ("Identity", 1, False), ("Neg", 0, False)])
def test_a_small_column_is_judged_alone_unless_it_is_a_hidden_unit(last, unit, passes):
    text = f"""g (float[1, batch, 8] x) => (float[2, batch, 16] y) {{
        unused, h, c = LSTM<hidden_size = 16>(x, w, r, b) state = Concat<axis = 0>(h, c) y = {last}(state) }}"""
    biases = np.zeros((1, 128), np.float32)
    biases[0, 0] = -8  # This closes the first unit's input gate.
    model = graphs.write("m.onnx", text, w=graphs.normal(1, 64, 8, scale=0.4), r=graphs.normal(1, 64, 16), b=biases)
    gains = np.where(np.arange(16) == unit, 1.5, 1).astype(np.float32)
    assert verify(model, faults.Planted(model, faults.output(lambda y: y * gains))).passed == passes


@pytest.mark.parametrize("fill", [np.zeros_like, np.ones_like])
@pytest.mark.parametrize(
    "make",
    [
        heads.peak_mask,
        heads.best_of_each_row,
        heads.worst_of_each_row,
        heads.active_cells,
        heads.idle_cells,
        heads.positive_cells,
        heads.active_regions,
        heads.kept_cells,
        heads.clipped_peaks,
        heads.at_least_the_best,
        heads.best_few,
        heads.any_active_channel,
        heads.scaled_signs,
        heads.one_active_channel,
    ],
)
def test_values_that_the_graph_sets_to_the_boundary_are_no_close_calls(make, fill):
    path = make("m.onnx")
    assert not verify(path, faults.Planted(path, faults.output(fill)))


def test_rows_that_are_picked_without_the_test_for_peaks_fail():
    path = heads.centernet("m.onnx")
    assert not verify(path, heads.centernet("every_cell.onnx", window=1))


@pytest.mark.parametrize("make", [heads.clipped_image, heads.rounded_image])
def test_a_black_pixels_close_calls_do_not_wrap_around_to_white(make):
    path = make("m.onnx")
    assert not verify(path, faults.Planted(path, faults.output(lambda y: np.where(y == 0, np.uint8(128), y))))


@pytest.mark.parametrize("count", [2, 4])
def test_a_score_that_is_its_own_limit_is_no_close_call_without_a_rival(count):
    assert not verify(heads.best_few("m.onnx"), faults.Planted(heads.best_few("other.onnx", count)))


def test_a_tail_that_a_clamp_cuts_off_does_not_widen_the_close_calls():
    assert not verify(heads.far_cells("m.onnx"), faults.Planted(heads.far_cells("other.onnx", limit=3)))


@pytest.mark.parametrize("make", [heads.grades, heads.shifted_grades])
def test_a_cast_of_whole_numbers_has_no_close_calls(make):
    path = make("m.onnx")
    assert not verify(path, faults.Planted(path, faults.output(lambda y: np.maximum(y - 1, 0))))


@pytest.mark.parametrize(("strays", "passes"), [(3, True), (8, False)])
def test_a_few_boxes_that_hold_no_object_may_move(strays, passes):
    path = heads.detr("m.onnx")
    blank = {"image": np.zeros((2, 3, 32, 32), np.float32)}
    engine = faults.Planted(path, faults.output(faults.put(np.s_[:, :strays, 0], 0.9)))
    assert verify(path, engine, data=[blank]).passed == passes


def test_picked_rows_may_come_in_any_order():
    path = heads.picked_rows("m.onnx")
    assert verify(path, faults.Planted(path, faults.output(lambda y: y[:, ::-1]))).passed


def test_a_reranker_that_loses_the_order_fails_within_int8s_error():
    path = heads.reranker("m.onnx")
    result = first_output(verify(path, faults.Planted(path, faults.noisy(0.6)), precision="int8", max_error=5))
    assert "orders of two samples changed" in result.problem


@pytest.mark.parametrize(
    ("make", "fault", "cause"),
    [
        (heads.probability_reranker, faults.noisy(0.12), "orders of two samples changed"),
        (heads.narrow_embedder, faults.given("x", np.negative), "what tells the samples apart"),
        (heads.float_mask, faults.output(faults.put(np.s_[..., 0, 0], 1)), "values changed"),
    ],
)
def test_lost_answers_fail_within_int8s_error(make, fault, cause):
    path = make("m.onnx")
    assert cause in first_output(verify(path, faults.Planted(path, fault), precision="int8")).problem


def test_a_report_is_written_for_scores_far_out_of_range(tmp_path):
    assert not verify(*faults.plant("scores of 3e38", "."), report=tmp_path / "report.html")
    assert "output0" in (tmp_path / "report.html").read_text()


def test_nms_may_keep_either_of_two_close_rivals():
    assert problems(verify(heads.nms_detector("m.onnx"), no_engine=True, samples=100)) == []


def test_a_detector_that_finds_nothing_says_that_no_box_was_matched():
    path = heads.yolo("m.onnx")
    result = verify(path, no_engine=True, data=[{"image": np.zeros((2, 3, 32, 32), np.float32)}])
    assert result.passed
    assert "found no objects" in result.notes[0]


def noisy_model(outputs="float[n, 8] y"):
    text = f"""g (float[n, 8] x, float gain) => ({outputs}) {{
        mean = MatMul(x, w) noise = RandomNormalLike(mean) scaled = Mul(noise, gain) y = Add(mean, scaled) }}"""
    return graphs.write("m.onnx", text, w=graphs.normal(8, 8))


def test_graphs_on_the_cpu_get_the_same_noise():
    result = verify(noisy_model(), no_engine=True)
    assert result.passed
    assert "'node_noise' (RandomNormalLike)" in result.notes[0]
    assert verify("m.onnx", "m.onnx").passed


def test_an_engine_is_refused_only_for_outputs_that_the_noise_reaches():
    path = noisy_model("float[n, 8] y, float[n, 8] mean")
    with pytest.raises(InputError, match=r"(?s)RandomNormalLike.*--ignore-output y$"):
        verify(path, faults.Planted(path))
    assert verify(path, faults.Planted(path), ignore_output=["y"]).passed
    assert verify(path, faults.Planted(path), data=[{"x": graphs.normal(4, 8), "gain": graphs.f32(0)}]).passed


def test_outputs_of_two_sizes_may_share_an_axis_name():
    text = """g (float[n, 1, 8, 8] x) => (float[n, size] a, float[n, size] b) {
        half = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) flat_a = Flatten(half) a = Sigmoid(flat_a)
        quarter = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(half) flat_b = Flatten(quarter)
        b = Sigmoid(flat_b) }"""
    assert verify(graphs.write("m.onnx", text), no_engine=True).passed


def test_random_nodes_are_simulated_in_bf16_too():
    text = """g (float[n, 4, 8, 8] x) => (float[n, 4, 8, 8] y) {
        mean = Conv(x, w) noise = RandomNormalLike(mean) y = Add(mean, noise) }"""
    assert verify(graphs.write("m.onnx", text, w=graphs.normal(4, 4, 1, 1)), no_engine=True, precision="bf16").passed


def test_rows_kept_by_a_threshold_can_be_calibrated():
    samples = graphs.samples(heads.kept_rows("m.onnx"), 16)
    assert verify("m.onnx", no_engine=True, precision=PrecisionSettings("int8", calib_data=[samples])).passed
