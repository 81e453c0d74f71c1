from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import NeverUses
from advisor.analysis.line_costs import SMALLEST_SHARE, epoch_share_between_steps, step_share
from advisor.analysis.recorded_calls import called_name
from advisor.analysis.repeated_code import callers, period
from advisor.analysis.variables import contains, only_part
from advisor.engine import Cost, Declined, Edit, Evidence, Fix, NotApplicable, Problem, rule
from advisor.patching import Source, Statement, edits, literal_key

COLLECT = "gc.collect"
RELEASES = tuple(f"torch.{device}.empty_cache" for device in ("cuda", "cuda.memory", "mps", "xpu", "accelerator"))
CLEANUPS = (COLLECT, *RELEASES, "torch.cuda.ipc_collect")
COLLECTION_SECONDS = 0.03
"""About the least that a full collection takes once torch is imported. It only decides what is worth a trial."""

Found = tuple[Source, cst.Call]


@rule("forced-cleanup", "Memory is cleaned up by force in the loop")
def forced_cleanup(evidence: Evidence) -> Iterator[Problem]:
    """`gc.collect()` walks every Python object in the process, which takes tens of milliseconds once torch is
    imported. `empty_cache()` hands memory back to the driver, and the next step has to ask for it again. Tensors are
    freed as soon as nothing refers to them, so neither call is needed in a loop.

    **Fix.** Remove the calls that repeat, and a helper that did nothing else. Calls in set-up code and in `except`
    blocks stay. Class: `exact`. The trial measures memory as well as time.

    **Assumes** that no line turns automatic collection off.

    **Refused** where the script uses what the call returns.
    """
    found = [(source, call) for source in evidence.project.sources() for call in source.calls_to(*CLEANUPS)]
    if not found:
        raise NotApplicable("the script never forces a clean-up")
    repeated = [each for each in found if _repeats(evidence, each)]
    lines = [(source.file, source.site(call).line) for source, call in repeated]
    gains = {call: _gain(evidence, (source, call)) for source, call in repeated}
    if sum(gains.values()) < SMALLEST_SHARE:
        return
    repeated.sort(key=lambda each: -gains[each[1]])
    source, call = repeated[0]
    # A few timed steps say nothing of the share of a call that is made in only some steps.
    share = step_share(evidence, lines) if (period(evidence, source, call) or 1) == 1 else 0.0
    yield Problem(
        site=source.site(call),
        title=f"`{source.code(call)}` runs inside the loop",
        evidence=[_describe(evidence, each) for each in repeated],
        cost=evidence.cost(share) if share else Cost(),
        fix=partial(_remove, evidence, repeated),
        expected_gain=min(0.95, sum(gains.values())),
    )


def _repeats(evidence: Evidence, found: Found) -> bool:
    source, call = found
    timed = (*evidence.survey.lines, *evidence.survey.lines_between_steps)
    was_timed = any((line.file, line.line) == (source.file, source.site(call).line) for line in timed)
    return not source.enclosing(call, cst.ExceptHandler) and bool(
        was_timed or period(evidence, source, call) or _waits_for_gpu(evidence, found)
    )


def _waits_for_gpu(evidence: Evidence, found: Found) -> bool:
    """An `empty_cache` that only an `if` about the device kept from running."""
    source, call = found
    guard = source.enclosing(call, cst.If)
    if not guard:
        return False
    words = [word for name in source.find(cst.Name, guard.test) for word in name.value.split("_")]
    words += [literal_key(each) or "" for each in source.find(cst.SimpleString, guard.test)]
    return "cuda" in words and bool(period(evidence, source, guard))


def _gain(evidence: Evidence, found: Found) -> float:
    source, call = found
    line, every = [(source.file, source.site(call).line)], period(evidence, source, call) or 1
    if source.qualified(call.func) != COLLECT:
        on_gpu = evidence.settings.gpu or evidence.survey.preview
        # Most of its cost falls on the allocations that follow it.
        in_steps = period(evidence, source, call) or _waits_for_gpu(evidence, found)
        return max(step_share(evidence, line), 0.1 * bool(in_steps)) / every if on_gpu else 0.0
    if every > 1:
        return min(0.9, COLLECTION_SECONDS / every / evidence.plan.step_seconds)
    return step_share(evidence, line) + epoch_share_between_steps(evidence, line)


def _describe(evidence: Evidence, found: Found) -> str:
    source, call = found
    site, every = source.site(call), period(evidence, source, call) or 1
    share = step_share(evidence, [(site.file, site.line)])
    if every > 1:
        return f"`{source.code(call)}` at {site} runs every {every} steps."
    return f"`{source.code(call)}` at {site} " + (f"takes {share:.0%} of a step." if share >= 0.01 else "is repeated.")


def _remove(evidence: Evidence, repeated: list[Found]) -> Fix:
    doomed: dict[Source, list[Statement]] = {}
    for found in repeated:
        for source, statement in _statements(evidence, found):
            doomed.setdefault(source, []).append(statement)
    changes = [edit for source, statements in doomed.items() for edit in _removed(source, statements)]
    return Fix(
        title="Remove the forced clean-up from the loop",
        effect="exact",
        edits=changes,
        caveat="Tensors caught in reference cycles now wait for Python's automatic collection.",
        precautions=evidence.in_unrun_code(changes),
        assumes=[
            NeverUses(("gc.disable", "gc.set_threshold"), "holds automatic collection back, so memory would grow")
        ],
    )


def _statements(evidence: Evidence, found: Found) -> Iterator[tuple[Source, Statement]]:
    """The call's own statement, or the calls of a helper that does nothing but clean up."""
    source, call = found
    helper = source.scope(call)
    if isinstance(helper, cst.FunctionDef) and _only_cleans(source, helper):
        uses = callers(evidence, helper)
        in_loops = [(s, use) for s, use in uses if period(evidence, s, use) or s.loops_around(use)]
        in_loops = [(s, use) for s, use in in_loops if not s.enclosing(use, cst.ExceptHandler)]
        called = {each.node for _, use in in_loops for each in evidence.program.things(use.func)}
        if in_loops and called <= {helper}:  # a variable of that name may also hold another function
            yield from ((s, _whole_statement(s, use)) for s, use in in_loops)
            name, program = helper.name.value, evidence.program
            mentions = sum(each.value == name for s in program.sources for each in s.find(cst.Name))
            mentions += len(program.strings(name))  # as in `getattr` and `__all__`
            if mentions == len(in_loops) + 1 and source.parent(helper) is source.module:
                yield source, helper
            return
    yield source, _whole_statement(source, call)


def _only_cleans(source: Source, function: cst.FunctionDef) -> bool:
    calls = [source.qualified(call.func) or "" for call in source.find(cst.Call, function)]
    lines = [*source.find(cst.SimpleStatementLine, function), *source.find(cst.SimpleStatementSuite, function)]
    harmless = all(name in CLEANUPS or name.endswith("is_available") for name in calls)
    return harmless and all(isinstance(part, cst.Expr) for line in lines for part in line.body)


def _whole_statement(source: Source, call: cst.Call) -> Statement:
    statement = source.statement(call)
    is_one_line_if = isinstance(statement, cst.If) and not statement.orelse and len(statement.body.body) == 1
    parts = statement.body if isinstance(statement, cst.SimpleStatementLine) else []
    cleans = [
        isinstance(p, cst.Expr) and isinstance(p.value, cst.Call) and p.value in source.calls_to(*CLEANUPS)
        for p in parts
    ]
    alone = only_part(statement) or is_one_line_if or (cleans and all(cleans))
    if not (isinstance(source.parent(call), cst.Expr) and alone) or source.find(cst.Call, call) != [call]:
        raise Declined(f"the clean-up at {source.site(call)} is part of a larger statement")
    return statement


def _removed(source: Source, statements: list[Statement]) -> list[Edit]:
    statements = list(dict.fromkeys(statements))
    # An `if` that is left empty goes too, which may in turn empty the one around it.
    for branch in reversed(source.find(cst.If)):
        pure = all(called_name(source, call) == "is_available" for call in source.find(cst.Call, branch.test))
        if (
            pure
            and not branch.orelse
            and source.statement(branch) is branch
            and all(each in statements for each in branch.body.body)
        ):
            statements.append(branch)
    outermost = [a for a in statements if not any(b is not a and contains(source, b, a) for b in statements)]
    changes: list[Edit] = []
    for statement in outermost:
        siblings = source.siblings(statement)
        filler = "pass" * (statement is siblings[0] and all(each in outermost for each in siblings))
        changes += edits.replace_statements(source, statement, statement, filler)
        following = siblings[siblings.index(statement) + 1 :][:1]
        ends_paragraph = all(each.leading_lines or each in outermost for each in following)
        if ends_paragraph and not filler and statement.leading_lines:  # its own comment and the gap above it
            first = source.lines(statement).start
            changes += edits.splice(
                source, source.line_start(first - len(statement.leading_lines)), source.line_start(first), ""
            )
    return changes
