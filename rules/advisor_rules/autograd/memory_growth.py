from collections.abc import Iterator
from math import prod

import libcst as cst

from advisor.analysis import Place
from advisor.analysis.repeated_code import period
from advisor.engine import Cost, Evidence, NotMeasured, Problem, Site, rule
from advisor.model.profile import MemoryTrend
from advisor.patching import Source, receiver

SMALLEST_BYTES = 256 << 20
"""Over the whole job."""


@rule("memory-growth", "Memory grows with every step")
def memory_growth(evidence: Evidence) -> Iterator[Problem]:
    """Memory that grows with every step ends a long job, often hours after it started. The usual cause is a list or a
    sum that holds on to each step's tensors.

    **Advice only.** The report gives the rate, the step at which memory would run out, and what holds it where that
    can be told. `retained-graph` and `rnn-history` write the patch where the holder is an autograd graph.

    **Not reported:** warm-up, an allocator that levels off, a list that each epoch empties, and growth of less than
    256 MB over the whole job. The trend comes from a short run, so a cache or a replay buffer that is still filling
    looks the same as a leak.
    """
    trends = [trend for trend in evidence.profile.memory if trend.growth_bytes_per_step is not None]
    if not trends:
        raise NotMeasured("too few steps were seen to tell a trend")
    job_steps = evidence.plan.job_steps
    for trend in trends:
        growth = trend.growth_bytes_per_step or 0
        if not growth or (job_steps and growth * job_steps < SMALLEST_BYTES):
            continue
        holders = [*_graphs(evidence), *_lists(evidence)]
        is_per_epoch = trend.steps_until_full is None and trend.capacity_bytes and not holders
        if is_per_epoch and _lists(evidence, emptied_too=True):
            continue  # no epoch's end was seen, and the lists that grow are made anew in each
        yield Problem(
            site=holders[0][0] if holders else evidence.step_site,
            title=f"{'Host' if trend.device == 'host' else 'GPU'} memory grows by {growth / 1e6:.3g} MB a step",
            evidence=[_outlook(trend, job_steps), *(fact for _, fact in holders[:4])],
            cost=Cost(bytes=int(growth * (job_steps or trend.samples[-1][0]))),
            advice="Keep numbers or small detached summaries in place of each step's tensors, or bound the container.",
        )


def _outlook(trend: MemoryTrend, job_steps: int | None) -> str:
    seen = trend.samples[-1][0] + 1
    if trend.steps_until_full is None:
        return f"It was still climbing after {seen} steps."
    full = seen + trend.steps_until_full
    return f"At this rate it runs out near step {full:,}." + (f" The job has {job_steps:,} steps." if job_steps else "")


def _graphs(evidence: Evidence) -> Iterator[tuple[Site, str]]:
    for variable in evidence.survey.variables:
        if len(variable.nodes) > 2 and variable.nodes[-1] > variable.nodes[-2] > variable.nodes[0]:
            yield variable.loop, f"`{variable.name}` holds an autograd graph that grows with each iteration."


def _is_in_each_epoch(evidence: Evidence, source: Source, node: cst.CSTNode) -> bool:
    is_repeated = evidence.plan.epoch is not None and Place(source, node) in evidence.training
    return is_repeated and evidence.ran(source.file, source.lines(node))


def _lists(evidence: Evidence, emptied_too: bool = False) -> list[tuple[Site, str]]:
    """Containers that each step adds to and that training never empties, those with the largest tensors first."""
    found = []
    for source in evidence.project.sources():
        for call in source.calls_to(".append", ".extend"):
            name, site = source.code(receiver(call)), source.site(call)
            if not evidence.ran(source.file, [site.line]) or not period(evidence, source, call):
                continue
            shrinks = [
                each for each in source.calls_to(".clear", ".pop", ".popleft") if source.code(receiver(each)) == name
            ]
            resets: list[cst.CSTNode] = [*source.assignments(name), *shrinks]
            if any(period(evidence, source, each) or source.has_name("maxlen", within=each) for each in resets):
                continue
            if emptied_too or not any(_is_in_each_epoch(evidence, source, each) for each in resets):
                made = evidence.operations_on(source.file, source.lines(call))
                size = prod(made[-1].output.shape) if made and made[-1].output else 0
                found.append((size, site, f"`{name}` is added to in every step, at {site}, and no step empties it."))
    return [(site, fact) for _, site, fact in sorted(found, key=lambda each: -each[0])]
