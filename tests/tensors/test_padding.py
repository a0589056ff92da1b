import numpy as np
import pytest

from modelgym_cli.tensors import padding
from modelgym_cli.tensors.signature import Signature, TensorSpec, ValueRange

TEXT = Signature(
    (TensorSpec("ids", "int64", ("batch", "sequence")), TensorSpec("mask", "int64", ("batch", "sequence"))),
    (),
    value_ranges={"mask": ValueRange(0, 1, is_mask=True)},
)
IDS = np.array([[1, 2, 3], [4, 5, 6]])
MASK = np.array([[1, 1, 0], [1, 0, 0]])


def test_a_length_reaches_the_last_real_token():
    assert padding.real_lengths(np.array([[1, 1, 0], [1, 0, 1]])).tolist() == [2, 3]


def test_an_axis_is_cut_or_padded_with_zeros():
    assert padding.pad_or_cut(IDS, [1], 2).tolist() == [[1, 2], [4, 5]]
    assert padding.pad_or_cut(IDS, [1], 4).tolist() == [[1, 2, 3, 0], [4, 5, 6, 0]]


def test_batches_are_joined_at_the_widest_size():
    batches = [np.array([[1]]), np.array([[2, 3]])]
    assert padding.concatenate_padded(batches).tolist() == [[1, 0], [2, 3]]
    assert padding.concatenate_padded(batches, at_least=(3,)).tolist() == [[1, 0, 0], [2, 3, 0]]


def test_padding_is_zeroed_only_in_per_token_outputs():
    assert padding.without_padding(IDS[..., None], MASK)[..., 0].tolist() == [[1, 2, 0], [4, 0, 0]]
    assert padding.without_padding(np.ones((2, 5)), MASK).all()


@pytest.mark.parametrize(
    "tensor",
    [IDS[..., None], IDS.reshape(6, 1), IDS.T[..., None], IDS[:, None, :, None]],
    ids=["batch first", "flattened", "sequence first", "split into heads"],
)
def test_real_tokens_are_found_in_each_layout(tensor):
    real = padding.real_positions(tensor, {"ids": IDS, "mask": MASK}, TEXT)
    assert sorted(real.ravel()) == [1, 2, 4]


def test_single_samples_are_cut_to_their_tokens_and_empty_rows_are_dropped():
    feed = {"ids": IDS, "mask": np.array([[1, 1, 0], [0, 0, 0]])}
    (sample,) = padding.single_samples([feed], TEXT)
    assert sample["ids"].tolist() == [[1, 2]]
    assert sample["mask"].tolist() == [[1, 1]]
