"""The order of the findings: by the time that each stands for in the whole job."""

from advisor.model.ledger import Ledger
from advisor.model.report import Cost, Measurement, Report


def order(report: Report) -> list[int]:
    """Indices into `Report.findings`. Bounds and unknown costs come last, in the order of their rules' estimates."""
    indices = range(len(report.findings))
    if report.preview or report.crash:  # the times are not those of the real job
        return list(indices)
    saved, patch = _savings(report), report.recommended
    freed = {each.finding for each in report.trials if each.state == "kept" and patch and patch.gain == "memory"}

    if report.fit and report.fit.outcome != "fitted already":
        return sorted(indices, key=lambda index: (index not in freed, -(report.findings[index].cost.bytes or 0)))

    def rank(index: int) -> tuple[bool, float, bool]:
        cost = report.findings[index].cost
        spent = 0 if cost.is_bound else job_share(cost, report.profile.ledger)
        return index not in freed, -saved.get(index, spent), not spent

    return sorted(indices, key=rank)


def job_share(cost: Cost, books: Ledger | None) -> float:
    """An epoch's share includes what arises in its steps, so the two are not added."""
    steady = max((cost.share or 0) * _weight("step", books), (cost.epoch_share or 0) * _weight("epoch", books))
    return steady + (cost.job_share or 0)


def _weight(unit: str, books: Ledger | None) -> float:
    """The part of the job that is spent in steps, or in epochs."""
    if not (books and books.seconds):
        return 1
    if unit == "step":
        in_steps = books.seconds_of("steps", "data") + books.steps * books.chore_seconds_per_step
        return min(1.0, in_steps / books.seconds)
    return 1 - books.seconds_of("setup", "after") / books.seconds if books.scope == "job" else 1


def _savings(report: Report) -> dict[int, float]:
    """By finding, the share of the original job that its fix was measured to save."""
    books, patch = report.profile.ledger, report.recommended

    def saving(measured: Measurement) -> float:
        return (1 - measured.after_ms / measured.before_ms) * _weight(measured.unit, books)

    saved: dict[int, float] = {}
    kept = [each for each in report.trials if each.state == "kept" and patch and each.rule in patch.rules]
    left = 1.0  # each fix was timed on top of those before it
    for trial in kept:
        if measured := trial.measurement:
            saved[trial.finding] = left * saving(measured)
            left *= measured.after_ms / measured.before_ms
    whole = saving(patch.measurement) if patch else 0
    # Fixes that were timed only together divide the rest of the patch's gain by their costs.
    costs = {
        each.finding: job_share(report.findings[each.finding].cost, books) for each in kept if not each.measurement
    }
    rest, total = max(0.0, whole - sum(saved.values())), sum(costs.values())
    saved |= {index: rest * (cost / total if total else 1 / len(costs)) for index, cost in costs.items()}
    for trial in report.trials:
        if trial.state == "optional" and trial.measurement:  # timed together with the patch
            saved.setdefault(trial.finding, saving(trial.measurement) - whole)
    for trial in report.trials:
        if trial.state == "rejected" or (trial.state == "inconclusive" and trial.measurement):
            # Such a gain may be noise or a wrong result, so it can only lower a finding's rank.
            cost = report.findings[trial.finding].cost
            seen = saving(trial.measurement) if trial.measurement else 0
            saved.setdefault(trial.finding, min(seen, 0 if cost.is_bound else job_share(cost, books)))
    return {index: max(0.0, share) for index, share in saved.items()}
