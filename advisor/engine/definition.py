"""What a rule is, and what it returns."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from advisor.analysis import Assumption
from advisor.analysis.evidence import Evidence
from advisor.analysis.memory import Relief
from advisor.model.base import Edit, Effect, Site
from advisor.model.recording import Observed
from advisor.model.report import Cost


@dataclass(frozen=True)
class Fix:
    title: str
    effect: Effect
    """The most that it may move the result. The gate rejects a fix that moves it further."""
    edits: list[Edit]
    options: dict[str, str] = field(default_factory=dict)
    """Options of the script to change on the command line."""
    took_effect: Callable[[Observed], bool] | None = None
    """Looks at a run of the patched script. Without it, the gate only checks that the new lines ran."""
    caveat: str | None = None
    frees_memory: bool = False
    """Worth keeping at equal speed, provided that `took_effect` shows the leak gone."""
    touches_output: bool = False
    """It changes how figures are worked out, perhaps in validation, so its race times whole epochs."""
    changes_batches: bool = False
    """An epoch gets another number of steps, so only whole epochs can be compared."""
    workers: int = 0
    """Loader workers after the fix. Timing must cover whole rounds of them."""
    start_seconds: float = 0
    """What it is expected to add to each start, for planning the budget."""
    steadies_timing: bool = False
    """Tried first, because later trials are then measured more finely."""
    replaces: tuple[str, ...] = ()
    """Rules whose fixes are pointless or unsafe together with this one."""
    unmeasurable: str | None = None
    """Why this machine cannot try it. It is then shown, and not recommended."""
    compile_seconds: float = 0
    """What it is expected to add to the first start alone, which fills torch's cache of compiled code."""
    precautions: list[Edit] = field(default_factory=list)
    """Those of `edits` with lines meant for other runs, such as a guard's fallback. Every other new line must run."""
    assumes: list[Assumption] = field(default_factory=list)
    """What it takes as fixed for the whole job. If any line of the project may break one, the fix is declined."""
    relief: Relief | None = None
    """For a fix that helps a job to fit under a memory limit."""


@dataclass(frozen=True)
class Problem:
    site: Site | None
    title: str
    evidence: list[str]
    cost: Cost
    fix: Callable[[], Fix | Sequence[Fix]] | None = None
    """Writes the patch, or raises `Declined`. Several fixes are alternatives, likeliest first, and the best is kept."""
    advice: str | None = None
    expected_gain: float | None = None
    """The share of time that the fix might save, which orders the trials. By default, the cost's share."""
    is_last_resort: bool = False
    """It is reported only if no other finding speaks of its line."""


@dataclass(frozen=True)
class Rule:
    id: str
    title: str
    documentation: str
    inspect: Callable[[Evidence], Iterable[Problem]]
    needs: tuple[str, ...] = ()
    """The names of collectors. One of a plug-in's runs only if a rule names it."""

    @property
    def why(self) -> str:
        return " ".join(self.documentation.partition("\n\n")[0].split())


def error_text(error: BaseException) -> str:
    """An error in a rule's code, with its place."""
    frames = (frame for frame in reversed(traceback.extract_tb(error.__traceback__)) if frame.filename[:1] != "<")
    place = next((f" (at {Path(frame.filename).name}:{frame.lineno})" for frame in frames), "")
    return f"{type(error).__name__}: {error}{place}"


def rule(id: str, title: str, needs: Sequence[str] = ()) -> Callable[[Callable[[Evidence], Iterable[Problem]]], Rule]:
    """Make a rule of a function. Its docstring is the rule's page, and opens with why the fault costs."""
    return lambda function: Rule(id, title, inspect.getdoc(function) or "", function, tuple(needs))
