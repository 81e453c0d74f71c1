"""The gate: decides whether a patched script gives the result of the whole job that the one before it gave."""

from advisor.trials.gate.gate import WHOLE_JOB, Claim, Gate
from advisor.trials.gate.runs import Pace, runs_that_fit

__all__ = ["WHOLE_JOB", "Claim", "Gate", "Pace", "runs_that_fit"]
