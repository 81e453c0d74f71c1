"""What a fix takes as fixed for the whole job."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from advisor.analysis.flow.program import Program
from advisor.patching.source import Declined


class Assumption(ABC):
    @abstractmethod
    def breaches(self, program: Program) -> Iterator[str]:
        """A sentence for each place that may break it, which names the line."""

    def breach(self, program: Program) -> str | None:
        return next(self.breaches(program), None)

    def holds(self, program: Program) -> bool:
        return self.breach(program) is None


def require(program: Program, assumptions: Iterable[Assumption]) -> None:
    for assumption in assumptions:
        if reason := assumption.breach(program):
            raise Declined(reason)
