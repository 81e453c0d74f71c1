"""The search's decisions, on a bench whose times and verdicts are given. The statistics are the real ones."""

import math
import random
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest

from advisor.engine import Declined, Fix
from advisor.engine.outcomes import Candidate, RuleFailed
from advisor.launch.run import OutOfTime
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.model.report import GateCheck, GateResult
from advisor.model.scouting import Timing
from advisor.trials.gate import WHOLE_JOB
from advisor.trials.search.saving import SavedSearch
from advisor.trials.search.search import Search
from advisor.trials.search.sizing import overtime
from advisor.trials.timing.pairs import SideFailed, TimedPairs, TimedRun

EPOCHS = 100


@dataclass(frozen=True)
class Planted(Fix):
    speedup: float = 1
    confirmed: float | None = None
    """Its speed-up on new runs, if its race was luck."""
    added_bytes: int = 0
    added_start: float = 0
    fails: str | None = None
    """The check of the gate that it fails."""
    raises: Exception | None = None
    overlaps: str | None = None
    outlasts_the_budget: bool = False


def candidate(rule, speedup, effect="exact", others=(), **details):
    fixes = [
        Planted(f"{rule} {each}", effect, [], options={rule: str(each)}, speedup=each, **details)
        for each in (speedup, *others)
    ]
    return Candidate(rule, 0, fixes, expected_gain=1 - 1 / max(speedup, 1.05))


@dataclass
class GivenPairs(TimedPairs):
    sides: tuple = ()
    for_claim: bool = True
    chance: random.Random = None

    def add_pair(self):
        if self.for_claim and any(fix.outlasts_the_budget for fix in self.sides[1]):
            raise OutOfTime
        if error := next((fix.raises for fix in self.sides[1] if isinstance(fix.raises, SideFailed | OutOfTime)), None):
            raise error
        self.pairs.append(tuple(map(self._run, self.sides)))
        self.seconds.append(0)

    def _run(self, fixes):
        speedups = [(self.for_claim and fix.confirmed) or fix.speedup for fix in fixes]
        seconds, start = self.chance.gauss(1, 0.005) / math.prod(speedups), sum(fix.added_start for fix in fixes)
        counts = {"units": 1, "open_ended_iterations": 0, "peak_bytes": 0, "peak_device_bytes": None}
        timing = Timing(slices=[seconds / 4] * 4, ready_seconds=start, **counts)
        return TimedRun(timing, sum(fix.added_bytes for fix in fixes))


@dataclass
class GivenBench:
    seconds: float = 0.01
    """Of a pair of runs, and of a gate check."""
    seed: int = 0
    crash: str | None = None
    gated: list = field(default_factory=list)
    on_gpu, start_seconds, claim_pairs = False, 0, 4

    def __post_init__(self):
        self.chance, self.launcher = random.Random(self.seed), SimpleNamespace(deadline=None)
        self.probed = SimpleNamespace(
            job=Job("train.py", (), None, None),
            survey=SimpleNamespace(error=self.crash),
            limit_bytes=None,
            plan=SimpleNamespace(job_epochs=EPOCHS, job_steps=None, step_seconds=0.01),
            project=SimpleNamespace(diff=lambda _: "", sources=list),
        )

    def job(self, fixes):
        if any(fix.overlaps and other.title.startswith(fix.overlaps) for fix in fixes for other in fixes):
            raise Declined("they change the same line")
        return self.probed.job.patched({fix.title: b"" for fix in fixes}, {})

    def comparison(self, before, after, for_claim=True):
        self.job(after)
        side = SimpleNamespace(schedule=SimpleNamespace(unit="epoch"), compiles=False)
        return GivenPairs(None, side, side, False, sides=(before, after), for_claim=for_claim, chance=self.chance)

    def check(self, before, fix):
        self.gated.append(fix.title)
        parts = [each for each in self.known if each.title in fix.title.split("; ")]
        if error := next((each.raises for each in parts if isinstance(each.raises, RuleFailed)), None):
            raise error
        failed = [GateCheck(name=each.fails, passed=False, detail="No.") for each in parts if each.fails]
        verdict = "same" if not failed else "different" if failed[0].name == "Same result" else "unproved"
        return GateResult(passed=not failed, effect=fix.effect, checks=failed, verdict=verdict)

    def add_pair(self, comparison):
        comparison.add_pair()

    def pair_seconds(self, *_, **__):
        return self.seconds

    gate_seconds = pair_seconds

    def busy_cores(self):
        return 0

    def keep(self, fix, speedup):
        pass

    def already_does(self, kept, fix):
        return False


def search_of(*candidates, budget=100, bench=None, after=None, spent=0):
    bench = bench or GivenBench()
    bench.known = [fix for each in candidates for fix in each.alternatives]
    search = Search(bench, budget, lambda _: None, spent)
    search.run(candidates, after and SavedSearch.model_validate_json(after.saved().model_dump_json()))
    return search


def searched(*candidates, **options):
    trials, recommended, optional = search_of(*candidates, **options).results()
    return {trial.rule: trial for trial in trials}, recommended, optional


def states(trials):
    return {rule: trial.state for rule, trial in trials.items()}


def test_winners_are_kept_by_expected_gain_and_the_claim_is_for_all_of_them():
    bench = GivenBench()
    trials, recommended, _ = searched(
        candidate("small", 1.5), candidate("slow", 0.5), candidate("large", 2), bench=bench
    )
    assert states(trials) == {"large": "kept", "small": "kept", "slow": "rejected"}
    assert recommended.rules == ["large", "small"] and recommended.speedup.estimate == pytest.approx(3, rel=0.03)
    assert bench.gated == ["large 2", "small 1.5"]
    assert recommended.job_seconds_before == pytest.approx(EPOCHS, rel=0.03)


def test_the_fastest_alternative_is_kept():
    assert searched(candidate("workers", 2, others=(4, 3)))[0]["workers"].title == "workers 4"


@pytest.mark.parametrize(
    ("details", "state", "said"),
    [
        ({"fails": "Same result"}, "rejected", "The gate refused"),
        ({"fails": "Changed lines"}, "inconclusive", "could not prove"),
        ({"fails": WHOLE_JOB}, "optional", "as far as the gate could go"),
        ({"effect": "training"}, "optional", "changes what is learned"),
        ({"added_bytes": 10**13}, "optional", "more memory"),
        ({"added_start": 10 * EPOCHS}, "rejected", "at the start"),
        ({"unmeasurable": "It needs a GPU."}, "not measured", "needs a GPU"),
        ({"raises": SideFailed(1, "It crashed.")}, "rejected", "It crashed"),
        ({"raises": SideFailed(0, "It hung.")}, "inconclusive", "without it could not be timed"),
        ({"raises": OutOfTime()}, "out of budget", "the budget did not leave"),
        ({"raises": RuleFailed("odd", "It raised.")}, "rejected", "Its rule has an error"),
        ({"replaces": ("good",)}, "rejected", "does not go with"),
        ({"overlaps": "good"}, "rejected", "cannot be combined"),
    ],
)
def test_a_fast_fix_with_a_flaw_stays_out_of_the_patch_and_costs_no_other(details, state, said):
    trials, recommended, optional = searched(candidate("good", 3), candidate("odd", 2, **details))
    assert (recommended.rules, trials["odd"].state) == (["good"], state) and said in trials["odd"].reason
    assert [each.rule for each in optional] == ["odd"] * (state == "optional")


def test_a_gain_that_new_runs_do_not_confirm_is_not_recommended():
    trials, recommended, _ = searched(candidate("lucky", 2, confirmed=1))
    assert recommended is None and "did not confirm" in trials["lucky"].reason


def test_a_fix_that_frees_memory_outlives_a_lucky_one_and_claims_no_speed():
    _, recommended, _ = searched(candidate("lucky", 2, confirmed=1), candidate("leak", 1, frees_memory=True))
    assert (recommended.rules, recommended.gain) == (["leak"], "memory")


def test_without_budget_nothing_is_run_and_each_fix_names_the_budget_it_needs():
    bench = GivenBench(seconds=10)
    trials, recommended, _ = searched(candidate("a", 3), candidate("b", 2), budget=0, bench=bench)
    assert recommended is None and not bench.gated and 0 < trials["a"].budget_needed < trials["b"].budget_needed


def test_with_slow_runs_fixes_are_timed_together_and_gated_by_class():
    bench, fixes = GivenBench(seconds=10), [candidate("a", 2, "rounding"), candidate("b", 1.5), candidate("c", 1.2)]
    trials, recommended, _ = searched(*fixes, bench=bench)
    assert bench.gated == ["b 1.5; c 1.2", "a 2"] and recommended.effect == "rounding"
    assert all("only together" in trial.reason for trial in trials.values())
    assert [trials[rule].gate.shared_by for rule in "abc"] == [[], ["b", "c"], ["b", "c"]]


def test_a_wrong_fix_does_not_ride_along_with_others():
    fixes = [candidate("wrong", 2, fails="Same result"), candidate("right", 1.5), candidate("fine", 1.2)]
    _, recommended, _ = searched(*fixes, bench=GivenBench(seconds=10))
    assert set(recommended.rules) == {"right", "fine"}


def test_for_a_script_that_crashes_only_a_repair_is_offered():
    fixes = candidate("detach", 1, "training"), candidate("other", 2)
    trials, recommended, optional = searched(*fixes, bench=GivenBench(crash="RuntimeError"))
    assert states(trials) == {"detach": "optional", "other": "inconclusive"}
    assert recommended is None and optional[0].speedup is None


@pytest.mark.parametrize("seed", range(30))
def test_whatever_is_recommended_passed_the_gate_and_is_as_fast_as_claimed(seed):
    chance = random.Random(seed)
    fixes = [
        candidate(
            f"rule{index}", chance.choice([0.7, 1, 1.01, 1.3, 2]), fails=chance.choice([None, None, "Same result"])
        )
        for index in range(5)
    ]
    _, recommended, _ = searched(*fixes, bench=GivenBench(seed=seed))
    sound = {each.rule: each.alternatives[0].speedup for each in fixes if not each.alternatives[0].fails}
    chosen = recommended.rules if recommended else []
    assert {rule for rule in sound if sound[rule] > 1.1} <= set(chosen) <= {rule for rule in sound if sound[rule] >= 1}
    assert not chosen or recommended.speedup.estimate == pytest.approx(math.prod(map(sound.get, chosen)), rel=0.03)


def test_a_resumed_search_tries_only_what_is_open_and_claims_for_all_fixes():
    done = [candidate("good", 2, others=(3,)), candidate("slow", 0.5), candidate("opt", 2, "training")]
    first, bench = search_of(*done, candidate("late", 1.5, raises=OutOfTime())), GivenBench()
    assert not first.is_finished
    search = search_of(*done, candidate("late", 1.5), bench=bench, after=first)
    _, recommended, (optional,) = search.results()
    assert bench.gated == ["late 1.5", "opt 2"] and search.is_finished
    assert recommended.speedup.estimate == pytest.approx(4.5, rel=0.03)
    assert optional.speedup.estimate == pytest.approx(9, rel=0.03)


@pytest.mark.parametrize("details", [{"confirmed": 0.2}, {"outlasts_the_budget": True}, {"fails": "Same result"}])
def test_a_resumed_search_never_loses_what_was_confirmed(details):
    first = search_of(candidate("good", 2), candidate("late", 1.5, raises=OutOfTime()))
    trials, recommended, _ = searched(candidate("good", 2), candidate("late", 1.5, **details), after=first)
    assert recommended == first.results()[1] and trials["late"].state != "kept"


def test_a_fix_that_passed_the_gate_is_offered_and_only_confirmed_on_resuming():
    first, bench = search_of(candidate("good", 2, outlasts_the_budget=True)), GivenBench()
    (trial,), recommended, _ = first.results()
    assert trial.is_safe_but_untimed and not recommended and not first.is_finished
    assert searched(candidate("good", 2), bench=bench, after=first)[1].rules == ["good"] and not bench.gated


def test_a_fate_is_not_carried_over_to_another_change():
    with pytest.raises(AdvisorError, match="no longer write"):
        search_of(candidate("good", 3), after=search_of(candidate("good", 2)))


@pytest.mark.parametrize(
    ("seconds", "spent", "least", "most"), [(1, 20, 120, 120), (20, 60, 200, 370), (500, 200, 0, 340)]
)
def test_a_search_sizes_its_budget_by_what_a_proof_takes(seconds, spent, least, most):
    search = search_of(candidate("a", 3), candidate("b", 2), budget=None, bench=GivenBench(seconds), spent=spent)
    assert least <= search.budget.seconds <= most


def test_a_fix_comes_before_one_that_it_makes_needless_and_a_long_job_gets_time_for_all():
    bench = GivenBench()
    searched(candidate("cache", 2), candidate("features", 3, replaces=("cache",), compile_seconds=5), bench=bench)
    assert bench.gated == ["features 3"]

    bench = GivenBench(4)
    bench.probed.plan.job_steps = 10**6
    many = [candidate(f"fix{number}", 2) for number in range(12)]
    assert search_of(*many, budget=None, bench=bench).budget.seconds > 120


def test_a_project_of_many_lines_is_taken_for_a_long_job():
    bench, many = GivenBench(4), [candidate(f"fix{number}", 2) for number in range(12)]
    assert search_of(*many, budget=None, bench=bench).budget.seconds == 120
    bench = GivenBench(4)
    bench.probed.project.sources = lambda: [SimpleNamespace(text="pass\n" * 200)] * 2
    assert search_of(*many, budget=None, bench=bench).budget.seconds > 300


def test_a_cheap_proof_and_a_measured_cost_come_before_a_dear_proof_and_a_bound():
    bench, bound = GivenBench(), replace(candidate("bound", 5), is_bound=True)
    searched(candidate("dear", 4, compile_seconds=5), bound, candidate("cheap", 2), bench=bench)
    assert bench.gated == ["cheap 2", "bound 5", "dear 4"]


@pytest.mark.parametrize(("first", "state"), [(0.85, "kept"), (0.2, "rejected")])
def test_one_disturbed_pair_does_not_cost_a_promising_fix(first, state):
    bench = GivenBench()
    spells = iter([1, 4 / first])
    bench.chance = SimpleNamespace(gauss=lambda *_: next(spells, 1))
    assert states(searched(candidate("large", 4), bench=bench)[0]) == {"large": state}


@pytest.mark.parametrize(("left", "planned_end", "more"), [(70, 150, 0), (35, 150, 25), (-20, 150, 60), (0, 420, 10)])
def test_a_confirmation_gets_bounded_overtime_for_its_pairs(left, planned_end, more):
    assert overtime(GivenBench(seconds=10), [], left, planned_end) == more
