from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from advisor.engine import Evidence, Fix, NotApplicable, NotMeasured, Problem, rule
from advisor.patching import edits

FEWEST_FAULTS_A_SECOND = 8000
FEWEST_FAULTS_A_STEP = 64
SMALLEST_SHARE = 0.02

PATCH = """# Keep freed memory for reuse: glibc would hand it back, and fault it in again on the next step.
if {platform}.libc_ver()[0] == {glibc}:
    {ctypes}.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    {ctypes}.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
    {ctypes}.CDLL(None).mallopt(1, 0)  # M_MXFAST, or scraps between freed blocks keep them from being reused"""


@rule("allocator-churn", "Memory is returned to the system and fetched again on every step")
def allocator_churn(evidence: Evidence) -> Iterator[Problem]:
    """glibc hands large freed blocks straight back to the kernel. A training step frees and allocates the same
    tensors over and over, so each step pays for fresh, zeroed pages.

    **Fix.** Three `mallopt` calls that keep freed memory in the process, behind a check for glibc. The process then
    holds on to its peak, and the report shows by how much that grew. Class: `exact`.

    **Assumes** nothing of the script. The patch itself tests for glibc.
    """
    if not (evidence.environment.platform or "").startswith("Linux") or not evidence.on_cpu:
        raise NotApplicable("it concerns models on the CPU, on Linux")
    if any(source.has_name("mallopt") for source in evidence.project.sources()):
        return
    steps = [(a, b) for a, b in pairwise(evidence.plan.steady) if b.index == a.index + 1]
    if not steps:
        raise NotMeasured("too few steps ran one after another")
    seconds = sum(b.seconds for _, b in steps)
    faults = sum(b.faults - a.faults for a, b in steps)
    share = min(1.0, sum(b.system_seconds - a.system_seconds for a, b in steps) / seconds)
    if faults >= max(FEWEST_FAULTS_A_SECOND * seconds, FEWEST_FAULTS_A_STEP * len(steps)) and share >= SMALLEST_SHARE:
        yield Problem(
            site=evidence.step_site,
            title="Each step faults its memory in again",
            evidence=[f"A step causes {faults // len(steps):,} page faults, and spends {share:.0%} in the kernel."],
            cost=evidence.cost(share),
            fix=partial(_fix, evidence, share),
        )


def _fix(evidence: Evidence, share: float) -> Fix:
    source = evidence.entry
    (ctypes, first), (platform, second) = edits.reference(source, "ctypes"), edits.reference(source, "platform")
    code = PATCH.format(ctypes=ctypes, platform=platform, glibc=source.quoted("glibc"))
    return Fix(
        title="Keep freed memory in the process",
        effect="exact",
        edits=[*first, *second, *edits.after_imports(source, code)],
        caveat="The process keeps its peak memory until it ends.",
        steadies_timing=share > 0.1,
    )
