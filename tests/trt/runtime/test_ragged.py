"""Ragged runs, on which a search's pins and timings for text rely."""

import numpy as np
import pytest

from modelgym_cli import InputError, ShapeProfile
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.trt.runtime.ragged import RaggedRunner
from tests.support import graphs
from tests.support.graphs import normal
from tests.tuning.helpers import texts


def ragged(path, *pins):
    """Return a ragged runner on the CPU, and the list in which it notes each shape that it runs."""
    model = CpuModel.exact(Source.open(path).model)
    shapes_run = []

    def run(feed):
        shapes_run.append(feed["attention_mask"].shape)
        return model.run(feed)

    bounds = [ShapeProfile("", (1, 1), (8, 64), (8, 64)), *(ShapeProfile("", pin, pin, pin) for pin in pins)]
    profiles = [{"input_ids": each, "attention_mask": each} for each in bounds]
    return RaggedRunner(run, profiles, "attention_mask"), shapes_run


def test_a_ragged_run_sorts_pads_to_the_nearest_profile_and_restores_the_order():
    runner, shapes_run = ragged(graphs.encoder("m.onnx"), (8, 24))
    feed = texts([3, 60, 20, 5, 50, 18, 2, 9, 21, 19, 17, 22, 4, 7, 1, 23, 6])
    actual = runner.run(feed)["hidden"]
    expected = graphs.run_exact("m.onnx", **feed)["hidden"] * feed["attention_mask"][..., None]
    # The first three runs show that padding changes nothing.
    assert shapes_run[3:] == [(8, 64), (8, 24), (8, 24)]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    with pytest.raises(InputError, match="takes 64"):
        runner.run(texts([70], 80))


@pytest.mark.parametrize("pooled", ["h", "masked"])
def test_a_model_that_sees_its_padding_is_refused(pooled):
    text = f"""g (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask) => (float[batch, 8] y) {{
        h = Gather(table, input_ids)\n keep = Cast<to = 1>(attention_mask)\n column = Unsqueeze(keep, last)
        masked = Mul(h, column)\n y = ReduceMean<axes = [1], keepdims = 0>({pooled}) }}"""
    runner, _ = ragged(graphs.write("m.onnx", text, table=normal(100, 8), last=graphs.i64([-1])))
    with pytest.raises(InputError, match="Padding changes"):
        runner.run(texts([5, 30]))
