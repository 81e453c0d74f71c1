"""Finds rules through the `advisor.rules` entry point, which names a rule, a module or a package."""

import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from importlib.metadata import entry_points
from types import ModuleType

from advisor.engine.evidence import Evidence
from advisor.engine.rule import Problem, Rule
from advisor.model.base import AdvisorError


def all_rules() -> dict[str, Rule]:
    found: dict[str, Rule] = {}
    for entry in entry_points(group="advisor.rules"):
        try:
            found |= {each.id: each for each in _rules_in(entry.load())}
        except Exception as error:
            found[entry.name] = _broken(entry.name, error)
    return dict(sorted(found.items()))


def choose(select: Sequence[str], ignore: Sequence[str]) -> list[Rule]:
    rules = all_rules()
    if unknown := [name for name in (*select, *ignore) if name not in rules]:
        raise AdvisorError(f"There is no rule `{unknown[0]}`. `advisor explain` lists them.")
    return [each for name, each in rules.items() if (name in select or not select) and name not in ignore]


def _rules_in(target: object) -> Iterator[Rule]:
    if isinstance(target, Rule):
        yield target
    elif isinstance(target, ModuleType):
        yield from (value for value in vars(target).values() if isinstance(value, Rule))
        for module in pkgutil.iter_modules(getattr(target, "__path__", [])):
            if not module.name.startswith("_"):
                yield from _rules_in(importlib.import_module(f"{target.__name__}.{module.name}"))


def _broken(name: str, error: Exception) -> Rule:
    """A plug-in that does not load shows as an error in the report, and the other rules go on."""

    def fail(evidence: Evidence) -> list[Problem]:
        raise error

    return Rule(name, f"Plug-in {name}", f"It could not be loaded: {error}", fail)
