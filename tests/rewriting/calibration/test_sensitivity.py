import pytest

from modelgym_cli import calibrate
from modelgym_cli.graph.analysis.weight_layers import find_weight_layers
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.calibration.ranges import measure_table
from modelgym_cli.settings.precision import CalibrationMethod
from tests.support import graphs
from tests.support.graphs import error_of, samples
from tests.support.precision import (
    normalized,
    outlier_model,
)


def test_a_table_cannot_smooth_so_it_leaves_the_outlier_in_float():
    result = calibrate(outlier_model(), [samples("m.onnx", 64)])
    assert list(result.left_out) == ["spiky"]
    assert result.table.scales["spiky"] == 0
    error, report = error_of("m.onnx", samples("m.onnx", seed=1), "int8", calib_table=result)
    assert error < 0.05
    assert report.quantization.share == pytest.approx(8 / 9)


def left_in_float(path, negligible_nodes):
    signature = Source.open(path).signature
    model = normalized(path)
    layers = find_weight_layers(model)
    data = [samples(path, 64)]
    measured = measure_table(
        model, signature, data, layers, CalibrationMethod.MSE, skip_sensitive=True, negligible_nodes=negligible_nodes
    )
    return list(measured.sensitive)


def test_negligible_layers_pay_for_no_float_layer():
    assert left_in_float(outlier_model(), lambda model: ()) == ["spiky"]
    assert left_in_float(outlier_model(), lambda model: {"node_wide", "node_narrow"}) == []


def test_an_accurate_model_is_not_searched_for_negligible_layers():
    assert left_in_float(graphs.mlp("m.onnx"), lambda model: pytest.fail("The search ran.")) == []
