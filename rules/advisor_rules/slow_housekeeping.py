from collections.abc import Iterator

import libcst as cst

from advisor.engine import Cost, Evidence, Problem, Site, rule
from advisor.model.recording import TimedLine
from advisor.patching.source import Source, method_name
from advisor_rules._repeated_code import period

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
    line is reported from 5% of a step, or from 10% of an epoch if it runs between steps. Writes go to the check's
    scratch space, which may be faster or slower than their real destination.
    """
    survey, plan = evidence.survey, evidence.plan
    total = sum(line.own_seconds for line in survey.lines)
    for line in survey.lines:
        share = line.own_seconds / total if total else 0.0
        if share >= SMALLEST_STEP_SHARE and line.hits >= survey.timed_steps and (kind := _kind(evidence, line)):
            yield _problem(line, kind, f"It takes {share:.0%} of every step.", evidence.cost(share))
    for line in survey.lines_between_steps:
        seconds = line.own_seconds / max(1, line.hits)
        is_long = plan.epoch_seconds and seconds >= max(SHORTEST_SECONDS, SMALLEST_EPOCH_SHARE * plan.epoch_seconds)
        if is_long and (kind := _kind(evidence, line)) and line.hits > 1:
            fact = f"It takes {seconds:.2g} s each time, and an epoch takes {plan.epoch_seconds:.2g} s."
            yield _problem(line, kind, fact, Cost())


def _problem(line: TimedLine, kind: str, fact: str, cost: Cost) -> Problem:
    return Problem(
        site=Site(file=line.file, line=line.line),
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
