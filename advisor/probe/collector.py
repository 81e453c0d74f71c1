"""The collector API. Built-in collectors and those of plug-ins use the same names."""

import os
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from ..model.base import Site
from . import faults
from .hooks.imports import when_imported, wrap
from .hooks.sites import Sites
from .hooks.work import Event, Work

__all__ = ["Collector", "Event", "Site"]

R = TypeVar("R", covariant=True)
C = TypeVar("C", bound="Collector[Any]")


class Collector(Generic[R]):
    """Gathers one kind of evidence in the script's process, and returns it as a record of type `R`.

    An error in any of its methods is noted for the report, and never reaches the script.
    """

    name: ClassVar[str]
    """What rules ask for."""
    fills: ClassVar[tuple[str, ...]] = ()
    """The fields of the recording that a built-in one is the source of, where they are not its name."""

    def __init__(self, run: "CollectingRun") -> None:
        self.run = run
        self.error: str | None = None

    def start(self) -> None:
        """Before the script's first line."""

    def torch_imported(self, torch: Any) -> None:
        pass

    def begin_step(self) -> None:
        pass

    def end_step(self) -> None:
        pass

    def before(self, event: Event) -> None:
        """A batch is about to be fetched, a model called, a backward pass run or an update made."""

    def after(self, event: Event) -> None:
        pass

    def result(self) -> R:
        """It may be asked for more than once."""
        raise NotImplementedError

    @property
    def in_step(self) -> bool:
        return self.run.in_step

    def stack(self) -> list[Site]:
        """Where the user's code is now, innermost first."""
        return self.run.sites.stack()

    def watch(self, owner: Any, function: str, note: Callable[..., None]) -> None:
        """After each call of `owner.function`, call `note` with the same arguments."""

        @wrap(owner, function)
        def _(original: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.safely(partial(note, *args, **kwargs))
            return result

    def when_imported(self, module: str, install: Callable[[Any], None]) -> None:
        when_imported(module, partial(self.safely, install))

    def safely(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """For a callback of the collector's own. None if it raises."""
        try:
            return call(*arguments)
        except (Exception, SystemExit) as error:
            if not self.error:
                self.error = describe(self.name, error, self.result.__code__.co_filename)
                faults.noted.append(self.error)
            return None


class CollectingRun:
    """The collectors of one run, and what they share."""

    def __init__(self, sites: Sites, work: Work) -> None:
        self.sites, self.work = sites, work
        self.in_step = self.is_timed = False
        self.collectors: dict[type, Collector[Any]] = {}

    def use(self, kind: type[C]) -> C:
        """The run's one collector of this kind. One that is used earlier hears of each event earlier."""
        if kind not in self.collectors:
            collector = kind(self)
            collector.safely(collector.start)
            self.collectors[kind] = collector
            collector.when_imported("torch", collector.torch_imported)
            for listeners, name in ((self.work.before, "before"), (self.work.after, "after")):
                if getattr(kind, name) is not getattr(Collector, name):
                    listeners.append(partial(collector.safely, getattr(collector, name)))
        return self.collectors[kind]  # type: ignore[return-value]

    def begin_step(self) -> None:
        for collector in self.collectors.values():
            collector.safely(collector.begin_step)

    def end_step(self) -> None:
        for collector in self.collectors.values():
            collector.safely(collector.end_step)


def describe(name: str, error: BaseException, file: str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    place = next((frame for frame in reversed(frames) if frame.filename == file), frames[-1])
    where = f"{os.path.basename(place.filename)}:{place.lineno}"
    return f"the collector `{name}` raised {type(error).__name__} at {where}: {error}"[:300]
