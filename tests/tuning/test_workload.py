import numpy as np

from modelgym_cli import DataOptions, ShapeSettings
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.resolving import resolve_profiles
from modelgym_cli.tuning.workload import split_samples
from tests.support import graphs
from tests.tuning.helpers import texts


def lengths_in(feeds):
    return set(np.concatenate([feed["attention_mask"].sum(1) for feed in feeds]).tolist())


def test_no_sample_both_calibrates_and_judges():
    source = Source.open(graphs.encoder("m.onnx"))
    profile = resolve_profiles(source.signature, ShapeSettings())[0]
    workload = split_samples(source, profile, [texts(range(10, 50))] * 3, DataOptions(), 256)
    calibration, checked = lengths_in(workload.calibration), lengths_in(workload.checked)
    assert workload.calibration_samples == 20
    assert workload.checked_samples == 20
    assert calibration & checked == set()
    assert calibration | checked == set(range(10, 50))


def test_only_real_texts_count_as_mixed_in_length():
    source = Source.open(graphs.encoder("m.onnx"))
    profile = resolve_profiles(source.signature, ShapeSettings())[0]
    found = [
        split_samples(source, profile, data, DataOptions(), 256).has_mixed_lengths("attention_mask")
        for data in ([texts(range(10, 20))], [texts([9] * 10)], None)
    ]
    assert found == [True, False, False]
