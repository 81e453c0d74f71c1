from collections.abc import Callable, Iterator
from functools import partial

import libcst as cst

from advisor.analysis import CallsTorch, Place
from advisor.engine import Declined, Evidence, Fix, Problem, rule
from advisor.patching import argument, edits
from advisor_rules.data import _table_arrays
from advisor_rules.data._datasets import wait_share
from advisor_rules.data._sample_causes import Cause, Kind, causes
from advisor_rules.data._sample_costs import cost_of, stages

SMALLEST_SHARE, SMALLEST_ROUGH_SHARE = 0.05, 0.1
"""The second is for lines between steps and loops of plain Python, whose times tracing distorts most."""
SMALLEST_PART_OF_A_WAIT = 0.25
"""From here on a line counts as the cause of a loader's stall."""
TITLES: dict[Kind, str] = {
    "rows": "A pandas table is read one row at a time",
    "reopened": "The same file is read again and again",
    "reparsed": "Text files are parsed again in every epoch",
    "text": "The same text is tokenised in every epoch",
    "arrays": "A tensor is built from a list of arrays",
    "sampling": "Samples are drawn one at a time in Python",
}
ADVICE: dict[Kind, str] = {
    "rows": "Take the columns out once with `to_numpy()`, and index the arrays.",
    "reopened": "Read the file once and keep its contents, or map it into memory. If you keep a handle, open it in "
    "each worker on first use: forked workers must not share one.",
    "reparsed": "Parse each file once, and keep the arrays in memory or save them with `numpy.save`.",
    "text": "Tokenise all texts once before training, and only pad them for each batch.",
    "arrays": "Join the arrays with `numpy.stack` first.",
    "sampling": "Draw all items in one NumPy or torch call, and draw again only those that were rejected. That "
    "changes which numbers are drawn.",
}
TYPED = ("Tensor", "FloatTensor", "DoubleTensor", "LongTensor", "IntTensor")


@rule("slow-sample", "Samples are made slowly")
def slow_sample(evidence: Evidence) -> Iterator[Problem]:
    """Some ways to make a sample cost far more than the sample is worth: a row of a pandas table, a file that is
    opened or parsed again, the same text tokenised in every epoch, a tensor from a list of arrays, and items drawn one
    at a time in Python. More loader workers only spread that work.

    The rule goes by the calls that your lines make in datasets, collate functions, steps and between epochs, also
    when a loader has workers. It reports from 5% of an epoch, or 10% for draws and between steps. A line that causes a
    quarter of the wait for a loader ranks before `loader-stall`.

    **Fix.** A dataset's `iloc`, `loc`, `iat`, `at` and column look-ups read arrays, which `__init__` takes from the
    table. Values keep the type that the row gave them, so an integer beside floats stays a float. A list of arrays
    goes through `numpy.array` before it becomes a tensor. Class: `exact`. The other forms get advice only.

    **Assumes** that no line changes or replaces the table once the dataset is built.

    **Refused** for columns of dates, categories or nullable types, for labels that repeat in the index, and where a
    row is used as a whole. Also where a tensor's type is left to torch, and another caller may pass plain numbers.
    """
    groups: dict[tuple[Kind, str, int], list[Cause]] = {}
    for stage in stages(evidence):
        for cause in causes(evidence, stage):
            groups.setdefault(_key(evidence, cause), []).append(cause)
    for group in groups.values():
        # A dataset's lines are timed in the steps too, where its loader has no workers.
        group = [each for each in group if each.stage.loader] or group
        share = min(1.0, sum(each.share for each in group))
        first = max(group, key=lambda each: each.share)
        if share >= (
            SMALLEST_ROUGH_SHARE if first.stage.unit == "epoch" or first.kind == "sampling" else SMALLEST_SHARE
        ):
            yield _problem(evidence, first, group, share)


def _key(evidence: Evidence, cause: Cause) -> tuple[Kind, str, int]:
    """Causes with one remedy make one finding."""
    source, site = evidence.source(cause.site), cause.site
    scope = source.scope(source.statement_at(site.line))
    return cause.kind, site.file, source.lines(scope).start if cause.kind in ("rows", "arrays") else site.line


def _problem(evidence: Evidence, first: Cause, group: list[Cause], share: float) -> Problem:
    unit = "an epoch" if evidence.plan.epoch_seconds else "a step"
    is_bound, fix = first.kind in ("reopened", "reparsed"), _fix(evidence, first, group)
    in_steps = (e for e in group if e.stage.unit == "step" or (e.stage.loader and e.stage.loader.in_step))
    waiting = min(1.0, sum(wait_share(evidence, each) for each in evidence.survey.loaders if each.batches))
    is_the_cause = first.stage.loader is not None and share >= SMALLEST_PART_OF_A_WAIT * waiting
    return Problem(
        site=first.site,
        title=TITLES[first.kind],
        evidence=[first.fact, f"That takes about {share:.0%} of {unit}."],
        cost=cost_of(evidence, share, sum(each.share for each in in_steps), is_bound),
        fix=fix,
        advice=ADVICE[first.kind],
        expected_gain=max(share, 1.001 * waiting) if is_the_cause else share,
    )


def _fix(evidence: Evidence, first: Cause, group: list[Cause]) -> Callable[[], Fix] | None:
    if first.kind == "rows" and first.stage.loader:
        replays = evidence.survey.samples.replays
        calls = [call for replay in replays for call in replay.calls if call.kind == "table"]
        return partial(_table_arrays.fix, evidence, first.site, calls)
    return partial(_join_first, evidence, group) if first.kind == "arrays" else None


def _join_first(evidence: Evidence, group: list[Cause]) -> Fix:
    source = evidence.source(group[0].site)
    calls = list(dict.fromkeys(source.call_at(each.site) for each in group))
    array, changes = edits.reference(source, "numpy.array")
    for call in calls:
        name, given = source.qualified(call.func) or "", argument(call, "data", 0)
        is_typed = name in (f"torch.{each}" for each in TYPED)
        if not given or not (is_typed or name in ("torch.tensor", "torch.as_tensor")):
            raise Declined(f"the tensor at {source.site(call)} is made inside another function")
        if not is_typed and not argument(call, "dtype", 1):
            _refuse_other_callers(evidence, Place(source, call))
        changes += edits.surround(source, given.value, f"{array}(", ")")
    assumes = [CallsTorch(Place(source, call)) for call in calls]
    return Fix("Join the arrays before making the tensor", "exact", changes, assumes=[*assumes])


def _refuse_other_callers(evidence: Evidence, at: Place) -> None:
    """Of plain floats torch makes float32, and NumPy float64."""
    function = at.source.scope(at.node)
    callers = evidence.program.callers(function) if isinstance(function, cst.FunctionDef) else []
    calls = [each for each in callers if isinstance(each.node, cst.Call) and _names(each, function)]
    if len(calls) > 1:
        raise Declined(f"{calls[0].site} and {calls[1].site} may pass lists of different types")


def _names(call: Place, function: cst.CSTNode) -> bool:
    """Whether it calls the function itself, and does not only hand it to a loader."""
    called = cst.ensure_type(call.node, cst.Call).func
    return isinstance(function, cst.FunctionDef) and call.source.has_name(function.name.value, within=called)
