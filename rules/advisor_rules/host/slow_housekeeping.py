from collections.abc import Iterator
from statistics import median

import libcst as cst

from advisor.analysis.recorded_calls import called_name
from advisor.analysis.repeated_code import period
from advisor.engine import Cost, Evidence, Problem, Site, rule
from advisor.model.recording import TimedLine
from advisor.patching import Source, method_name

SMALLEST_STEP_SHARE = 0.05
SMALLEST_EPOCH_SHARE = 0.1
SHORTEST_SECONDS = 0.02
"""Between steps a line is timed once or twice, and anything shorter may be the cost of a first call."""

ADVICE = {
    "Saving": "Save less often, or only when the model has improved.",
    "Logging": "Log every few dozen steps, and leave histograms and images to the end of an epoch.",
    "Plotting": "Save the numbers, and draw them after training.",
}
FUNCTIONS = {
    "Saving": ("torch.save", "numpy.save", "numpy.savez", "pickle.dump", "json.dump", "shutil.copy", "safetensors."),
    "Logging": ("print", "logging.", "wandb.log", "mlflow.log", "os.fsync"),
    "Plotting": ("matplotlib.", "torchvision.utils.save_image"),
}
METHODS = {
    "Saving": ("save_pretrained", "save_checkpoint", "to_csv"),
    "Logging": (
        "add_scalar",
        "add_histogram",
        "add_image",
        "add_figure",
        "flush",
        "set_postfix",
        "set_description",
        "info",
    ),
    "Plotting": ("savefig",),
}


@rule("slow-housekeeping", "Logging or saving takes much of the time")
def slow_housekeeping(evidence: Evidence) -> Iterator[Problem]:
    """Training stands still while a checkpoint is written, a histogram is computed or a progress bar is redrawn.

    **Advice only.** How often to save and log is the author's choice, so the report gives the line and its cost. A
    line is reported from 5% of a step, or from 10% of an epoch if it runs between steps. On a CPU, a block under
    `if step % n` is reported from 10% of the time, if the first run saw it twice. Writes go to the check's scratch
    space, which may be faster or slower than their real destination.
    """
    survey, plan = evidence.survey, evidence.plan
    for line in survey.lines:
        share = evidence.own_share(line.file, line.line)
        if share >= SMALLEST_STEP_SHARE and line.hits >= survey.timed_steps and (kind := _kind(evidence, line)):
            yield _problem(_site(line), kind, f"It takes {share:.0%} of every step.", evidence.cost(share))
    for line in survey.lines_between_steps:
        seconds = line.own_seconds / max(1, line.hits)
        is_long = plan.epoch_seconds and seconds >= max(SHORTEST_SECONDS, SMALLEST_EPOCH_SHARE * plan.epoch_seconds)
        if is_long and (kind := _kind(evidence, line)) and line.hits > 1:
            fact = f"It takes {seconds:.2g} s each time, and an epoch takes {plan.epoch_seconds:.2g} s."
            yield _problem(_site(line), kind, fact, Cost())
    if evidence.on_cpu:  # elsewhere, the block may only be where the host waits for the GPU
        yield from _periodic(evidence)


def _periodic(evidence: Evidence) -> Iterator[Problem]:
    """Blocks that run too seldom for the few steps whose lines are timed. They show as slow steps of the first run."""
    blocks = [
        (source, branch, every)
        for source in evidence.project.sources()
        for branch in source.find(cst.If)
        if source.find(cst.Modulo, branch.test) and evidence.ran(source.file, source.lines(branch.test))
        if (every := period(evidence, source, branch.body) or 1) > 1
    ]
    for source, branch, every in blocks:
        if sum(every % other == 0 for *_, other in blocks) > 1 or not (kind := _block_kind(evidence, source, branch)):
            continue
        extra = _periodic_seconds(evidence, every)
        share = min(1.0, extra / every / evidence.plan.step_seconds)
        if extra >= SHORTEST_SECONDS and share >= SMALLEST_EPOCH_SHARE:
            fact = f"This block runs every {every} steps and takes {extra:.2g} s, which is {share:.0%} of the time."
            yield _problem(source.site(branch), kind, fact, evidence.cost(share))


def _block_kind(evidence: Evidence, source: Source, branch: cst.If) -> str | None:
    """None where the block may also do work of its own, such as a validation."""
    calls = source.find(cst.Call, branch.body)
    own = {each.name.value for other in evidence.project.sources() for each in other.find(cst.FunctionDef)}
    lines = source.lines(branch.body)
    computes = any(s.file == source.file and s.line in lines for each in evidence.survey.forwards for s in each.stack)
    if computes or source.find(cst.For, branch.body) or any(called_name(source, call) in own for call in calls):
        return None
    if source.calls_to("gc.collect", "time.sleep", within=branch.body):
        return None
    slowest_first = ("Plotting", "Saving", "Logging")
    return next((kind for kind in slowest_first if any(_is_a(source, call, kind) for call in calls)), None)


def _periodic_seconds(evidence: Evidence, every: int) -> float:
    """The least that every `every`th step spends outside the model and the loader, beyond what other steps do."""
    by_place: dict[int, list[float]] = {}
    first = evidence.live.scouting.loops[evidence.plan.step].iterations[0]
    # The first step is slow anyway, so it can only bear out what a steady step shows.
    for step in (first, *(each for each in evidence.plan.steady if each.index != first.index)):
        by_place.setdefault(step.index % every, []).append(step.seconds - sum(step.phases.values()))
    usual = median(seconds for group in by_place.values() for seconds in group)
    return max((min(group) - usual for group in by_place.values() if len(group) > 1), default=0.0)


def _site(line: TimedLine) -> Site:
    return Site(file=line.file, line=line.line)


def _problem(site: Site, kind: str, fact: str, cost: Cost) -> Problem:
    return Problem(
        site=site,
        title=f"{kind} holds training up",
        evidence=[fact],
        cost=cost,
        advice=ADVICE[kind],
    )


def _kind(evidence: Evidence, line: TimedLine) -> str | None:
    source = evidence.project.source(line.file)
    calls = [call for call in source.find(cst.Call) if source.site(call).line == line.line]
    kind = next((kind for call in calls for kind in ADVICE if _is_a(source, call, kind)), None)
    on_line = evidence.operations_on(line.file, [line.line])
    # The time must be the call's own, and not that of a model on the same line or of a wait for the GPU.
    computes = any(
        site.line == line.line and site.file == line.file
        for each in evidence.survey.forwards
        for site in each.stack[:1]
    )
    waits = any(tensor.device != "cpu" for op in on_line for tensor in op.inputs)
    return None if computes or waits or (calls and (period(evidence, source, calls[0]) or 1) > 1) else kind


def _is_a(source: Source, call: cst.Call, kind: str) -> bool:
    name = source.qualified(call.func) or ""
    is_function = any(name == each or ("." in each and name.startswith(each)) for each in FUNCTIONS[kind])
    return is_function or (method_name(call) or "").removesuffix("s") in METHODS[kind]
