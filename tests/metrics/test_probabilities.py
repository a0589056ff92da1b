import numpy as np
import pytest

from modelgym_cli.metrics.probabilities import probability_error


def words():
    """Return a text detector's map of ten words, each 12 by 100 pixels."""
    page = np.zeros((1, 256, 256), np.float32)
    for line in range(10):
        page[0, 20 * line + 10 : 20 * line + 22, 50:150] = 1
    return page


def test_an_edge_that_moves_by_a_pixel_costs_its_share_of_the_mask():
    moved = words()
    moved[0, 9, 50:150] = 1
    error = probability_error(words(), moved)
    assert error.relative == pytest.approx(100 / 12_000)
    assert error.largest == 0


@pytest.mark.parametrize("place", [np.s_[0, 14:16, 90:92], np.s_[0, 240, 240]])
def test_a_hole_or_a_speck_is_no_edge(place):
    damaged = words()
    damaged[place] = 1 - damaged[place]
    assert probability_error(words(), damaged).largest == 1


def test_a_whole_mask_shifted_by_a_pixel_shows():
    assert probability_error(words(), np.roll(words(), 1, axis=1)).relative == pytest.approx(2 / 12)


def test_one_lost_peak_of_a_heat_map_shows():
    peaks = np.zeros((1, 128, 128), np.float32)
    for centre in range(4, 124, 4):
        peaks[0, centre - 1 : centre + 2, centre - 1 : centre + 2] = 0.2
        peaks[0, centre, centre] = 0.9
    lost = peaks.copy()
    lost[0, 4, 4] = 0.2
    assert probability_error(peaks, lost).largest == pytest.approx(0.7)


def test_a_probability_near_zero_counts_against_an_even_chance():
    assert probability_error(np.float32([0.001]), np.float32([0.01])).relative == pytest.approx(0.018)
