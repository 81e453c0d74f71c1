"""The verdicts, on simulated pairs with both kinds of noise."""

import math
import random

import pytest

from advisor.features.memory import trend
from advisor.trials.timing import statistics
from advisor.trials.timing.pairs import MOST_PAIRS


def pair(chance, gain, luck, bursts=0.0, periodic=1.0):
    def side(scale):
        process = scale * math.exp(chance.gauss(0, luck))
        return [process * math.exp(chance.gauss(0, 0.02)) * (3 if chance.random() < bursts else 1) for _ in range(10)]

    after = side(1 / gain)
    after[4] *= periodic
    return statistics.Slices(side(1), after)


def final_verdict(chance, **world):
    pairs = []
    while len(pairs) < MOST_PAIRS and not statistics.is_settled(statistics.log_ratios(pairs)):
        pairs.append(pair(chance, **world))
    return statistics.verdict(statistics.log_ratios(pairs))


@pytest.mark.parametrize(("luck", "bursts"), [(0.01, 0), (0.09, 0), (0.05, 0.15)])
def test_equal_scripts_are_called_different_at_most_one_time_in_twenty(luck, bursts):
    chance = random.Random(0)
    verdicts = [final_verdict(chance, gain=1, luck=luck, bursts=bursts) for _ in range(200)]
    assert verdicts.count("faster") + verdicts.count("slower") <= 10


def test_a_gain_of_a_tenth_is_found_beside_bursts():
    chance = random.Random(1)
    assert [final_verdict(chance, gain=1.1, luck=0.04, bursts=0.1) for _ in range(100)].count("faster") >= 80


def test_a_cost_that_recurs_in_every_pair_is_not_taken_for_noise():
    chance = random.Random(2)
    logs = statistics.log_ratios([pair(chance, gain=1, luck=0.005, periodic=6) for _ in range(6)])
    assert statistics.speedup(logs).estimate == pytest.approx(10 / 15, rel=0.03)


def test_swapping_the_sides_inverts_the_speedup():
    chance = random.Random(3)
    for _ in range(30):
        pairs = [pair(chance, gain=1.5, luck=0.05) for _ in range(chance.randint(2, 6))]
        swapped = [statistics.Slices(each.after, each.before) for each in pairs]
        there, back = (statistics.speedup(statistics.log_ratios(each)) for each in (pairs, swapped))
        assert there.low <= there.estimate <= there.high
        assert there.estimate * back.estimate == pytest.approx(1, rel=0.01)


def test_one_pair_gives_no_verdict():
    assert statistics.verdict([math.log(10)]) == "inconclusive"


def test_a_leak_is_told_from_warm_up_and_from_a_sawtooth():
    megabyte, chance = 1 << 20, random.Random(4)

    def growth(used):
        return trend("host", [int((value + chance.random()) * megabyte) for value in used], 0, 1000 * megabyte)

    leak = growth([100 + 2 * step for step in range(60)])
    assert leak.growth_bytes_per_step == pytest.approx(2 * megabyte, rel=0.05)
    assert leak.steps_until_full == pytest.approx(391, abs=20)
    assert growth([100 + 8 * min(step, 30) for step in range(60)]).growth_bytes_per_step == 0
    assert growth([100 + 9 * (step % 6) for step in range(60)]).growth_bytes_per_step == 0
    assert growth([100, 200, 300]).growth_bytes_per_step is None
