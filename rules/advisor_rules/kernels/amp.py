from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import gpu_work
from advisor.engine import Cost, Declined, Evidence, Fix, NotApplicable, NotMeasured, Problem, rule
from advisor.model.device import HalfRun, HalfType, ModelCall
from advisor_rules.kernels._autocast import Autocast
from advisor_rules.kernels._mixed_setting import switch_on
from advisor_rules.kernels._scaler import scale_gradients

SMALLEST_SHARE = 0.05
SMALLEST_KERNEL_SHARE = 0.2
SMALLEST_CPU_SHARE = 0.3
MOST_CALLS = 8
TORCHS_OWN = (
    *("torch.autocast", "torch.GradScaler"),
    *(f"torch.{module}.{name}" for module in ("amp", "cuda.amp", "cpu.amp") for name in ("autocast", "GradScaler")),
)
CPU_MATH = ("::mm", "::addmm", "::bmm", "::baddbmm", "conv", "rnn", "attention")


@rule("amp", "The model computes in fp32")
def amp(evidence: Evidence) -> Iterator[Problem]:
    """Tensor cores multiply 16-bit numbers several times faster than 32-bit ones, and half as many bytes move.
    Autocast uses them for matrix products and convolutions, while weights and updates stay in fp32.

    **Fix.** `torch.autocast` around each model call in a step, with outputs cast back to fp32, so that losses,
    metrics and validation compute as before. Class: `precision`.

    - The type is bf16, or fp16 on GPUs before Ampere and for RNNs, which cuDNN's autocast runs in fp16.
    - fp16 gets a `GradScaler`, which unscales before clipping and updates once after the last optimizer. A
      scaler takes no closure, so the script calls its closure itself, before the step.
    - The probe repeats one forward pass in the half type. A module that overflows, drifts or raises stays in fp32.
      So does a final sigmoid, and an operand that meets a large mask value or an fp32 tensor made in `forward`.
    - Lightning, the Hugging Face Trainer and Accelerate get [their own setting](frameworks.md) instead.

    **Assumes** that values stay in the range that the probe saw. For fp16, also that no other line reads gradients,
    runs a backward pass or steps an optimizer, and that the optimizer is not fused SGD.

    **Not proposed** on a CPU without bf16 units, where it is many times slower. **Refused** where the script has its
    own autocast, and for fp16 where gradients are read, applied by hand or differentiated again, or
    the optimizer calls its closure several times, as LBFGS does.
    """
    if evidence.probed:
        models = evidence.survey.models
        if not any(model.dtype == "float32" for model in models):
            raise NotApplicable("no model has fp32 weights")
        preview = evidence.survey.preview
        if any(model.autocast not in (None, "torch.float32") for model in models) or (
            preview and preview.uses_autocast
        ):
            return
        if evidence.framework and evidence.framework.mixed:
            return
    found = _measured(evidence)
    if found:
        seen, cost = found
        yield Problem(
            site=gpu_work.forward_site(evidence),
            title="Matrix products and convolutions run in fp32",
            evidence=seen,
            cost=cost,
            fix=partial(_mixed_precision, evidence),
            advice=None if evidence.probed else _advice(evidence),
            expected_gain=0.7 * (cost.share or 0),
        )


def _measured(evidence: Evidence) -> tuple[list[str], Cost] | None:
    if preview := gpu_work.preview_of(evidence):
        return (gpu_work.listed("These would run in fp32:", preview.fp32_math), Cost()) if preview.fp32_math else None
    if not evidence.probed or not evidence.on_cpu:
        return _on_gpu(evidence)
    if not evidence.settings.cpu_bf16:
        raise NotMeasured("needs a GPU or a CPU with bf16 units, and the script ran on neither")
    share = evidence.operator_share(*CPU_MATH) * (evidence.phase_share("forward") + evidence.phase_share("backward"))
    seen = [f"fp32 matrix products and convolutions take about {share:.0%} of a step, and this CPU has bf16 units."]
    return (seen, evidence.cost(share, is_bound=True)) if share >= SMALLEST_CPU_SHARE else None


def _on_gpu(evidence: Evidence) -> tuple[list[str], Cost] | None:
    gpu, ms = evidence.gpu_profile, gpu_work.math_ms(evidence, ["fp32", "tf32"])
    if (gpu_work.capability(evidence) or (7, 0)) < (7, 0):
        raise NotApplicable("this GPU has no tensor cores")
    share = gpu_work.share_of_step(evidence, ms)
    if (
        share < SMALLEST_SHARE
        or ms < SMALLEST_KERNEL_SHARE * gpu.compute_ms
        or ms < gpu_work.math_ms(evidence, ["half"])
    ):
        return None
    seen = [f"fp32 and TF32 arithmetic takes {ms:.3g} ms a step, of {gpu.kernel_ms:.3g} ms in all kernels."]
    if modules := sorted((each for each in gpu.modules if each.fp32_ms), key=lambda each: -each.fp32_ms)[:3]:
        seen.append(f"Most is in {', '.join(f'`{each.name}` ({each.fp32_ms:.2g} ms)' for each in modules)}.")
    if gpu_work.share_of_step(evidence, gpu.busy_ms) < 0.5:
        seen.append("The GPU is idle more than half of the time, so the gain shows only once the host keeps up.")
    # Kernels between the products also move half the bytes, so all of them bound the gain.
    return seen, evidence.cost(gpu_work.share_of_step(evidence, max(ms, gpu.compute_ms)), is_bound=True)


def _advice(evidence: Evidence) -> str:
    capability = gpu_work.capability(evidence)
    how = "in fp16 with a `GradScaler`" if capability and capability < (8, 0) else "in bf16"
    unless = "" if capability else " GPUs before Ampere need fp16 and a `GradScaler`."
    return f"Run the forward pass under `torch.autocast` {how}.{unless}"


def _mixed_precision(evidence: Evidence) -> Fix:
    # `accelerator.autocast()` follows the framework's setting.
    names = TORCHS_OWN if evidence.framework else (".autocast", ".GradScaler")
    if own := [at for at in evidence.program.mentions(*names) if not isinstance(at.node, cst.ImportAlias)]:
        raise Declined(f"the script has mixed precision of its own at {own[0].site}: switch that on")
    device = "cpu" if evidence.on_cpu and not evidence.survey.preview else "cuda"
    has_bf16 = (gpu_work.capability(evidence) or (8, 0)) >= (8, 0) if device == "cuda" else True
    has_cudnn_rnn = device == "cuda" and bool(gpu_work.layers(evidence) & gpu_work.RNNS)
    dtype: HalfType = "bfloat16" if has_bf16 and not has_cudnn_rnn else "float16"
    if evidence.framework:
        return switch_on(evidence, evidence.framework, device, dtype)
    calls = _calls_in_steps(evidence)
    runs = [_usable_run(call, dtype) for call in calls]
    autocast = Autocast(evidence, device, dtype)
    changes = autocast.write([(call.site, run) for call, run in zip(calls, runs, strict=True)])
    scales = dtype == "float16" and bool(evidence.survey.backwards)
    return Fix(
        title="Run the model in "
        + ("bf16" if dtype == "bfloat16" else "fp16, with a GradScaler" if scales else "fp16"),
        effect="precision",
        edits=changes + (scale_gradients(evidence) if scales else []),
        took_effect=lambda run: any(model.autocast for model in run.models),
        caveat=_caveat(device, dtype, scales, runs),
        precautions=evidence.in_unrun_code(changes),
    )


def _calls_in_steps(evidence: Evidence) -> list[ModelCall]:
    survey = evidence.survey
    # An occasional call that trains nothing, such as drawing samples, is not worth its rounding.
    regular = [call for call in survey.forwards if call.applied or 2 * call.calls * evidence.plan.cycle >= survey.steps]
    in_steps = {call.stack[0] for call in regular if call.in_step and call.stack}
    calls = [call for call in survey.low_precision.calls if call.site in in_steps]
    if not calls:
        raise Declined("no call of a model in the script's own code could be tried in low precision")
    if len(calls) > MOST_CALLS:
        raise Declined(f"a step calls modules from more than {MOST_CALLS} places")
    return calls


def _usable_run(call: ModelCall, dtype: HalfType) -> HalfRun:
    run = call.runs.get(dtype) or HalfRun(failure="it was not tried")
    if run.failure:
        raise Declined(f"the model called at {call.site} cannot run in {dtype}: {run.failure}")
    return run


def _caveat(device: str, dtype: HalfType, scales: bool, runs: list[HalfRun]) -> str | None:
    notes = [f"`{module.name}` stays in fp32, because it {module.reason}." for run in runs for module in run.fragile]
    notes += [
        f"`{cast.name}` at {cast.site} gets fp32, because it {cast.reason}." for run in runs for cast in run.casts
    ]
    if device == "cpu":
        notes.append("On a CPU without bf16 units this is many times slower.")
    elif dtype == "bfloat16":
        notes.append("bf16 is slow on NVIDIA GPUs before Ampere.")
    if scales:
        notes.append("Checkpoints do not hold the scaler, which finds its scale again after a resume.")
    return " ".join(dict.fromkeys(notes)) or None
