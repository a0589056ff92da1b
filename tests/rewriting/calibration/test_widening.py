"""With samples, a conversion is compared with its source, and the nodes that spoil it stay in fp32."""

import numpy as np
import pytest

from modelgym_cli import PrecisionSettings
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.calibration.reservoir import Reservoir
from modelgym_cli.rewriting.calibration.widening import fewest_needed
from modelgym_cli.rewriting.recipe import Recipe
from tests.support import graphs
from tests.support.graphs import f32, kept, normal, relative_l2, rewritten, run_exact, run_rounded, write

WIDTH = 32
WEIGHTS = {f"w{index}": normal(WIDTH, WIDTH, seed=index, scale=WIDTH**-0.5) for index in range(6)}
CONSTANTS = {
    "offset": 900 + normal(WIDTH, seed=7),
    # ONNX Runtime 1.23 takes a variance from the sum of squares, so on a larger mean its own fp32 result is noise.
    "mean": 260 + normal(WIDTH, seed=7),
    "near_w2": WEIGHTS["w2"] + normal(WIDTH, WIDTH, seed=8, scale=1e-3),
    "steep": f32(300),
    "ones": np.ones(WIDTH, np.float32),
    "yes": np.array(True),
}
CANCELLATION = "up = Add(b, offset) c = Sub(up, offset)"


def network(middle):
    """Two healthy layers on each side of `middle`, which takes b to c."""
    text = f"""g (float[batch, {WIDTH}] x) => (float[batch, {WIDTH}] y) {{
        a = MatMul(x, w0)  active = Tanh(a)  b = MatMul(active, w1)
        {middle}
        d = MatMul(c, w4)  late = Tanh(d)  y = MatMul(late, w5)
    }}"""
    return write("m.onnx", text, **WEIGHTS, **CONSTANTS)


def stream():
    """Samples that can be read only once."""
    return ({"x": normal(4, WIDTH, seed=seed)} for seed in range(100, 104))


def error_on_other_samples(model):
    x = normal(16, WIDTH, seed=999)
    return relative_l2(run_rounded(model, x=x)["y"], run_exact("m.onnx", x=x)["y"])


def widened(report):
    return {node.name.removeprefix("node_") for node in report.kept if "calibration samples" in node.reason}


@pytest.mark.parametrize("precision", ["fp16", "bf16", "bf16_fp16"])
def test_a_healthy_model_costs_one_simulation_and_is_unchanged(precision, monkeypatch):
    simulated, rounded = [], CpuModel.rounded
    monkeypatch.setattr(CpuModel, "rounded", lambda model: simulated.append(model) or rounded(model))
    path = network("c = Relu(b)")
    assert rewritten(path, precision, calib_data=stream())[1] == rewritten(path, precision)[1]
    assert len(simulated) == 1


@pytest.mark.parametrize("precision", ["fp16", "bf16", "bf16_fp16"])
def test_only_the_nodes_of_a_cancellation_are_widened(precision):
    path = network(CANCELLATION)
    assert error_on_other_samples(rewritten(path, precision)[0]) > 0.1
    model, report = rewritten(path, precision, calib_data=stream())
    assert widened(report) == {"up", "c"}
    assert error_on_other_samples(model) < 0.02


@pytest.mark.parametrize(
    ("middle", "culprits"),
    [
        pytest.param(
            "p = MatMul(b, w2) q = MatMul(b, near_w2) gap = Sub(p, q) c = Mul(gap, steep)",
            {"p", "q", "gap"},
            id="near-equal products",
        ),
        pytest.param(
            "up = Add(b, mean) c = LayerNormalization(up, ones)", {"up", "c"}, id="small differences on a large mean"
        ),
        pytest.param(
            """up = Add(b, offset) down = Sub(up, offset) between = MatMul(down, w2) soft = Tanh(between)
            more = MatMul(soft, w3) up2 = Add(more, offset) c = Sub(up2, offset)""",
            {"up", "down", "up2", "c"},
            id="two separate faults",
        ),
        pytest.param(
            f"""c = If(yes) <
                then_branch = t () => (float[batch, {WIDTH}] down) {{
                    [node_up] up = Add(b, offset) [node_down] down = Sub(up, offset) }},
                else_branch = e () => (float[batch, {WIDTH}] other) {{ other = Relu(b) }}>""",
            {"up", "down"},
            id="in a branch",
        ),
    ],
)
def test_a_fault_that_is_no_overflow_is_found(middle, culprits):
    path = network(middle)
    assert error_on_other_samples(rewritten(path)[0]) > 0.05
    model, report = rewritten(path, calib_data=stream())
    assert widened(report) == culprits
    assert error_on_other_samples(model) < 0.01


def test_all_that_leads_to_a_steep_function_is_widened_and_what_follows_is_not():
    model, report = rewritten(network("scaled = Mul(b, steep) c = Cos(scaled)"), calib_data=stream())
    assert {"node_a", "node_b", "node_scaled", "node_c"} <= kept(report).keys()
    assert "node_y" not in kept(report)
    assert "--no-tf32" in report.notes[-1]
    assert error_on_other_samples(model) < 0.01


def test_a_graph_that_needs_fp32_throughout_says_so():
    text = f"""g (float[batch, {WIDTH}] x) => (float[batch, {WIDTH}] y) {{
        p = MatMul(x, w2) q = MatMul(x, near_w2) y = Sub(p, q) }}"""
    _, report = rewritten(write("m.onnx", text, **WEIGHTS, **CONSTANTS), calib_data=stream())
    assert report.effective == "fp32"
    assert "Only keeping every node in fp32 helps" in report.notes[0]


def test_the_16_bit_part_of_an_int8_graph_is_checked_too():
    model, report = rewritten(network(CANCELLATION), "int8", calib_data=stream())
    assert widened(report) == {"up", "c"}
    assert report.quantization.quantized
    assert error_on_other_samples(model) < 0.05


def test_random_nodes_draw_the_same_numbers_on_both_sides():
    _, report = rewritten(network("noise = RandomNormalLike(b) c = Add(b, noise)"), calib_data=stream())
    assert not report.notes


def test_nan_in_the_source_is_not_blamed_on_the_conversion():
    _, report = rewritten(network("c = Sqrt(b)"), calib_data=stream())
    assert not report.notes


def test_the_measurements_give_the_same_graph_without_the_data():
    source = Source.open(network(CANCELLATION))
    first = Recipe(settings=PrecisionSettings(calib_data=stream())).apply(source)
    again = Recipe(settings=PrecisionSettings(), measurements=first.measurements).apply(source)
    assert first.measurements.widened == ("node_up", "node_c")
    assert (again.report.kept, again.report.nodes) == (first.report.kept, first.report.nodes)


def test_build_says_what_it_widened_and_verify_replays_it(mgym, tmp_path):
    path = network(CANCELLATION)
    np.save("d.npy", normal(16, WIDTH, seed=50))
    [note] = mgym("build", path, "--calib-data", "d.npy", "--json").json["precision_report"]["notes"]
    assert "in 'y', the relative L2 error is 0." in note
    assert "keeps 2 of those 8 nodes in fp32, with a relative L2 error of 0.00" in note
    (tmp_path / "d.npy").unlink()
    mgym("verify", path, "m.engine", "--no-engine")


def test_a_transformer_with_padding_is_left_alone():
    path = graphs.encoder("m.onnx", layers=2)
    graphs.write_samples("d.npz", path)
    assert not widened(rewritten(path, calib_data="d.npz")[1])


@pytest.mark.parametrize(("culprits", "most_trials"), [({0}, 20), ({499, 500, 501}, 40), ({3, 400, 998}, 55)])
def test_a_few_nodes_among_a_thousand_are_found_in_few_trials(culprits, most_trials):
    trials = []
    assert set(fewest_needed(range(1000), lambda nodes: trials.append(nodes) or culprits <= set(nodes))) == culprits
    assert len(trials) <= most_trials


def test_what_is_left_when_the_trials_run_out_is_enough():
    culprits, trials = set(range(0, 500, 7)), []
    found = fewest_needed(range(1000), lambda nodes: trials.append(nodes) or culprits <= set(nodes))
    assert culprits <= set(found) <= set(range(500))
    assert len(trials) <= 65


def test_a_reservoir_draws_from_the_whole_stream_within_its_bytes():
    reservoir, buffer = Reservoir(64, most_bytes=10_000), np.zeros(250, np.float32)
    for number in range(1000):
        buffer[:] = number
        reservoir.offer({"x": buffer})
    numbers = {int(sample["x"][0]) for sample in reservoir.samples}
    assert len(numbers) == 10
    assert min(numbers) < 500 < max(numbers)


def test_a_fault_that_fp32_does_not_fix_is_reported_and_nothing_is_widened(monkeypatch):
    def faulty_rewrite(model, *_):
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"
        return ()

    monkeypatch.setattr("modelgym_cli.rewriting.pipeline.optimize", faulty_rewrite)
    _, report = rewritten(network("c = Relu(b)"), calib_data=stream())
    assert "fp32 does not help" in report.notes[0]
    assert not widened(report)


def test_a_model_whose_rounding_spoils_an_index_is_fixed():
    middle = f"""{CANCELLATION.replace("c =", "down =")}
        loss = Sub(down, b) gap = Abs(loss) scaled = Mul(gap, steep) index = Cast<to = 7>(scaled)
        picked = Gather(ones, index) c = Mul(picked, b)"""
    model, report = rewritten(network(middle), calib_data=stream())
    assert {"node_up", "node_down"} <= kept(report).keys()
    assert error_on_other_samples(model) < 0.01
