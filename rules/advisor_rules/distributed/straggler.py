from collections.abc import Iterator

from advisor.engine import Evidence, NotApplicable, NotMeasured, Problem, rule

CAUSES = {
    "loader": ("waiting for its batches", "Look at that rank's storage, its share of the data and its workers' cores."),
    "compute": ("computing", "Balance the batches by size, and check that its GPU is not throttled or shared."),
    "host": ("work on the host", "Look for logging, saving or validation that only this rank does."),
}


@rule("straggler", "One rank makes the others wait")
def straggler(evidence: Evidence) -> Iterator[Problem]:
    """Ranks meet in every collective, so all of them run at the pace of the slowest. Their steps take equally long,
    and the late one shows as the rank that waits least in collectives.

    **Advice.** The finding names the rank, and whether it loses its time in the loader, in computing or on the host.
    There is no patch. It needs a trace from at least two ranks.
    """
    if evidence.probed and evidence.job.ranks == 1:
        raise NotApplicable("the script runs as one process")
    if evidence.probed and evidence.survey.preview:
        raise NotMeasured("the ranks of a preview share this machine's cores in place of GPUs")
    trace = evidence.trace
    if not trace.ranks:
        if (trace.world_size or 1) > 1 or trace.communication:
            raise NotMeasured("it takes the traces of at least two ranks")
        raise NotApplicable("the trace is of one process")
    if sum(bool(rank.communication_ms) for rank in trace.ranks) < 2:
        raise NotMeasured("the traces show no collectives")
    if late := trace.straggler:
        cause, advice = CAUSES[late.phase]
        yield Problem(
            site=(late.phase == "loader" and trace.loader_site) or (evidence.step_site if evidence.probed else None),
            title=f"Rank {late.rank} makes the others wait",
            evidence=[
                f"The other ranks spend {late.wait_ms:.3g} ms a step longer in collectives.",
                f"Most of what rank {late.rank} takes longer is {cause}.",
            ],
            cost=evidence.cost(min(1.0, late.share), is_bound=True),
            advice=advice,
        )
