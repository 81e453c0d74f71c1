from collections.abc import Iterator

import libcst as cst

from advisor.analysis import AllLayersUsed, GradientsUnread, NotSwitched
from advisor.analysis.line_costs import matters, step_share
from advisor.engine import Cost, Evidence, Fix, Problem, rule
from advisor.patching import Source, argument, edits, method_name

Found = tuple[Source, cst.Call]


@rule("legacy-api", "The script uses forms from an older PyTorch")
def legacy_api(evidence: Evidence) -> Iterator[Problem]:
    """Some old forms still run, and no longer do what they did. `volatile=True` used to turn gradients off and is now
    ignored. `zero_grad(set_to_none=False)` writes zeros that the next backward pass has to read and add to.

    **Fix.** Where zeroing takes time, drop `set_to_none=False`. Class: `rounding`. `Variable` and `.data` cost no
    time, so they get advice and are ranked last. `needless-grad` writes the patch for graphs that nothing uses.

    **Assumes** that every weight gets a gradient in every step, and that no line reads `.grad`. An optimizer skips a
    parameter whose gradient is None, and still moves one whose gradient is zero.
    """
    calls = [(source, call) for source in evidence.project.sources() for call in source.find(cst.Call)]
    calls = [(source, call) for source, call in calls if evidence.ran(source.file, source.lines(call))]
    zeroing = [
        (s, call)
        for s, call in calls
        if method_name(call) == "zero_grad" and _passes(s, call, "set_to_none", 0) == "False"
    ]
    share = step_share(evidence, ((source.file, source.site(call).line) for source, call in zeroing))
    if zeroing and matters(evidence, share):
        yield Problem(
            site=zeroing[0][0].site(zeroing[0][1]),
            title="Gradients are filled with zeros",
            evidence=[f"`zero_grad(set_to_none=False)` takes {share:.0%} of a step."],
            cost=evidence.cost(share),
            fix=lambda: _set_to_none(evidence, zeroing),
        )
    wrapped = [
        (source, call) for source, call in calls if (source.qualified(call.func) or "").endswith("autograd.Variable")
    ]
    if wrapped:
        yield _variables(wrapped)


def _passes(source: Source, call: cst.Call, keyword: str, position: int | None = None) -> str | None:
    given = argument(call, keyword, position)
    return source.code(given.value) if given else None


def _set_to_none(evidence: Evidence, zeroing: list[Found]) -> Fix:
    return Fix(
        title="Let `zero_grad` free the gradients",
        effect="rounding",
        edits=[edit for source, call in zeroing for edit in edits.remove_argument(source, call, call.args[0])],
        caveat="A parameter that gets no gradient in some step is now skipped by the optimizer in that step.",
        assumes=[
            AllLayersUsed(in_every_step=True),
            NotSwitched("the model", frozenset(), evidence.training),
            GradientsUnread("the model", frozenset(), or_clipped=False),
        ],
    )


def _variables(wrapped: list[Found]) -> Problem:
    volatile = [(source, call) for source, call in wrapped if _passes(source, call, "volatile") not in (None, "False")]
    source, call = (volatile or wrapped)[0]
    places = ", ".join(dict.fromkeys(str(each.site(use)) for each, use in wrapped[:8]))
    advice = "Use the tensor itself, `.requires_grad_()` for `requires_grad=True`, and `.detach()` for `.data`."
    return Problem(
        site=source.site(call),
        title="`volatile=True` no longer turns gradients off" if volatile else "`Variable` is no longer needed",
        evidence=[f"Tensors are wrapped in `Variable` at {places}. Since PyTorch 0.4 that only detaches them."],
        cost=Cost(),
        advice=f"Run that code under `torch.no_grad()`. {advice}" if volatile else advice,
    )
