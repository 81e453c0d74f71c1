"""How far each loop runs in the runs that follow the scout."""

import math
from dataclasses import replace

from advisor.model.scouting import TRAINER_EVALUATIONS, Plan
from advisor.probe.orders import ProfileOrders, StepOrders, SurveyOrders

SLOW_STEP_SECONDS = 0.4
OTHER_ITERATIONS = 3


def survey_orders(plan: Plan) -> SurveyOrders:
    """Steps for watching graphs, then steps for timing lines, then the start of a second epoch."""
    return SurveyOrders(
        **vars(_surveying(plan, _is_slow(plan))),
        carrying=carrying_loops(plan),
        compiles=plan.compiles,
        cycle=plan.cycle,
        if_crowded=vars(_surveying(plan, is_slow=True)),
    )


def _surveying(plan: Plan, is_slow: bool) -> StepOrders:
    watched = max(3 if is_slow else 4, 2 * plan.cycle) + plan.compiles * plan.cycle
    timed = plan.cycle * (1 if is_slow or plan.cycle > 2 else 3)
    if plan.job_steps and plan.job_steps < watched + timed:
        watched = max(plan.job_steps - timed, plan.job_steps // 2)
    first = watched + timed
    later = 2 if is_slow and (plan.steps_per_epoch or 0) >= first else first
    return replace(_stepping(plan, first, first + 1, range(watched, first)), later_steps=later)


def profile_orders(plan: Plan) -> ProfileOrders:
    wait = max(1 if _is_slow(plan) else 2, plan.cycle)
    active = plan.cycle * (1 if plan.cycle > 2 else 2 if _is_slow(plan) else 3)
    orders = _stepping(plan, wait + active, wait + active, range(wait, wait + active))
    return ProfileOrders(**vars(orders), cycle=plan.cycle)


def carrying_loops(plan: Plan) -> list[str]:
    """Those in which a variable may carry a graph from one iteration to the next."""
    return [key for key, loop in plan.loops.items() if loop.role in ("step", "beside")]


def library_event(plan: Plan) -> str:
    return "update" if plan.kind == "optimizer" else "backward"


def _is_slow(plan: Plan) -> bool:
    return plan.step_seconds > SLOW_STEP_SECONDS


def _stepping(plan: Plan, per_pass: int, in_all: int, timed: range) -> StepOrders:
    step = plan.loops[plan.step]
    actual = min(per_pass, step.length or per_pass)
    epochs = max(2, math.ceil(in_all / actual)) if step.length else max(2, in_all // 4)
    limits = {"step": per_pass, "epoch": None if plan.idle_steps else epochs, "outer": 1}
    # A loop that must stay uncut is still worth running through, if that is quick.
    uncut_steps = 2 * (step.length or 0) if not step.may_cut and (step.length or 0) * step.seconds < 2 else 0
    can_finish = all(loop.may_cut for loop in plan.loops.values() if loop.role in ("step", "epoch"))
    # These runs make a trainer validate where the scout never saw it do so.
    unseen = {key: OTHER_ITERATIONS for key in TRAINER_EVALUATIONS if key not in plan.uncut_loops}
    planned = {
        key: limits.get(loop.role, OTHER_ITERATIONS) if loop.may_cut else None for key, loop in plan.loops.items()
    }
    return StepOrders(
        step=plan.step,
        first_timed_step=timed.start,
        steps_to_time=len(timed),
        idle_steps=plan.idle_steps,
        lead_in=plan.lead_in,
        library_event=library_event(plan),
        most_steps=max(uncut_steps, (4 if can_finish else 1) * max(in_all, actual * epochs)),
        limits=unseen | planned,
    )
