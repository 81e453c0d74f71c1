from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import DifferentiatedOnce, gpu_work
from advisor.engine import Cost, Declined, Evidence, Fix, NotApplicable, Problem, rule
from advisor.patching import Source, argument, edits

FLAG = "torch.backends.cudnn.enabled"
SMALLEST_SHARE = 0.05


@rule("cudnn-disabled", "cuDNN is switched off")
def cudnn_disabled(evidence: Evidence) -> Iterator[Problem]:
    """Without cuDNN, convolutions and RNNs fall back on torch's general kernels, and an RNN launches several of them
    for every time step. Switching it off was once a remedy for the memory that RNNs took.

    **Fix.** Remove `torch.backends.cudnn.enabled = False`. The trial measures memory as well as time. Class:
    `precision`, since cuDNN uses TF32 where it can, or `random-stream` for an RNN with dropout.

    **Assumes**, for an RNN, that no line differentiates twice, and that it is not differentiated in `eval()` mode,
    which only a run shows. cuDNN can do neither.
    """
    if not evidence.probed:
        yield from _from_trace(evidence)
        return
    served = sorted(gpu_work.layers(evidence) & (gpu_work.CONVOLUTIONS | gpu_work.RNNS))
    if not served:
        raise NotApplicable("no model has convolutions or RNNs")
    if evidence.settings.cudnn_enabled:
        return
    if evidence.settings.gpu_available and not evidence.settings.gpu:
        raise NotApplicable("the script does not use the GPU")
    switches = [(s, node) for s, node in gpu_work.assignments_to(evidence, FLAG) if evidence.ran(s.file, s.lines(node))]
    gpu = evidence.profile.trace.gpu if evidence.profile.trace else None
    seen = [f"The flag was off while {' and '.join(served)} layers ran."]
    if gpu:
        seen.append(f"torch's fallback kernels take {gpu.backends.native_ms:.3g} ms of GPU time a step.")
    yield Problem(
        site=switches[-1][0].site(switches[-1][1]) if switches else gpu_work.forward_site(evidence),
        title="cuDNN is switched off",
        evidence=seen if gpu else [*seen, "It costs time on a GPU only, and that was not measured."],
        cost=evidence.cost(gpu_work.share_of_step(evidence, gpu.backends.native_ms), is_bound=True) if gpu else Cost(),
        fix=partial(_switch_on, evidence, switches),
        expected_gain=0.5 if gpu else 0,
    )


def _from_trace(evidence: Evidence) -> Iterator[Problem]:
    backends = evidence.gpu_profile.backends
    if not backends.conv and not backends.rnn:
        raise NotApplicable("the trace has no convolutions or RNNs")
    share = gpu_work.share_of_step(evidence, backends.native_ms)
    # Where cuDNN runs anything it is on, and the rest are layers that it does not take.
    if {backends.conv, backends.rnn} <= {"native", None} and share >= SMALLEST_SHARE:
        yield Problem(
            site=None,
            title="Convolutions or RNNs run without cuDNN",
            evidence=[f"torch's fallback kernels take {backends.native_ms:.3g} ms a step, and none is cuDNN's."],
            cost=evidence.cost(share, is_bound=True),
            advice=f"Look for `{FLAG} = False`, and remove it unless an RNN is differentiated twice.",
        )


def _switch_on(evidence: Evidence, switches: list[tuple[Source, cst.Assign]]) -> Fix:
    if not switches:
        raise Declined("the flag is not set by an assignment in the script's own files")
    has_rnn = bool(gpu_work.layers(evidence) & gpu_work.RNNS)
    if has_rnn:
        _refuse_what_cudnn_rnns_cannot_do(evidence)
    changes = []
    for source, assignment in switches:
        if source.code(assignment.value) != "False" or len(assignment.targets) > 1:
            raise Declined(f"{source.site(assignment)} does more than switch it off")
        changes += edits.remove_statements(source, [source.statement(assignment)])
    return Fix(
        title="Leave cuDNN on",
        effect="random-stream" if has_rnn and _has_rnn_dropout(evidence) else "precision",
        edits=changes,
        took_effect=lambda run: bool(run.settings and run.settings.cudnn_enabled),
        caveat="cuDNN's workspace may take more GPU memory.",
        unmeasurable=None if evidence.settings.gpu else "Measuring it takes a GPU, and this machine has none.",
        assumes=[DifferentiatedOnce("cuDNN's RNNs cannot do")] if has_rnn else [],
    )


def _refuse_what_cudnn_rnns_cannot_do(evidence: Evidence) -> None:
    survey = evidence.survey
    if any(backward.create_graph for backward in survey.backwards):
        raise Declined("the script differentiates twice, which cuDNN's RNNs cannot do")
    recurrent = (call for call in survey.forwards if gpu_work.RNNS.intersection(survey.models[call.model].layers))
    if any(call.used and not call.training for call in recurrent):
        raise Declined("an RNN is differentiated in `eval()` mode, which cuDNN cannot do")


def _has_rnn_dropout(evidence: Evidence) -> bool:
    built = (call for s in evidence.project.sources() for call in s.calls_to(*(f"torch.nn.{n}" for n in gpu_work.RNNS)))
    return any(argument(call, "dropout", 5) for call in built)
