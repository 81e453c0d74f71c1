"""`report.json`. Every number is measured, and None means that it was not."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from .base import Edit, Effect, Site
from .memory import Fit
from .profile import Phases, Profile
from .record import Record

SCHEMA_VERSION = 1

Verdict = Literal["faster", "slower", "same", "inconclusive"]
Sameness = Literal["same", "different", "unproved"]
RuleState = Literal["finding", "passed", "not applicable", "not measured", "error"]
TrialState = Literal["kept", "optional", "rejected", "inconclusive", "not measured", "out of budget"]


class Speedup(Record):
    """Time before over time after, with its confidence interval of at least 95%."""

    estimate: float
    low: float
    high: float


class Measurement(Record):
    verdict: Verdict
    speedup: Speedup | None
    """None where a single pair of runs gave no interval. The two times still stand."""
    pairs: int
    unit: Literal["epoch", "step"]
    """What the times are for: a steady epoch with its validation, or a steady step."""
    before_ms: float
    after_ms: float
    before_memory_bytes: int
    after_memory_bytes: int
    before_gpu_memory_bytes: int | None = None
    after_gpu_memory_bytes: int | None = None
    one_off_seconds: float
    """What start-up and warm-up take longer than before."""


class GateCheck(Record):
    name: str
    passed: bool
    detail: str


class Difference(Record):
    """The first place at which two versions part."""

    what: str
    epoch: int | None = None
    step: int | None = None
    """Both count from 1, and the step counts within its epoch. None before the first update."""
    is_after_step: bool = False
    """It lies between that step and the next, as validation does."""
    tensor: str | None = None
    saved_file: str | None = None
    changed_lines: list[Site] = []
    """Those that ran last before it, the latest last."""


class Lines(Record):
    file: str
    line: int
    count: int
    cell: int | None = None


class Coverage(Record):
    """What a proof rests on."""

    updates: int
    """Those compared in lock step."""
    is_whole: bool
    """Whether no step was skipped."""
    epochs: int | None
    epochs_visited: int | None
    reached_end: bool
    is_endless: bool
    """The training loop has no end that could be foreseen, so it was left after its last condition flipped."""
    printed_lines: int
    files: list[str]
    unread_files: list[str]
    """Written in a format whose contents could not be compared."""
    never_ran: list[Lines]
    """Of the patched version, changed or not."""


class GateResult(Record):
    passed: bool
    effect: Effect
    """The strictest class that the fix met, or the one it claimed and missed."""
    checks: list[GateCheck]
    losses_before: list[float | None] = []
    losses_after: list[float | None] = []
    """For the updates that were compared, None where it was not finite."""
    verdict: Sameness | None = None
    """None for a fix that changes what is learned, which is only run."""
    first_difference: Difference | None = None
    not_run: list[Site] = []
    """Changed lines that no run reached. A removed line has its number in the original."""
    coverage: Coverage | None = None
    shared_by: list[str] = []
    """Where several fixes were checked as one patch, the rule of each. It then says nothing of one of them alone."""


class Verified(Record):
    """What `verify` found. `advisor verify --json` prints the same fields."""

    verdict: Sameness
    effect: Effect | None
    """The strictest class that holds. None unless the verdict is `same`."""
    first_difference: Difference | None
    not_run: list[Site]
    reasons: list[str]
    speedup: Speedup | None
    measurement: Measurement | None
    coverage: Coverage | None
    report: Path
    """The report's folder."""


class Verification(Record):
    """What `advisor verify` found."""

    change: str
    diff: str
    gate: GateResult
    measurement: Measurement | None = None

    def answer(self, folder: Path) -> Verified:
        gate = self.gate
        return Verified(
            verdict=gate.verdict or "unproved",
            effect=gate.effect if gate.passed else None,
            first_difference=gate.first_difference,
            not_run=gate.not_run,
            reasons=[check.detail for check in gate.checks if not check.passed],
            speedup=self.measurement.speedup if self.measurement else None,
            measurement=self.measurement,
            coverage=gate.coverage,
            report=folder,
        )


class Trial(Record):
    """One candidate fix, measured on top of the fixes kept before it."""

    rule: str
    finding: int
    """Index into `Report.findings`."""
    title: str
    effect: Effect
    state: TrialState
    reason: str
    caveat: str | None = None
    diff: str
    edits: list[Edit]
    options: dict[str, str] = {}
    """Command-line options of the script that the fix changes, with their new values."""
    measurement: Measurement | None = None
    gate: GateResult | None = None
    seconds: float = 0
    budget_needed: float | None = None
    """For `out of budget`: the `--budget` at which it would have been tried."""

    @property
    def is_safe_but_untimed(self) -> bool:
        """It passed the gate, and no gain was confirmed for it."""
        return self.state in ("inconclusive", "out of budget") and bool(self.gate and self.gate.passed)


class Cost(Record):
    share: float | None = None
    """Of a step's time."""
    ms_per_step: float | None = None
    epoch_share: float | None = None
    """Where it also arises between steps."""
    job_share: float | None = None
    """Of the whole job, where it arises in the set-up."""
    bytes: int | None = None
    is_bound: bool = False
    """The most that a fix could win back, as opposed to time spent."""


class Finding(Record):
    rule: str
    file: str | None
    line: int | None
    """File and line are None only for a trace that was recorded without stacks."""
    cell: int | None = None
    """In a notebook: the cell, from 1 and counting Markdown cells too. `line` and `excerpt` then count within it."""
    title: str
    evidence: list[str]
    cost: Cost
    excerpt: list[tuple[int, str]] = []
    advice: str | None = None
    declined: str | None = None
    """Why no patch was written."""
    is_cured: bool = False
    """Whether the patch for another finding was seen to end this one too."""


class RuleOutcome(Record):
    rule: str
    title: str
    why: str
    """Why this kind of fault costs, in plain words."""
    state: RuleState
    reason: str | None = None


class Recommendation(Record):
    """The kept trials as one patch, confirmed against the original on new runs."""

    rules: list[str]
    gain: Literal["speed", "memory"]
    """`memory`: a leak is freed or the job is made to fit, and no speed-up is claimed."""
    effect: Effect
    speedup: Speedup
    measurement: Measurement
    diff: str
    command: list[str] | None = None
    """The command to run from now on, where a fix changes an option given on it."""
    phases_after: Phases | None = None
    job_seconds_before: float | None = None
    job_seconds_after: float | None = None
    """The measured times multiplied by the job's length, where that is known. The ledger adds set-up and the rest."""


class OptionalFix(Record):
    """An opt-in fix. Its figures are for the fix together with the recommended patch."""

    rule: str
    trial: int
    """Index into `Report.trials`."""
    reason: str
    speedup: Speedup | None
    """None where the original crashes, so that there is nothing to compare with."""
    measurement: Measurement | None = None


class Summary(Record):
    steps: int | None
    step_ms: float | None
    loader_wait_share: float | None
    gpu_busy_share: float | None
    peak_memory_bytes: int | None
    peak_gpu_memory_bytes: int | None = None
    step_kind: Literal["optimizer", "manual update", "inference"] | None = None
    steps_per_epoch: int | None = None
    epochs: int | None = None
    step_samples_ms: list[float] = []


class Environment(Record):
    python: str | None = None
    torch: str | None = None
    platform: str | None = None
    cpu: str | None = None
    cores: int | None = None
    memory_bytes: int | None = None
    shared_memory_bytes: int | None = None
    gpu: str | None = None
    isolation: Literal["overlay", "landlock", "mirror"] | None = None


class HeldBack(Record):
    """Something that the script tried to send, and that did not leave the run."""

    host: str
    request: str
    times: int
    """Over all runs."""


class Report(Record):
    schema_version: Literal[1] = 1
    kind: Literal["check", "trace", "verify"] = "check"
    advisor_version: str
    created: datetime
    seconds: float
    root: str | None = None
    """The folder that file names are relative to."""
    command: list[str]
    """The script with its arguments, secrets masked, or the trace files."""
    environment: Environment
    summary: Summary
    profile: Profile = Profile()
    findings: list[Finding] = []
    rules: list[RuleOutcome] = []
    deselected: list[str] = []
    """The rules that `--select` or `--ignore` left out."""
    trials: list[Trial] = []
    """Those that were kept come first, each measured on top of the ones before it."""
    recommended: Recommendation | None = None
    optional: list[OptionalFix] = []
    fit: Fit | None = None
    """With `--memory`, or where the script ran out of memory."""
    verification: Verification | None = None
    crash: str | None = None
    """The traceback of an original that crashes for a reason which a finding explains."""
    interrupted: bool = False
    can_resume: bool = False
    """Fixes are still to be tried or confirmed, and `advisor check --resume` goes on with them."""
    preview: bool = False
    """The script asks for a GPU and ran on the CPU, so no fix was tried."""
    notes: list[str] = []
    held_back: list[HeldBack] = []
    trace_file: str | None = None
    """The Chrome trace, relative to the report's folder."""
    source_digests: dict[str, str] = {}
    """SHA-256 of each file that the proof rests on. For a notebook, of its code alone."""
