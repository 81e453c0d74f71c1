from collections.abc import Iterator
from functools import partial

from advisor.analysis import NeverSets, NeverUses, frameworks, gpu_work
from advisor.engine import Cost, Evidence, Fix, NotApplicable, NotMeasured, Problem, rule
from advisor.patching import Rewrite

SMALLEST_SHARE = 0.03
LEGACY_FLAG = "torch.backends.cuda.matmul.allow_tf32"
NEW_FLAG = "torch.backends.cuda.matmul.fp32_precision"


@rule("tf32", "Matrix products do not use the tensor cores")
def tf32(evidence: Evidence) -> Iterator[Problem]:
    """From Ampere on, NVIDIA GPUs can multiply fp32 matrices on their tensor cores, with inputs rounded to 10 bits
    of mantissa. torch does that for convolutions by default, and for matrix products only when asked.

    **Fix.** Set `torch.backends.cuda.matmul.allow_tf32`. A script that uses `fp32_precision` gets that form, because
    torch raises when the two are mixed. The Hugging Face Trainer gets `tf32=`. Class: `precision`.

    **Assumes** that no line, run or not, chooses the precision of matrix products itself.
    """
    if preview := gpu_work.preview_of(evidence):
        products = [work for work in preview.fp32_math if not work.name.startswith(("conv", "lstm", "gru", "rnn"))]
        if not products or evidence.settings.tf32:
            return
        seen, cost = gpu_work.listed("These would run without TF32:", products), Cost()
    else:
        ms = gpu_work.math_ms(evidence, ["fp32"], ["matmul"])
        share = gpu_work.share_of_step(evidence, ms)
        if share < SMALLEST_SHARE or (evidence.probed and evidence.settings.tf32):
            return
        _require_tf32_units(evidence)
        seen, cost = [f"fp32 matrix products take {ms:.3g} ms of GPU time a step."], evidence.cost(share, is_bound=True)
    yield Problem(
        site=gpu_work.forward_site(evidence),
        title="fp32 matrix products run without TF32",
        evidence=seen,
        cost=cost,
        fix=partial(_allow, evidence),
        advice=None if evidence.probed else f"Set `{LEGACY_FLAG} = True` at the top of the script.",
        expected_gain=0.6 * (cost.share or 0),
    )


def _require_tf32_units(evidence: Evidence) -> None:
    capability = gpu_work.capability(evidence)
    if gpu_work.is_rocm(evidence) or (capability and capability < (8, 0)):
        raise NotApplicable("TF32 takes an NVIDIA GPU from Ampere on")
    if not capability and not gpu_work.math_ms(evidence, ["tf32"]):
        raise NotMeasured("the trace does not say whether its GPU has TF32")


def _allow(evidence: Evidence) -> Fix:
    change = _switch(evidence)
    return Fix(
        title="Allow TF32 in matrix products",
        effect="precision",
        edits=change.edits,
        options=change.options,
        took_effect=lambda run: bool(run.settings and run.settings.tf32),
        caveat="It does nothing on GPUs before Ampere.",
        assumes=[
            NeverSets(
                (LEGACY_FLAG, NEW_FLAG, "torch.backends.fp32_precision"), "the script chooses this precision itself"
            ),
            NeverUses(("torch.set_float32_matmul_precision",), "chooses this precision itself"),
        ],
    )


def _switch(evidence: Evidence) -> Rewrite:
    if trainer := frameworks.named(evidence, "transformers"):
        test = "transformers.utils.is_torch_tf32_available"
        return frameworks.set_on_gpu(evidence, trainer, "tf32", True, False, raises_on_cpu=True, test=test)
    if any(source.has_name("fp32_precision") for source in evidence.project.sources()):
        return Rewrite(gpu_work.set_flag(evidence, NEW_FLAG, "tf32"))
    return Rewrite(gpu_work.set_flag(evidence, LEGACY_FLAG, True))
