import numpy as np

from modelgym_cli import DataOptions, ShapeSettings
from modelgym_cli.api.bench.workload import make_workload
from modelgym_cli.graph.source import Source
from tests.support import graphs
from tests.tuning.helpers import texts


def feeds_from(model, data, batch_sizes=()):
    return make_workload(Source.open(model), ShapeSettings(), [], batch_sizes, data, DataOptions()).feeds


def test_real_texts_keep_their_order_and_each_batch_is_padded_to_its_longest():
    feeds = feeds_from(graphs.encoder("m.onnx"), iter([texts([3, 9]), texts([5])]), [1, 2])
    masks = [feed["attention_mask"] for feed in feeds[2]]
    assert [mask.sum(axis=1).tolist() for mask in masks] == [[3, 9], [5, 3], [9, 5], [3, 9]]
    assert [mask.shape[1] for mask in masks] == [9, 5, 9, 9]
    assert [feed["input_ids"].shape for feed in feeds[1]] == [(1, 3), (1, 9), (1, 5), (1, 3)]


def test_a_fixed_batch_of_real_samples_stays_whole():
    samples = graphs.normal(8, 64)
    np.save("d.npy", samples)
    feeds = feeds_from(graphs.mlp("m.onnx", batch=4), "d.npy")
    assert list(feeds) == [4]
    np.testing.assert_array_equal([feed["x"] for feed in feeds[4]], samples.reshape(2, 4, 64))
