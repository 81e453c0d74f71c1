"""What `advisor compare` answers."""

from .record import Record
from .report import Measurement, Speedup, Verdict


class Compared(Record):
    """AFTER against BEFORE."""

    verdict: Verdict
    speedup: Speedup | None
    measurement: Measurement | None = None
    """None for saved reports and traces, which are not run again."""
    notes: list[str] = []

    def is_slower_by(self, percent: float) -> bool:
        """Only a shown slowdown counts, so that noise does not fail a build."""
        return bool(self.verdict == "slower" and self.speedup and 1 / self.speedup.estimate > 1 + percent / 100)

    def describe(self) -> str:
        words = {
            "faster": "AFTER is faster",
            "slower": "AFTER is slower",
            "same": "They are the same, within 5%",
            "inconclusive": "Inconclusive",
        }
        each, lines = self.speedup, [words[self.verdict]]
        lines[0] += f": {each.estimate:.2f}x (95% interval {each.low:.2f}x to {each.high:.2f}x)." if each else "."
        if measured := self.measurement:
            lines.append(
                f"{measured.before_ms:.4g} ms against {measured.after_ms:.4g} ms per {measured.unit}, "
                f"in {measured.pairs} pairs of runs."
            )
        return "\n".join([*lines, *self.notes])
