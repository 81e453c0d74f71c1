"""The gate: decides whether a patched script gives the result of the whole job that the one before it gave."""

from advisor.trials.gate.gate import WHOLE_JOB, Claim, Gate
from advisor.trials.gate.runs import RUNS_AT_ONCE, Pace

__all__ = ["RUNS_AT_ONCE", "WHOLE_JOB", "Claim", "Gate", "Pace"]
