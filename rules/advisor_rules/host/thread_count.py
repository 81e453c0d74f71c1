from collections.abc import Iterator
from functools import partial

from advisor.analysis.threads import MACHINE_SPECIFIC, set_threads
from advisor.engine import Cost, Evidence, Fix, NotApplicable, Problem, rule

TINY_OPERATOR_MICROSECONDS = 60
LARGE_OPERATOR_MICROSECONDS = 200


@rule("thread-count", "torch runs with the wrong number of threads")
def thread_count(evidence: Evidence) -> Iterator[Problem]:
    """Threads beyond the cores that the process may use only wait for each other, and for tiny operations waking a
    thread costs more than it saves. Too few leave cores idle.

    **Fix.** `torch.set_num_threads`. The best number depends on the machine, and the report says so.
    Class: `rounding`.

    **Assumes** nothing of the script, and of the machine that it has as many cores as this one.

    **Left alone** when the model runs on a GPU or in several processes. Threads are raised only where the script
    lowers them with `set_num_threads`.
    """
    if not evidence.on_cpu or evidence.settings.world_size > 1:
        raise NotApplicable("the model does not run in a single process on the CPU")
    threads, cores = evidence.settings.threads, evidence.environment.cores or 1
    calls = [
        source.site(call)
        for source in evidence.project.sources()
        for call in source.calls_to("torch.set_num_threads")
        if evidence.ran(source.file, source.lines(call))
    ]
    each = 1000 * sum(op.share * op.host_self_ms / op.calls for op in evidence.trace.operators)
    computes = sum(map(evidence.phase_share, ("forward", "backward", "update"))) > 0.5
    sized = f"The operations that take the time last about {each:.0f} µs each."
    if threads > cores:
        title, counts, gain = "more threads than cores", [cores, 1], 0.5
    elif threads > 1 and computes and each < TINY_OPERATOR_MICROSECONDS:
        title, counts, gain = "threads for operations too small to share", [1, threads // 2], 0.03
    elif (
        calls
        and threads + sum(loader.workers for loader in evidence.survey.loaders) < cores
        and each > LARGE_OPERATOR_MICROSECONDS
    ):
        title, counts, gain = "fewer threads than it could use", [cores, cores // 2], 0.3
    else:
        return
    yield Problem(
        site=calls[0] if calls else evidence.step_site,
        title=f"torch has {title}",
        evidence=[f"It runs {threads} threads, and the process may use {cores} cores.", sized],
        cost=Cost(),
        fix=partial(_alternatives, evidence, [count for count in dict.fromkeys(counts) if 0 < count != threads]),
        expected_gain=gain,
    )


def _alternatives(evidence: Evidence, counts: list[int]) -> list[Fix]:
    return [_fix(evidence, count) for count in counts]


def _fix(evidence: Evidence, count: int) -> Fix:
    change = set_threads(evidence, count)
    return Fix(
        title=f"Run torch with {count} thread{'s' * (count > 1)}",
        effect="rounding",
        edits=change.edits,
        options=change.options,
        took_effect=lambda run: bool(run.settings and run.settings.threads == count),
        caveat=MACHINE_SPECIFIC.format(cores=evidence.environment.cores),
    )
