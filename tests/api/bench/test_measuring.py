import itertools

from modelgym_cli.api.bench.measuring import end_to_end
from modelgym_cli.api.bench.results import Latency


def test_percentiles_and_noise():
    assert Latency.of(range(100, 0, -1)) == Latency(50.5, 90, 99, 100)
    assert Latency.of([1] * 8 + [2] * 2).is_noisy
    assert not Latency.of([1] * 99 + [9]).is_noisy


def test_inputs_take_turns_and_the_warm_up_is_not_counted():
    seen = []
    assert end_to_end(seen.append, ["a", "b", "c"], 10).runs == 10
    assert len(seen) > 10
    assert all(one != other for one, other in itertools.pairwise(seen))
