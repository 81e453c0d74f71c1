"""Threads a GradScaler through a step: scale each loss, unscale before clipping, step, then update once."""

import libcst as cst

from advisor.analysis import Place, is_optimizer
from advisor.analysis.variables import only_part
from advisor.engine import Declined, Edit, Evidence, Site
from advisor.patching import Source, Statement, edits, method_name, receiver

CLIPS = tuple(
    f"torch.nn.utils.{module}clip_grad_{by}" for module in ("", "clip_grad.") for by in ("norm_", "norm", "value_")
)
FIRST_SCALE = 1024
"""The default of 65536 overflows in many models' first steps, which are then skipped."""


def scale_gradients(evidence: Evidence) -> list[Edit]:
    refuse_fused_sgd(evidence)
    updates = evidence.survey.low_precision.updates
    if not updates:
        raise _refusal("no optimizer applies the gradients")
    if not len(updates) == len({each.site for each in updates}) == len({each.optimizer for each in updates}):
        raise _refusal("the optimizers are not each stepped from one line of their own")
    source = evidence.source(updates[0].site)
    steps = sorted((_call(source, update.site, "step") for update in updates), key=source.span)
    backwards = _backward_calls(evidence, source)
    block = source.siblings(source.statement(steps[0]))
    if any(source.statement(step) not in block for step in steps):
        raise _refusal("the optimizers are not stepped together")
    _refuse_other_uses(evidence, source, steps, backwards)
    scaler, last = source.unused_name("scaler"), source.statement(steps[-1])
    between = block[block.index(source.statement(steps[0])) : block.index(last)]
    if any(source.find(kind, each) for each in between for kind in (cst.Continue, cst.Break, cst.Return)):
        raise _refusal("a step may end between two optimizers")
    changes = _definition(evidence, source, scaler, sorted([*backwards, *steps], key=source.span))
    for call in backwards:
        start, end = source.span(call)[0], source.span(cst.ensure_type(call.func, cst.Attribute).dot)[0]
        opening, closing = ("", "") if receiver(call).lpar else ("(", ")")
        changes += edits.splice(source, start, start, f"{scaler}.scale{opening}") + edits.splice(
            source, end, end, closing
        )
    if any(step.args for step in steps):
        return changes + _with_a_closure(evidence, source, scaler, steps, backwards)
    for step in steps:
        changes += edits.replace(source, step, f"{scaler}.step({source.code(receiver(step))})")
    changes += _unscaling(evidence, source, scaler, block, steps, backwards)
    return changes + edits.insert_after(source, last, f"{scaler}.update()")


def _with_a_closure(
    evidence: Evidence, source: Source, scaler: str, steps: list[cst.Call], backwards: list[cst.Call]
) -> list[Edit]:
    """A scaler takes no closure. torch's optimizers call theirs once, before all else, so the script can do that."""
    step, optimizer = steps[0], evidence.survey.optimizers[evidence.survey.low_precision.updates[0].optimizer]
    if optimizer.type.endswith(".LBFGS"):
        raise _refusal("LBFGS uses the gradients of its closure before a scaler could check them for overflow")
    built = {each.name for each in evidence.program.things(receiver(step)) if each.kind != "none"}
    is_torchs = all(name.startswith("torch.optim.") and not name.endswith("LBFGS") for name in {optimizer.type, *built})
    if len(steps) > 1 or step.args[0].star or not is_torchs:
        raise _refusal(f"the closure at {source.site(step)} may be called more than once")
    owner, statement = source.code(receiver(step)), source.statement(step)
    closures = (each.node for each in evidence.program.things(step.args[0].value) if each.node)
    if others := [at for closure in closures for at in evidence.program.callers(closure) if at.node is not step]:
        raise _refusal(f"{others[0].site} calls the closure too, and would leave scaled gradients")
    changes = edits.replace(source, step, f"{edits.operand(source, step.args[0].value)}()")
    if first_clip := _clip_in_closure(evidence, source, step, backwards):
        changes += edits.insert_before(source, first_clip, f"{scaler}.unscale_({owner})")
    return changes + edits.insert_after(source, statement, f"{scaler}.step({owner})\n{scaler}.update()")


def _clip_in_closure(evidence: Evidence, source: Source, step: cst.Call, backwards: list[cst.Call]) -> Statement | None:
    """The first statement that clips. All must follow the one backward pass, in a closure made beside the step."""
    clips = [Place(other, clip) for other in evidence.project.sources() for clip in other.calls_to(*CLIPS)]
    backward, closure = source.statement(backwards[0]), source.scope(backwards[0])
    later = [each for each in source.siblings(backward) if source.span(each) > source.span(backward)]
    is_plain = (
        {each.node for each in evidence.program.things(step.args[0].value)} == {closure}
        and source.scope(closure) is source.scope(step)
        and source.enclosing(backward, cst.BaseCompoundStatement) is closure
        and len(backwards) == 1
    )
    for clip in clips:
        if not is_plain or not any(each in later for each in clip.source.ancestors(clip.node)):
            raise _refusal(f"{clip.site} does not clip at the end of the closure")
    return next((each for each in later if source.calls_to(*CLIPS, within=each)), None)


def refuse_fused_sgd(evidence: Evidence) -> None:
    if any(each.fused and each.type.rpartition(".")[2] == "SGD" for each in evidence.survey.optimizers):
        raise _refusal("fused SGD leaves its momentum unset if that skips the first step")


def _refusal(reason: str) -> Declined:
    return Declined(f"fp16 needs a GradScaler, and {reason}")


def _call(source: Source, site: Site, method: str) -> cst.Call:
    call = source.call_at(site) if site.file == source.file else None
    part = call and only_part(source.statement(call))
    # The result of a step is its closure's.
    is_plain = isinstance(part, cst.Expr) or (isinstance(part, cst.Assign) and method == "step" and call and call.args)
    if not call or method_name(call) != method or not is_plain or not part or call not in part.children:
        raise _refusal(f"{site} is not a plain `.{method}()` in the file that steps the optimizer")
    return call


def _backward_calls(evidence: Evidence, source: Source) -> list[cst.Call]:
    backwards = evidence.survey.backwards
    if any(each.create_graph or not each.stack for each in backwards):
        raise _refusal("the script differentiates its gradients")
    calls = [_call(source, site, "backward") for site in dict.fromkeys(each.stack[0] for each in backwards)]
    if any(source.qualified(call.func) == "torch.autograd.backward" for call in calls):
        raise _refusal("the script calls `torch.autograd.backward`")
    return sorted(calls, key=source.span)


def _refuse_other_uses(evidence: Evidence, source: Source, steps: list[cst.Call], backwards: list[cst.Call]) -> None:
    """Also in code that did not run, which would meet scaled gradients."""
    program, stepped = evidence.program, {source.code(step.func) for step in steps}
    places = program.mentions(".grad", ".register_hook", ".register_post_accumulate_grad_hook")
    places += program.calls(".backward", "torch.autograd.backward")
    for at in program.calls(".step"):
        is_named = isinstance(at.node, cst.Call) and at.source.code(at.node.func) in stepped
        places += [at] if is_named or any(is_optimizer(each.name) for each in at.owners) else []
    if strays := [at for at in places if at.node not in (*steps, *backwards)]:
        raise _refusal(f"{strays[0].site} would mix scaled and unscaled gradients")


def _unscaling(
    evidence: Evidence,
    source: Source,
    scaler: str,
    block: list[Statement],
    steps: list[cst.Call],
    backwards: list[cst.Call],
) -> list[Edit]:
    """An optimizer may be unscaled only once, and only when its gradients are complete."""
    changes, unscaled = [], set[cst.Call]()
    for other in evidence.project.sources():
        for clip in other.calls_to(*CLIPS):
            holder = next((each for each in other.ancestors(clip) if each in block), None)
            start = other.span(clip)[0]
            next_backward = min(
                (source.span(c)[0] for c in backwards if source.span(c)[0] > start), default=len(source.text)
            )
            served = [step for step in steps if start < source.span(step)[0] < next_backward]
            if not holder or not served or any(holder in source.ancestors(call) for call in backwards):
                raise _refusal(f"{other.site(clip)} does not clip right before the optimizer's step")
            if fresh := [step for step in served if step not in unscaled]:
                code = "\n".join(f"{scaler}.unscale_({source.code(receiver(step))})" for step in fresh)
                changes += edits.insert_before(source, source.statement(holder), code)
                unscaled.update(fresh)
    return changes


def _definition(evidence: Evidence, source: Source, scaler: str, uses: list[cst.Call]) -> list[Edit]:
    """Beside the optimizer where the step can see that place, else at the top level. It must outlive an epoch."""
    use, (factory, imports) = uses[0], edits.reference(source, "torch.amp.GradScaler")
    code = f"{scaler} = {factory}({source.quoted('cuda')}, init_scale={FIRST_SCALE})"
    stack = evidence.survey.optimizers[evidence.survey.low_precision.updates[-1].optimizer].stack
    for site in (site for site in stack if site.file == source.file and site.line not in source.lines(use)):
        built = source.statement_at(site.line)
        scope = source.scope(built)
        is_unconditional = (
            source.parent(built) is source.module or source.parent(source.parent(built) or built) is scope
        )
        is_visible = not isinstance(scope, cst.ClassDef) and all(scope in source.ancestors(each) for each in uses)
        if is_unconditional and is_visible and source.span(built)[1] < source.span(use)[0]:
            return imports + edits.insert_after(source, built, code)
    if evidence.program.strings("CUDA_VISIBLE_DEVICES") or evidence.program.given("CUDA_VISIBLE_DEVICES"):
        raise _refusal("making one at import would look for GPUs before the script has chosen them")
    return imports + edits.define_before(source, use, code)
