import random

import pytest

from advisor.analysis.memory import TRAINING, Overweight, Relief
from advisor.engine import Fix
from advisor.engine.outcomes import Candidate
from advisor.features.forecast import forecast
from advisor.features.memory import Epochs, trend
from advisor.inputs.sizes import bytes_of
from advisor.model.memory import MemoryUse, Peak
from advisor.model.weighing import Load, Weighing
from advisor.trials.fitting.choosing import Chooser
from harness import advisor

MB = 10**6


def weighing(beside=500, **working):
    peaks = [
        Peak(moment=moment, kinds={"activations": size * MB}, holders=[], total_bytes=(beside + size) * MB)
        for moment, size in working.items()
    ]
    uses = [MemoryUse(device="host", peaks=peaks)]
    return Weighing(device="host", peak_bytes=peaks[0].total_bytes, capacity_bytes=None, uses=uses)


def candidate(rule, moments, *shares_and_prices):
    fixes = [
        Fix(f"{rule} {share}", "rounding", [], relief=Relief(moments, share, slows=p)) for share, p in shares_and_prices
    ]
    return Candidate(rule, 0, fixes, 0)


def test_the_cheapest_set_that_fits_comes_first_and_then_only_stronger_ones():
    parts = candidate("parts", TRAINING, (0.5, 0.01), (0.75, 0.02), (0.9, 0.03))
    others = [candidate("blocks", TRAINING, (0.9, 0.3)), candidate("chunks", ["evaluation"], (0.9, 0))]
    chooser = Chooser(Overweight(weighing(backward=2000, evaluation=1500), 1200 * MB), [parts, *others])

    def titles():
        return [fix.title for _, fix in chooser.cheapest()]

    assert titles() == ["parts 0.75", "chunks 0.9"]
    chooser.did_not_fit(chooser.cheapest())
    assert titles() == ["parts 0.9", "chunks 0.9"]
    chooser.rule_out(parts)
    assert titles() == ["blocks 0.9", "chunks 0.9"]


@pytest.mark.parametrize("seed", range(5))
def test_the_forecast_bounds_memory_that_grows_with_batch_and_length(seed):
    chance = random.Random(seed)
    fixed, per_token, per_pair = chance.uniform(1, 300) * MB, chance.uniform(2e4, 2e5), chance.uniform(0, 500)

    def needed(rows, length):
        return round(fixed + rows * length * (per_token + per_pair * length))

    def run(rows):
        loads = [
            Load(moment="backward", shape=[rows, n], are_tokens=True, tensor_bytes=needed(rows, n))
            for n in (256, *(chance.randrange(30, 256) for _ in range(6)))
        ]
        seen = weighing(0, backward=needed(rows, 256) // MB)
        return seen.model_copy(update={"loads": loads, "batch_sizes": (64, rows)})

    predicted = forecast([run(16), run(8), run(4)], needed(40, 256))
    assert 1 <= predicted.needed_bytes / needed(64, 256) < 1.1
    assert 30 < predicted.fitting_batch_size <= 40


def test_only_growth_that_outlasts_an_epoch_is_forecast():
    def growth(used, starts):
        seen = trend("host", [round(size * MB) for size in used], 0, 10**10, Epochs(starts, 20))
        return bool(seen.growth_bytes_per_step), seen.steps_until_full is not None

    assert growth(range(0, 300, 5), [0, 20, 40]) == (True, True)
    assert growth([step // 20 * 40 + step / 10 for step in range(60)], [0, 20, 40])[0] is False
    assert growth(range(0, 75, 5), [0]) == (True, False)


@pytest.mark.parametrize(
    ("size", "count"), [("12GB", 12 * 10**9), ("1500mb", 1500 * MB), ("1.5 GiB", 3 * 2**29), ("16G", 2**34)]
)
def test_sizes(size, count):
    assert bytes_of(size) == count


@pytest.mark.parametrize("size", ["12", "0GB", "lots", "1e3MB"])
def test_a_malformed_size_is_refused_at_once(tmp_path, size):
    result = advisor("check", "--memory", size, "train.py", cwd=tmp_path)
    assert result.returncode == 1 and f"such as 12GB or 1500MB, and is '{size}'" in result.stderr
