from collections.abc import Iterator

from advisor.engine import Cost, Evidence, NotApplicable, Problem, rule

NAMES = ("torch.nn.DataParallel", "torch.nn.parallel.DataParallel", "torch.nn.parallel.data_parallel")


@rule("data-parallel", "The model is spread over GPUs with DataParallel")
def data_parallel(evidence: Evidence) -> Iterator[Problem]:
    """`nn.DataParallel` copies the model to every GPU in every step, drives them all from threads of one Python
    process, and gathers the outputs on the first. `DistributedDataParallel` keeps one process and one copy for each
    GPU, and exchanges gradients while the backward pass is still running.

    **Advice only.** Moving changes how the script is launched, how data is split and who saves. With one GPU or none
    the wrapper does next to nothing, so its cost is not measured here.
    """
    sources = evidence.project.sources()
    found = [(source, call) for source in sources for call in source.calls_to(*NAMES)]
    ran = [source.site(call) for source, call in found if evidence.ran(source.file, source.lines(call))]
    if not ran:
        raise NotApplicable("the script did not use `DataParallel` in this run")
    yield Problem(
        site=ran[0],
        title="`DataParallel` copies the model in every step",
        evidence=[f"The model is wrapped at {site}." for site in ran],
        cost=Cost(),
        advice="For several GPUs, use `DistributedDataParallel` with a `DistributedSampler`, started by `torchrun`.",
    )
