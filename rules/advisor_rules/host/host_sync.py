from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

import libcst as cst

from advisor.analysis import gpu_work
from advisor.analysis.line_costs import SMALLEST_SHARE, epoch_share_between_steps, matters, step_share
from advisor.analysis.recorded_calls import RecordedCalls
from advisor.analysis.variables import contains
from advisor.engine import Cost, Declined, Edit, Evidence, Fix, Problem, Site, rule
from advisor.model.device import Preview
from advisor.model.recording import Operation
from advisor_rules.host._element_loops import vectorise
from advisor_rules.host._meters import Meters
from advisor_rules.host._running_sums import defer_read

READS = ("item", "__bool__", "__int__", "__float__", "__index__", "__contains__", "__setitem__")
FEWEST_CALLS = 32
SECONDS_PER_CALL = 2e-6
"""About the least that a torch call takes. It only decides whether a loop that was not timed is worth a trial."""
ADVICE = "Keep the values on the device, and read them together where they are logged."


@dataclass(frozen=True)
class ElementLoop:
    calls: RecordedCalls
    node: cst.CSTNode
    operations: list[Operation]

    @property
    def site(self) -> Site:
        return self.calls.source.site(self.node)

    @property
    def lines(self) -> list[tuple[str, int]]:
        return [(self.site.file, line) for line in self.calls.source.lines(self.node)]


@rule("host-sync", "Values are read back one at a time")
def host_sync(evidence: Evidence) -> Iterator[Problem]:
    """Each `item()`, `if tensor` or `print(tensor)` makes the host wait until the GPU has caught up, and the GPU then
    idles until new work arrives. On any device, a Python loop over the elements of a tensor pays for a whole torch
    call at each element.

    **Fix.** Loops that count, sum or collect elements become whole-tensor code, and their variables keep their Python
    type. On a GPU, a running sum stays on the device, in fp32 or wider, and is read where it is used. A meter
    such as `AverageMeter` is given tensors, and gains a method `read_back`, which is called before any line looks at
    the meter. Class: `rounding`.

    **Assumes** that the tensors keep the rank and kind of number that they were seen to have. Every read of a running
    sum is converted, also in lines that did not run, and one in another function or file rules the fix out.

    **Refused** where the value steers control flow or is read in every step, for a meter that does more than
    arithmetic with it, and for loops that do anything else with an element. A single `item()` on a CPU costs nothing
    and is not reported. On a GPU the cost shown is the idle time after the waits, which is the most that a fix could
    win.
    """
    loops = [loop for loop in _element_loops(evidence) if _is_costly(evidence, loop)] if evidence.probed else []
    waits, facts, idle_share = _waits(evidence)
    if not (loops or waits):
        return
    lines = [line for loop in loops for line in loop.lines]
    in_steps = step_share(evidence, lines) if loops else 0.0
    share = max(in_steps, idle_share or 0.0)
    yield Problem(
        site=loops[0].site if loops else waits[0],
        title="A Python loop goes through tensors element by element" if loops else "The host waits for the GPU",
        evidence=[*(_describe(evidence, loop) for loop in loops), *facts],
        cost=evidence.cost(share, is_bound=share > in_steps) if share else Cost(),
        fix=partial(_fix, evidence, loops, [site for site in waits if site and (site.file, site.line) not in lines]),
        advice=ADVICE if waits else None,
        expected_gain=max(SMALLEST_SHARE, share + (epoch_share_between_steps(evidence, lines) if loops else 0.0)),
    )


def _element_loops(evidence: Evidence) -> Iterator[ElementLoop]:
    with_work = {(loop.site.file, loop.site.line) for loop in evidence.plan.loops.values() if loop.site}
    for file in sorted({op.site.file for op in evidence.survey.operations if op.calls >= FEWEST_CALLS}):
        source = evidence.project.source(file)
        calls, found = RecordedCalls(evidence, source), list[cst.CSTNode]()
        loops = [loop for loop in source.find(cst.For) if (file, source.site(loop).line) not in with_work]
        sums = [call for call in source.calls_to("sum") if len(call.args) == 1 and _sums_a_vector(calls, call)]
        for node in (*loops, *source.find(cst.ListComp), *source.find(cst.GeneratorExp), *sums):
            frequent = [
                op for op in calls.within(node) if op.calls >= FEWEST_CALLS and op.name not in ("unbind", "dim")
            ]
            busiest = max((op.calls for op in frequent), default=0)
            frequent = [op for op in frequent if op.calls > busiest / 8]
            is_new = not any(contains(source, outer, node) for outer in found)
            if is_new and frequent and (node in sums or _is_per_element(frequent)) and _is_tight(calls, node):
                if _only_surrounds(calls, node):
                    continue
                found.append(node)
                yield ElementLoop(calls, node, frequent)


def _only_surrounds(calls: RecordedCalls, node: cst.CSTNode) -> bool:
    """An outer loop that cannot be vectorised itself leaves the finding to the loop inside it."""
    if isinstance(node, cst.For) and calls.source.find(cst.For, node.body):
        try:
            vectorise(calls, node)
        except Declined:
            return True
    return False


def _sums_a_vector(calls: RecordedCalls, call: cst.Call) -> bool:
    """Python's `sum` over a tensor, which adds one element at a time."""
    unbound, is_comprehension = calls.of(call, "unbind"), isinstance(call.args[0].value, cst.BaseComp)
    return bool(unbound and len(unbound.inputs[0].shape) == 1 and not is_comprehension)


def _is_per_element(operations: list[Operation]) -> bool:
    """Single values are read or added up, and nothing larger is computed."""
    computed = [op for op in operations if op.name != "__getitem__" and op.output]
    small = all(op.output and prod(op.output.shape) == 1 for op in computed)
    rows = all(len(each.shape) <= 1 for op in computed for each in op.inputs)
    reads = any(op.name in READS and prod(op.inputs[-1].shape) == 1 for op in operations if op.inputs)
    return small and rows and (reads or any(op.name == "add_" for op in operations))


def _is_tight(calls: RecordedCalls, node: cst.CSTNode) -> bool:
    """The loop takes tensors apart, as opposed to one over parameters, layers or episodes that reads a value each."""
    fetched = (op for op in calls.within(node) if op.name in ("__getitem__", "unbind", "__setitem__"))
    plain = all(op.name in (*READS, "__eq__", "gt", "lt", "add", "add_") for op in calls.within(node))
    return any(fetched) or plain


def _is_costly(evidence: Evidence, loop: ElementLoop) -> bool:
    timed = step_share(evidence, loop.lines) + epoch_share_between_steps(evidence, loop.lines)
    seconds = SECONDS_PER_CALL * sum(op.calls for op in loop.operations)
    return matters(evidence, timed or seconds / (max(1, evidence.survey.steps) * evidence.plan.step_seconds))


def _describe(evidence: Evidence, loop: ElementLoop) -> str:
    if share := step_share(evidence, loop.lines):
        return f"The loop at {loop.site} takes {share:.0%} of a step."
    count = sum(op.calls for op in loop.operations)
    return f"The loop at {loop.site} made {count:,} torch calls on single elements in a shortened run."


def _waits(evidence: Evidence) -> tuple[list[Site | None], list[str], float | None]:
    """The lines that wait for a GPU, a sentence for each, and the share of a step that the GPU then idles."""
    if evidence.probed and (preview := evidence.survey.preview):
        return *_would_wait(preview), None
    if evidence.probed and not (evidence.settings.gpu and evidence.profile.trace and evidence.trace.gpu):
        return [], [], None
    reads = [call for call in evidence.gpu_profile.blocking_calls if call.kind != "upload" and not call.in_optimizer]
    reads = sorted((call for call in reads if call.idle_after_ms), key=lambda call: -call.idle_after_ms)
    if evidence.probed:
        reads = [call for call in reads if call.site]
    share = min(1.0, sum(call.idle_after_ms for call in reads) / (evidence.trace.step_ms or evidence.step_ms))
    if share < SMALLEST_SHARE:
        return [], [], None
    unprofiled = min(1.0, evidence.step_ms / (evidence.trace.step_ms or evidence.step_ms))
    facts = [
        f"`{call.operator or call.call}`{f' at {call.site}' if call.site else ''} waits {call.calls:.3g} times a step, "
        f"and the GPU then idles for {unprofiled * call.idle_after_ms:.2f} ms."
        for call in reads[:8]
    ]
    return [call.site for call in reads], facts, share


def _would_wait(preview: Preview) -> tuple[list[Site | None], list[str]]:
    syncs = list(filter(gpu_work.is_regular, preview.syncs))
    between = preview.syncs_between_steps
    facts = gpu_work.listed("These would wait for the GPU:", syncs) if syncs else []
    facts += [
        f"{sync.site}: {gpu_work.called(sync)} would wait for a GPU in a long loop between steps."
        for sync in between[: gpu_work.MOST_LISTED]
    ]
    return [sync.site for sync in (*syncs, *between)], facts


def _defer(meters: Meters, calls: RecordedCalls, line: int) -> list[Edit]:
    return meters.defer_read(calls, line) or defer_read(calls, line)


def _fix(evidence: Evidence, loops: list[ElementLoop], waits: list[Site]) -> Fix:
    rewrites, meters = [partial(vectorise, loop.calls, loop.node) for loop in loops], Meters()
    for file, line in dict.fromkeys((site.file, site.line) for site in waits):
        rewrites.append(partial(_defer, meters, RecordedCalls(evidence, evidence.project.source(file)), line))
    changes: list[Edit] = []
    left, done, reads = [], [], []
    for rewrite in rewrites:
        try:
            changes += (written := rewrite())
            reads += written if rewrite.func is _defer else []  # a sum is also read in branches that did not run
            done.append(
                "vectorise per-element loops" if rewrite.func is vectorise else "keep running sums on the device"
            )
        except Declined as reason:
            left.append(str(reason))
    if not changes:
        raise Declined(left[0])
    changes = list(dict.fromkeys(changes + meters.new_methods()))
    return Fix(
        title=" and ".join(dict.fromkeys(done)).capitalize(),
        effect="rounding",
        edits=changes,
        touches_output=True,
        precautions=evidence.in_unrun_code(reads) + meters.guards_among(reads),
        caveat=f"Left as it is: {'; '.join(left[:3])}." if left else None,
    )
