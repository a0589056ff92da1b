import numpy as np
import pytest

from modelgym_cli.tensors.placement import RunSize, place, rounded_up


def texts_of(run):
    return np.compress(run.segments, run.texts).tolist()


def test_texts_of_usual_lengths_fill_their_rows_and_never_overlap():
    lengths = np.random.default_rng(0).lognormal(3.22, 0.6, 512).round().clip(1, 128).astype(int)
    runs = list(place(lengths, 128, RunSize(rows=32, texts=512)))
    assert sorted(text for run in runs for text in texts_of(run)) == list(range(512))
    for run in runs:
        assert lengths[texts_of(run)].tolist() == np.compress(run.segments, run.lengths).tolist()
        ends = np.cumsum(run.lengths)
        assert ((ends - run.lengths) // 128 == (ends - 1) // 128).all()
        assert ends[-1] == run.rows * 128 <= 32 * 128
    assert lengths.sum() / (128 * sum(run.rows for run in runs)) >= 0.97


@pytest.mark.parametrize(("rows", "runs"), [(13, [13]), (33, [32, 1]), (48, [32, 16]), (49, [49]), (97, [64, 32, 1])])
def test_rows_just_above_a_step_take_a_second_run(rows, runs):
    placed = place(np.full(rows, 128), 128, RunSize(rows=64, texts=1024), ladder=(1, 4, 8, 12, 16, 32, 64))
    assert [run.rows for run in placed] == runs


def test_a_run_ends_when_it_has_its_most_texts():
    runs = place(np.ones(20, int), 32, RunSize(rows=2, texts=8))
    assert [(run.rows, len(texts_of(run))) for run in runs] == [(1, 8), (1, 8), (1, 4)]


@pytest.mark.parametrize(
    ("needed", "expected"),
    [((1, 1), (1, 1)), ((2, 5), (3, 8)), ((3, 9), (3, 12)), ((1, 5), (3, 8)), ((4, 5), (4, 8)), ((5, 17), (6, 24))],
)
def test_a_size_goes_up_to_the_first_step_with_room_for_its_rows_and_its_texts(needed, expected):
    ladder = [RunSize(rows=1, texts=4), RunSize(rows=3, texts=12)]
    size = rounded_up(RunSize(rows=needed[0], texts=needed[1]), ladder, RunSize(rows=6, texts=24))
    assert (size.rows, size.texts) == expected
