from modelgym_cli import TensorRTBuilder, calibrate, verify
from tests.support.graphs import error_of, samples
from tests.support.precision import (
    outlier_model,
)


def test_outliers_are_smoothed_into_the_weights():
    data = [samples(outlier_model(), 64)]
    feed = samples("m.onnx", seed=1)
    assert error_of("m.onnx", feed, "int8", calib_table=calibrate("m.onnx", data, all_tensors=True))[0] > 0.5
    error, report = error_of("m.onnx", feed, "int8", calib_data=iter(data))
    assert error < 0.05
    assert report.quantization.share == 1
    assert report.quantization.smoothed == 1
    built = TensorRTBuilder("int8", calib_data=data).build("m.onnx")
    assert verify("m.onnx", built, no_engine=True).stages[0].outputs[0].relative_l2 < 0.15
