from collections.abc import Iterator
from functools import partial

from advisor.analysis import NeverSets, NeverUses, frameworks, gpu_work
from advisor.engine import Cost, Declined, Evidence, Fix, NotApplicable, NotMeasured, Problem, rule
from advisor.patching import Rewrite

FLAG = "torch.backends.cudnn.benchmark"
SMALLEST_SHARE = 0.1
MOST_SHAPES = 4
"""Training and validation, each with a shorter last batch."""


@rule("cudnn-benchmark", "cuDNN guesses its convolution algorithms")
def cudnn_benchmark(evidence: Evidence) -> Iterator[Problem]:
    """cuDNN has several algorithms for each convolution, and picks one by rule of thumb. In benchmark mode it times
    them once for each input shape and keeps the fastest.

    **Fix.** Set `torch.backends.cudnn.benchmark`, or in Lightning `Trainer(benchmark=True)`. Class: `rounding`.

    **Assumes** that no line, run or not, sets the flag itself or asks for determinism.

    **Not proposed** where input shapes vary, since each new shape starts another search, or where the script asks
    for determinism.
    """
    if not evidence.probed:
        if not gpu_work.math_ms(evidence, kinds=["conv"]):
            raise NotApplicable("the trace has no convolutions")
        raise NotMeasured("a trace does not show whether the flag is set: run `advisor check`")
    models = [model for model in evidence.survey.models if gpu_work.CONVOLUTIONS.intersection(model.layers)]
    settings = evidence.settings
    if not models or not settings.cudnn_enabled:
        raise NotApplicable("cuDNN is switched off" if models else "no model has convolutions")
    if settings.cudnn_benchmark:
        return
    if settings.deterministic:
        raise NotApplicable("the script asks for determinism")
    for shapes in (model.input_shapes for model in models):
        if not shapes:
            raise NotMeasured("the shapes of the model's inputs were not seen")
        if len(shapes) > MOST_SHAPES or len({tuple(shape[1:]) for shape in shapes}) > 2:
            raise NotApplicable("input shapes vary, and each new one would start another search")
    if preview := gpu_work.preview_of(evidence):
        convolutions = [work for work in preview.fp32_math if work.name.startswith("conv")]
        seen, cost = gpu_work.listed("Convolutions would run with the flag off.", convolutions), Cost()
    else:
        ms = gpu_work.math_ms(evidence, kinds=["conv"])
        if (share := gpu_work.share_of_step(evidence, ms)) < SMALLEST_SHARE:
            return
        seen, cost = [f"Convolutions take {ms:.3g} ms of GPU time a step."], evidence.cost(share, is_bound=True)
    yield Problem(
        site=gpu_work.forward_site(evidence),
        title="Convolutions with stable shapes run without benchmark mode",
        evidence=[*seen, f"Input shapes: {', '.join(map(str, models[0].input_shapes))}."],
        cost=cost,
        fix=partial(_switch_on, evidence),
        expected_gain=0.15 * (cost.share or 0),
    )


def _switch_on(evidence: Evidence) -> Fix:
    trainer = frameworks.named(evidence, "lightning")
    if trainer and "benchmark" in trainer.given:
        raise Declined("the script gives the trainer `benchmark` itself")
    change = (
        frameworks.set_option(evidence, trainer, "benchmark", True)
        if trainer
        else Rewrite(gpu_work.set_flag(evidence, FLAG, True))
    )
    return Fix(
        title="Let cuDNN time its algorithms",
        effect="rounding",
        edits=change.edits,
        options=change.options,
        took_effect=lambda run: bool(run.settings and run.settings.cudnn_benchmark),
        caveat="Two runs may pick different algorithms, and so round differently.",
        start_seconds=3,
        assumes=[
            NeverSets((FLAG,), "the script sets the flag itself"),
            NeverSets(("torch.backends.cudnn.deterministic",), "the script can ask for determinism", but_to=("False",)),
            NeverUses(("torch.use_deterministic_algorithms",), "asks for the determinism that this would undo"),
        ],
    )
