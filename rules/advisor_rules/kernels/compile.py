import re
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from textwrap import indent

from advisor.analysis import Assumption, DifferentiatedOnce, NeverUses, Unhooked, after, gpu_work
from advisor.analysis.models import home_of, set_up, things_of
from advisor.engine import Declined, Edit, Evidence, Fix, NotApplicable, NotMeasured, Problem, rule
from advisor.model.recording import Model
from advisor.patching import Statement, edits

COMPILE_SECONDS, CACHED_SECONDS = 30, 4
"""Usual times to compile a small model, and to load it again. They only plan the trial, which measures them."""
OLDEST_GPU = (7, 0)
SMALLEST_SHARE = 0.25
LIKELY_SAVING = 0.4
"""Of the time in fusable operators, or spent waiting for launches."""
MOST_SHAPES = 3
FUSABLE = re.compile(
    r"aten::_?(add|sub|mul|div|neg|pow|exp|log|r?sqrt|tanh|sigmoid|erf|(leaky_)?relu|clamp(_min)?|threshold|gelu|silu"
    r"|where|masked_fill|sum|mean|copy|cat|(log_)?softmax|(native|cudnn)_(layer|batch)_norm)"
    r"(_|_backward|_backward_data)?"
)
EXPORTS = ("torch.jit.script", "torch.jit.trace", "torch.onnx.export", "torch.export.export")
NEEDED = ("shutil.which", "sys.platform")


@rule("compile", "Many small operators could be compiled into a few")
def compile_model(evidence: Evidence) -> Iterator[Problem]:
    """Each small operator is a trip through Python and a pass over memory, and on a GPU a launch that the device may
    have to wait for. `torch.compile` joins them into a few kernels, at the price of compiling at each start.

    **Fix.** `model.compile(dynamic=False)`, which works in place and so keeps checkpoint keys. It is skipped except on
    Linux with `g++`. Class: `rounding`, or `random-stream` for a model that draws random numbers. The trial measures
    the time to compile with an empty cache, and counts it against the job's length.

    **Assumes** that no line, run or not, differentiates twice, exports the model or hooks it once training has begun.
    The call goes where it runs once, and is skipped for a model that is `None`.

    **Not proposed** where the job is too short to pay that time back, where input shapes keep changing, for recurrent
    layers, with double backward, and on GPUs before Volta. **Refused** where the job's length is not known, and where
    the script exports the model or has its own switch for compiling.
    """
    gpu = evidence.trace.gpu
    if gpu and gpu.compiled:
        return
    share, fact = _time_to_save(evidence)
    if share < SMALLEST_SHARE:
        return
    if not evidence.probed:
        advice = 'Try `model.compile()`, with `mode="reduce-overhead"` if shapes are fixed.'
        yield Problem(
            None,
            "The host cannot launch kernels fast enough",
            [fact],
            evidence.cost(share, is_bound=True),
            advice=advice,
        )
        return
    models = _compilable(evidence)
    break_even = COMPILE_SECONDS / (LIKELY_SAVING * share * evidence.plan.step_seconds)
    job_steps = evidence.plan.job_steps
    if job_steps and job_steps < 2 * break_even:
        raise NotApplicable(f"the job's {job_steps:,} steps are too few to pay back the time to compile")
    if gpu and (gpu_work.capability(evidence) or OLDEST_GPU) < OLDEST_GPU:
        raise NotApplicable("torch cannot compile for a GPU before Volta")
    if sys.platform != "linux" or not shutil.which("g++"):
        raise NotMeasured("compiling is tried only on Linux, with `g++` on PATH")
    length = f"The job has {job_steps:,}." if job_steps else "The job's length is not known."
    yield Problem(
        site=models[0].names[-1].site,
        title=f"`{models[0].name}` is not compiled",
        evidence=[
            fact,
            f"By a rough estimate, not a measurement, compiling pays after {break_even:,.0f} steps. {length}",
        ],
        cost=evidence.cost(share, is_bound=True),
        fix=partial(_compile, evidence, models, job_steps),
        expected_gain=0.01,  # last, since its trial is dear and other fixes take away part of its gain
    )


def _time_to_save(evidence: Evidence) -> tuple[float, str]:
    """As a share of a step, and in words."""
    gpu, found = evidence.trace.gpu, []
    if gpu:
        share = gpu_work.launch_bound_share(evidence)
        found.append(
            (share, f"The GPU waits for the next of {gpu.kernel_launches:,.0f} launches for {share:.0%} of a step.")
        )
    if evidence.probed:
        passes = evidence.phase_share("forward") + evidence.phase_share("backward")
        computing = gpu_work.share_of_step(evidence, gpu.compute_ms) if gpu else passes
        share = computing * sum(op.share for op in evidence.operators if FUSABLE.fullmatch(op.name))
        found.append((share, f"Elementwise operators and reductions take about {share:.0%} of a step."))
    if not found:
        raise NotMeasured("a trace without GPU events does not show what compiling would save")
    return max(found)


def _compilable(evidence: Evidence) -> list[Model]:
    survey = evidence.survey
    in_steps = [survey.models[index] for index in sorted({each.model for each in survey.forwards if each.in_step})]
    if any(model.compiled for model in survey.models):
        raise NotApplicable("the script compiles its model already")
    if any(backward.create_graph for backward in survey.backwards):
        raise NotApplicable("compiled code does not support double backward")
    if any(len(model.input_shapes) > MOST_SHAPES for model in in_steps):
        raise NotApplicable("input shapes keep changing, and each change may compile again")
    # `Module.compile` does not trace a `forward` that is torch's own.
    models = [m for m in in_steps if m.names and not m.type.startswith("torch.") and gpu_work.RNNS.isdisjoint(m.layers)]
    if not models:
        raise NotApplicable("no model of the script's own class, without recurrent layers, is called in a step")
    return models


def _compile(evidence: Evidence, models: list[Model], job_steps: int | None) -> Fix:
    if own := evidence.program.mentions("torch.compile"):
        raise Declined(f"the script has its own switch for it, at {own[0].site}")
    if not job_steps:
        raise Declined("the job's length is not known, so compiling might cost more than it saves")
    places: dict[tuple[str, Statement], list[str]] = {}
    assumes: list[Assumption] = [
        NeverUses(EXPORTS, "may export the model, and compiling in place can break that"),
        DifferentiatedOnce("compiled code does not support"),
    ]
    for model in models:
        home = home_of(evidence, model)
        if home.source.loops_around(home.first_use):
            raise Declined(f"`{home.name}` is replaced inside the loop around {home.source.site(home.first_use)}")
        # Left to itself, torch replaces the code that was timed with a general one at the second shape.
        call = set_up(evidence, home, f"{home.name}.compile(dynamic=False)")
        places.setdefault((home.source.file, home.first_use), []).append(call)
        # Compiled code does not notice a hook that is added later.
        later = after(evidence.program, [each.site for each in model.names])
        assumes.append(Unhooked(home.name, things_of(evidence, model), later))
    changes: list[Edit] = []
    for (file, loop), lines in places.items():
        source = evidence.project.source(file)
        (which, for_which), (system, for_system) = (edits.reference(source, each) for each in NEEDED)
        calls = indent("".join(f"\n{line}" for line in lines), "    ")
        test = f"{system} == {source.quoted('linux')} and {which}({source.quoted('g++')})"
        code = f"if {test}:  # compiling needs a C++ compiler{calls}\n"
        changes += [*for_which, *for_system, *edits.insert_before(source, loop, code)]
    draws = any(op.name.startswith(("dropout", "rand", "bernoulli", "normal")) for op in evidence.survey.operations)
    draws |= any("Dropout" in layer for model in models for layer in model.layers)
    return Fix(
        title="Compile the model in place",
        effect="random-stream" if draws else "rounding",
        edits=changes,
        took_effect=lambda run: any(model.compiled for model in run.models),
        assumes=assumes,
        start_seconds=CACHED_SECONDS,
        compile_seconds=COMPILE_SECONDS,
        caveat="The start-up time is for an empty cache, and later starts are quicker. A shape that the trial did not "
        "meet, such as a long epoch's shorter last batch, is compiled once more.",
    )
