from types import SimpleNamespace

from advisor.model.gating import Undecided
from advisor.trials.gate.doubts import about_agreement


def run_with(*bounds):
    unmet = {"varies": False, "is_measured": False, "guarded": [], "is_unexplored": False}
    conditions = [
        Undecided(file="data.py", line=line, code="len(a) == len(b)", test="==", bound=bound, **unmet)
        for line, bound in enumerate(bounds)
    ]
    return SimpleNamespace(undecided=conditions, skips=[SimpleNamespace(kind="training")], updates=[])


def test_one_condition_at_two_places_is_doubted_only_if_a_bound_changes():
    unchanged = SimpleNamespace(added=[], removed=[])
    assert not about_agreement(run_with(5, 9), run_with(5, 9), unchanged, is_a_rules=True)
    assert "data.py:1" in about_agreement(run_with(5, 9), run_with(5, 7), unchanged, is_a_rules=True)[0]
