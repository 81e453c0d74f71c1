"""The three places where samples are made, and what a line costs in each as a share of an epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from advisor.engine import Cost, Evidence
from advisor.model.recording import Loader, TimedLine
from advisor.model.samples import LineSeconds, Replay, SampleCall
from advisor_rules.data._datasets import wait_share

Line = tuple[str, int]
TRACED_SECONDS_A_LINE = 1e-6
"""About what the survey adds to a line each time that it runs."""


@dataclass(frozen=True)
class Stage:
    """A loader's fetches, the steps, or what runs between them."""

    calls: Sequence[SampleCall]
    lines: Sequence[LineSeconds | TimedLine]
    share_per_second: float
    """Turns the seconds of `lines` into a share of an epoch."""
    turns: int
    """How many samples or steps `lines` cover. What runs between steps counts as one."""
    unit: str
    loader: Loader | None = None

    def share(self, lines: set[Line]) -> float:
        return self.share_per_second * sum(each.seconds for each in self.lines if (each.file, each.line) in lines)

    def own_share(self, lines: set[Line]) -> float:
        return self.share_per_second * sum(each.own_seconds for each in self.lines if (each.file, each.line) in lines)


def cost_of(evidence: Evidence, share: float, in_steps: float, is_bound: bool = False) -> Cost:
    """From a share of an epoch, and the part of that share which lies within steps."""
    of_a_step = evidence.cost(min(1.0, in_steps / _share_of_steps(evidence)), is_bound) if in_steps else Cost()
    return of_a_step.model_copy(update={"epoch_share": share if evidence.plan.epoch_seconds else None})


def _share_of_steps(evidence: Evidence) -> float:
    plan = evidence.plan
    steps = (plan.steps_per_epoch or 0) * plan.step_seconds
    return min(1.0, steps / plan.epoch_seconds) if steps and plan.epoch_seconds else 1.0


def stages(evidence: Evidence) -> Iterator[Stage]:
    survey = evidence.survey
    for replay in survey.samples.replays:
        loader = survey.loaders[replay.loader]
        rate = _fetch_share(evidence, replay) / replay.seconds
        yield Stage(replay.calls, replay.lines, rate, max(1, replay.samples), "sample", loader)
    if total := sum(line.own_seconds for line in survey.lines):
        yield Stage(
            survey.samples.in_steps, survey.lines, _share_of_steps(evidence) / total, survey.timed_steps, "step"
        )
    yield from _between_steps(evidence)


def _fetch_share(evidence: Evidence, replay: Replay) -> float:
    """Workers hide their work from a GPU, but on a CPU with no core to spare they take it from the model."""
    loader, plan = evidence.survey.loaders[replay.loader], evidence.plan
    waiting, fetch = wait_share(evidence, loader), loader.dataset.fetch if loader.dataset else None
    loop = plan.loops.get(plan.step if loader.in_step else loader.loop or "")
    if not (loader.workers and fetch and loop):
        return waiting
    work = fetch.batch_seconds(loader.batch_size)
    share = work * loop.length / plan.epoch_seconds if plan.epoch_seconds and loop.length else work / loop.seconds
    cores = evidence.environment.cores or 1
    taken = share / cores if evidence.on_cpu and cores <= evidence.settings.threads else 0.0
    return min(1.0, max(min(waiting, share), taken))  # the rest of a wait is the workers' own overhead


def _between_steps(evidence: Evidence) -> Iterator[Stage]:
    """What an epoch spends outside its planned loops is shared out among the lines outside them."""
    survey, plan = evidence.survey, evidence.plan
    loops = [each for each in plan.loops.values() if each.role in ("step", "beside")]
    if not plan.epoch_seconds or not all(each.length for each in loops):
        return
    rest = max(0.0, 1 - sum((each.length or 0) * each.seconds for each in loops) / plan.epoch_seconds)
    skipped = {
        (each.site.file, line)
        for each in loops
        if each.site
        for line in evidence.source(each.site).lines(evidence.source(each.site).statement_at(each.site.line))
    }
    fetched = {(line.file, line.line) for replay in survey.samples.replays for line in replay.lines}
    lines = [_untraced(each) for each in survey.lines_between_steps if (each.file, each.line) not in skipped | fetched]
    if total := sum(line.own_seconds for line in lines):
        # Tracing only adds time, so the lines cannot have taken more than the survey saw.
        yield Stage(survey.samples.between_steps, lines, min(rest / total, 1 / plan.epoch_seconds), 1, "epoch")


def _untraced(line: TimedLine) -> TimedLine:
    added = min(line.hits * TRACED_SECONDS_A_LINE, 0.8 * line.own_seconds)
    return line.model_copy(update={"own_seconds": line.own_seconds - added, "seconds": line.seconds - added})
