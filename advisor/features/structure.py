"""Works out which loop is the step, which is the epoch, and after how many steps the work repeats."""

import re
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from advisor.features.spans import Node, tree_of
from advisor.model.scouting import (
    LIBRARY_LOOP,
    TRAINER_LOOPS,
    Iteration,
    Loop,
    LoopPlan,
    Plan,
    Role,
    Scouting,
    WorkPath,
)

WARM_UP_STEPS = 2
BRIEF_LOOP_SECONDS = 0.05
"""Cutting a loop may break the script, which is not worth risking for less than this."""
ALIKE_LENGTHS = 1.1
"""Folds differ by a batch or so. Episodes differ by more, and the first ones do not tell how long the job is."""
_NAMES_A_RUN = re.compile("seed|fold|trial", re.IGNORECASE)


def plan_from(scouting: Scouting, uncut_loops: set[str]) -> Plan | None:
    """None if no step was seen. `uncut_loops` are the loops that the script cannot do without any iteration of."""
    loops = {key: loop for key, loop in scouting.loops.items() if loop.iterations}
    if scouting.error:  # a pass that crashed says nothing of the loop's length
        loops = {key: loop.model_copy(update={"passes": []}) for key, loop in loops.items()}
    kind = next((kind for kind in ("update", "backward") if any(getattr(p, kind) for p in scouting.paths)), "forward")
    paths = [path for path in scouting.paths if getattr(path, kind)]
    nest = _step_nest(paths, kind, loops, scouting.ended == "crashed")
    if not nest:
        return None
    step, epoch = nest[-1], _epoch_loop(nest, scouting.paths, loops)
    tunes = scouting.compiles or scouting.peak_device_bytes is not None
    trained = _of_training(loops[step].iterations)
    cycle = _cycle_of(trained)
    steady = _steady(_without_first_ending(trained, loops[step]) if tunes and cycle == 1 else trained, cycle)
    plans = {
        key: _plan_loop(
            loop, role, steady if key == step else None, _can_cut(key, loop, uncut_loops), key in scouting.cut
        )
        for key, loop in loops.items()
        if (role := _role(key, nest, epoch, scouting.paths))
    }
    idle = loops[step].idle if kind != "forward" and loops[step].idle >= cycle else 0
    starts_late = bool(epoch) and any(
        loops[key].idle > 1 for key in nest[:-1] if _role(key, nest, epoch, scouting.paths) != "outer"
    )
    regular = bool(epoch and plans[step].length and plans[epoch].length != 1 and not idle and plans[step].may_cut)
    tree = tree_of(scouting.timeline, step, kind != "forward") if scouting.timeline and not scouting.error else None
    training = [node for node in tree.walk() if node.holds_steps] if tree else []
    return Plan(
        kind="optimizer" if kind == "update" else "manual update" if kind == "backward" else "inference",
        step=step,
        epoch=epoch,
        regular_epochs=regular,
        cycle=cycle,
        idle_steps=idle,
        lead_in=step if kind != "forward" and starts_late and not loops[step].idle else None,
        slows_down=_slows_down(steady),
        loops=plans,
        steady=steady,
        epoch_seconds=_epoch_seconds(loops, _within(epoch, plans, scouting.paths), epoch, tunes)
        if regular and epoch
        else None,
        job_steps=_library_steps(scouting) if step == LIBRARY_LOOP else _job_steps(training),
        runs=_runs(training, epoch),
        uncut_loops=sorted(uncut_loops),
        compiles=scouting.compiles,
        tunes_each_shape=tunes,
        first_step_seconds=trained[0].seconds,
    )


def _can_cut(key: str, loop: Loop, uncut_loops: set[str]) -> bool:
    return key not in uncut_loops and (loop.site is not None or key in TRAINER_LOOPS)


def _step_nest(paths: list[WorkPath], kind: str, loops: dict[str, Loop], crashed: bool) -> list[str]:
    """The loops around a step, outermost first."""
    counts: dict[tuple[str, ...], int] = {}
    for path in paths:
        nest = tuple(key for key in path.loops if key in loops)
        counts[nest] = counts.get(nest, 0) + getattr(path, kind)
    busiest = max(counts, key=lambda nest: counts[nest], default=())
    # A WGAN updates its critic in a loop within the step that updates its generator.
    around = [busiest[:depth] for depth in range(1, len(busiest)) if busiest[:depth] in counts]
    nest = around[-1] if around and kind != "forward" else busiest
    per_iteration = counts.get(nest, 0) / max(len(loops[nest[-1]].iterations), 1) if nest else float("inf")
    if per_iteration > 50 and LIBRARY_LOOP in loops:  # `for seed in seeds: trainer.fit()`
        return [LIBRARY_LOOP]
    return list(nest) if nest and (crashed or len(loops[nest[-1]].iterations) > 1) else []


def _epoch_loop(nest: list[str], paths: list[WorkPath], loops: dict[str, Loop]) -> str | None:
    """The outermost loop with other work in it, such as rollouts, else the nearest whose iterations are alike."""
    for outer, inner in pairwise(nest):
        has_other_work = any(outer in path.loops and inner not in path.loops for path in paths)
        if has_other_work and _length(loops[outer]) != 1 and not _starts_afresh(loops[outer]):
            return outer
    alike = (key for key in reversed(nest[:-1]) if len({bool(i.work.backwards) for i in loops[key].iterations}) == 1)
    return next(alike, nest[-2] if len(nest) > 1 else None)


def _starts_afresh(loop: Loop) -> bool:
    """Whether each iteration is a run of its own, as with seeds, folds and a search over settings."""
    return loop.optimizers >= len(loop.iterations) or any(map(_NAMES_A_RUN.search, loop.variables))


def _role(key: str, nest: list[str], epoch: str | None, paths: list[WorkPath]) -> Role | None:
    if key in (nest[-1], epoch):
        return "step" if key == nest[-1] else "epoch"
    if key == LIBRARY_LOOP:
        return None
    if key in nest:
        return "outer" if epoch and nest.index(key) < nest.index(epoch) else "between"
    within_steps = any(nest[-1] in path.loops[: path.loops.index(key)] for path in paths if key in path.loops)
    return "inner" if within_steps else "beside"


def _plan_loop(
    loop: Loop,
    role: Role,
    steady: list[Iteration] | None,
    may_cut: bool,
    was_cut: bool,
) -> LoopPlan:
    iterations = steady or _steady(loop.iterations, 1)
    seconds, length = fmean(iteration.seconds for iteration in iterations), _length(loop)
    brief = role == "beside" and length and length < 100 and length * seconds < BRIEF_LOOP_SECONDS
    return LoopPlan(
        site=loop.site,
        role=role,
        seconds=seconds,
        data_seconds=fmean(iteration.phases["data"] for iteration in iterations),
        length=length,
        tells_length=all(each.told == each.length for each in loop.passes),
        may_cut=bool(may_cut and not brief and (was_cut or role != "inner")),
        was_cut=was_cut,
    )


def _length(loop: Loop) -> int | None:
    passes = [each for each in loop.passes if each.trained] or loop.passes
    lengths = {each.length for each in passes if not each.was_cut} or {each.length for each in passes}
    return lengths.pop() if len(lengths) == 1 else None


def _job_steps(training: list[Node]) -> int | None:
    """`training` holds the passes of the step loop, and those of the loops around it."""
    passes = [node for node in training if node.is_step]
    if not passes or any(node.is_open_ended for node in training):
        return None
    lengths = [node.length for node in passes]
    if max(lengths) > ALIKE_LENGTHS * min(lengths) + 1 and any(node.weight > 1 for node in passes):
        return None
    return round(sum(node.weight * node.length for node in passes))


def _library_steps(scouting: Scouting) -> int | None:
    """Nothing tells the length of a loop in installed code, so it has to have been seen to its end."""
    if scouting.ended != "completed" or scouting.cut:
        return None
    return sum(path.update if scouting.optimizers else path.backward for path in scouting.paths)


def _runs(training: list[Node], epoch: str | None) -> float | None:
    passes = [node for node in training if node.span.key == epoch]
    around = (each for node in passes if node.parent for each in node.parent.lineage())
    return None if any(node.is_open_ended for node in around) else sum(node.weight for node in passes) or 1


def _of_training(iterations: list[Iteration]) -> list[Iteration]:
    """Without the passes in which the same loop only validates."""
    return [each for one in _passes(iterations) if any(i.work.backwards for i in one) for each in one] or iterations


def _passes(iterations: list[Iteration]) -> list[list[Iteration]]:
    passes: list[list[Iteration]] = []
    for previous, iteration in zip([None, *iterations], iterations, strict=False):
        if not previous or iteration.index <= previous.index:
            passes.append([])
        passes[-1].append(iteration)
    return passes


def _cycle_of(iterations: list[Iteration]) -> int:
    """`if i % n` starts anew with each pass, so passes that were cut do not join up. The longest is asked first."""
    within_pass = _cycle([each.work for each in max(_passes(iterations), key=len)])
    return within_pass if within_pass > 1 else _cycle([each.work for each in iterations])


def _cycle(work: Sequence[tuple[int, int, int]]) -> int:
    """The shortest period that nearly all steps follow. Forwards are left out: sampling and logging add stray ones."""
    pattern = [(bool(backwards), updates) for _, backwards, updates in work]
    for period in range(1, len(pattern) // 2 + 1):
        pairs = [(a, b) for a, b in zip(pattern, pattern[period:], strict=False) if any(a) or any(b)]
        updating = [(a, b) for a, b in pairs if a != min(pattern) or b != min(pattern)] or pairs
        if sum(a == b for a, b in updating) >= 0.75 * len(updating) or _is_uniform(pattern):
            return period
    return 1


def _is_uniform(pattern: Sequence[tuple[bool, int]]) -> bool:
    return len(set(pattern[1:])) == 1


def _steady(iterations: list[Iteration], cycle: int) -> list[Iteration]:
    """Whole cycles, without warm-up, and without the first step of each pass if passes are long."""
    warm = iterations[min(WARM_UP_STEPS, len(iterations) // 3) :]
    later = [iteration for iteration in warm if iteration.index]
    chosen = later if cycle == 1 and len(later) > 0.6 * len(warm) else warm
    return chosen[len(chosen) % cycle :] or iterations


def _without_first_ending(iterations: list[Iteration], loop: Loop) -> list[Iteration]:
    """A pass may end in a shorter batch, which is slow the first time where each new shape is tuned for."""
    ending = next((each for each in iterations if each.index + 1 == _length(loop)), None)
    return [each for each in iterations if each is not ending] or iterations


def _slows_down(steady: list[Iteration]) -> bool:
    ordered = [iteration.seconds for iteration in sorted(steady, key=lambda iteration: iteration.index)]
    third = len(ordered) // 3
    return third >= 3 and median(ordered[-third:]) > 1.7 * median(ordered[:third])


def _within(epoch: str, plans: dict[str, LoopPlan], paths: list[WorkPath]) -> dict[str, LoopPlan]:
    """Without loops that run only before or after training, such as a test."""
    return {key: plan for key, plan in plans.items() if any({epoch, key} <= set(path.loops) for path in paths)}


def _epoch_seconds(loops: dict[str, Loop], plans: dict[str, LoopPlan], epoch: str, starts_slowly: bool) -> float:
    """A full epoch: what the scout timed, plus the iterations that it skipped."""
    timed, begun = loops[epoch].iterations, sum(each.done for each in loops[epoch].passes)
    first = int(starts_slowly and len(timed) > 1)
    rounds, skipped = timed[first:], 0.0
    for key, plan in plans.items():
        if plan.role in ("step", "between", "beside"):
            per_round = max(1, len(loops[key].passes) // max(begun, 1))
            passes = loops[key].passes[per_round * first : per_round * len(timed)]
            skipped += plan.seconds * sum(max(0, (each.length or 0) - each.done) for each in passes)
    return fmean(iteration.seconds for iteration in rounds) + skipped / len(rounds)
