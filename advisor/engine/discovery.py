"""Finds rules and collectors through the `advisor.rules` entry point, which names a rule, a module or a package."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any, TypeGuard

from advisor.analysis.evidence import Evidence
from advisor.engine.definition import Problem, Rule
from advisor.model.base import AdvisorError
from advisor.model.recording import Survey
from advisor.probe.collector import Collector

BUILT_IN = "advisor_rules"


Offer = Rule | type[Collector[Any]]


def all_rules() -> dict[str, Rule]:
    """A plug-in that does not load, or that takes an id, shows as an error in the report. The other rules go on."""
    found: dict[str, Rule] = {}
    for plug_in, each in _offers():
        if isinstance(each, Rule):
            if found.get(each.id, each) is not each:
                taken = ValueError(f"another rule has the id `{each.id}`, so this one needs another")
                each = _broken(f"{plug_in}:{each.id}", taken)
            found[each.id] = each
    return dict(sorted(found.items()))


def collectors_for(rules: Sequence[Rule]) -> dict[str, type[Collector[Any]]]:
    """Those of plug-ins that the rules name. The built-in ones always run."""
    needed = {name for each in rules for name in each.needs} - Survey.model_fields.keys()
    return {each.name: each for _, each in _offers() if not isinstance(each, Rule) and each.name in needed}


def choose(select: Sequence[str], ignore: Sequence[str]) -> list[Rule]:
    rules = all_rules()
    if unknown := [name for name in (*select, *ignore) if name not in rules]:
        raise AdvisorError(f"There is no rule `{unknown[0]}`. `advisor explain` lists them.")
    return [each for name, each in rules.items() if (name in select or not select) and name not in ignore]


def _offers() -> Iterator[tuple[str, Offer]]:
    for entry in sorted(entry_points(group="advisor.rules"), key=lambda entry: (entry.module != BUILT_IN, entry.name)):
        yield from ((entry.name, each) for each in _offers_in(entry.name, entry.load))


def _is_an_offer(value: object) -> TypeGuard[Offer]:
    return isinstance(value, Rule) or (
        isinstance(value, type) and issubclass(value, Collector) and hasattr(value, "name")
    )


def _offers_in(name: str, load: Callable[[], object]) -> Iterator[Offer]:
    try:
        target = load()
    except (Exception, SystemExit) as error:
        target = _broken(name, error)
    if _is_an_offer(target):
        yield target
    elif isinstance(target, ModuleType):
        yield from (value for value in list(vars(target).values()) if _is_an_offer(value))
        for module in pkgutil.iter_modules(getattr(target, "__path__", [])):
            if not module.name.startswith("_"):
                inner = partial(importlib.import_module, f"{target.__name__}.{module.name}")
                yield from _offers_in(f"{name}.{module.name}", inner)
    else:
        yield _broken(name, TypeError("its entry point names no rule, module or package"))


def _broken(name: str, error: BaseException) -> Rule:
    def fail(evidence: Evidence) -> list[Problem]:
        raise error

    return Rule(name, f"Plug-in {name}", f"It could not be loaded: {error}", fail)
