"""Finds rules through the `advisor.rules` entry point, which names a rule, a module or a package."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import entry_points
from types import ModuleType

from advisor.engine.evidence import Evidence
from advisor.engine.rule import Problem, Rule
from advisor.model.base import AdvisorError

BUILT_IN = "advisor_rules"


def all_rules() -> dict[str, Rule]:
    """A plug-in that does not load, or that takes an id, shows as an error in the report. The other rules go on."""
    found: dict[str, Rule] = {}
    for entry in sorted(entry_points(group="advisor.rules"), key=lambda entry: (entry.module != BUILT_IN, entry.name)):
        for each in _rules_in(entry.name, entry.load):
            if found.get(each.id, each) is not each:
                taken = ValueError(f"another rule has the id `{each.id}`, so this one needs another")
                each = _broken(f"{entry.name}:{each.id}", taken)
            found[each.id] = each
    return dict(sorted(found.items()))


def choose(select: Sequence[str], ignore: Sequence[str]) -> list[Rule]:
    rules = all_rules()
    if unknown := [name for name in (*select, *ignore) if name not in rules]:
        raise AdvisorError(f"There is no rule `{unknown[0]}`. `advisor explain` lists them.")
    return [each for name, each in rules.items() if (name in select or not select) and name not in ignore]


def _rules_in(name: str, load: Callable[[], object]) -> Iterator[Rule]:
    try:
        target = load()
    except (Exception, SystemExit) as error:
        target = _broken(name, error)
    if isinstance(target, Rule):
        yield target
    elif isinstance(target, ModuleType):
        yield from (value for value in list(vars(target).values()) if isinstance(value, Rule))
        for module in pkgutil.iter_modules(getattr(target, "__path__", [])):
            if not module.name.startswith("_"):
                inner = partial(importlib.import_module, f"{target.__name__}.{module.name}")
                yield from _rules_in(f"{name}.{module.name}", inner)
    else:
        yield _broken(name, TypeError("its entry point names no rule, module or package"))


def _broken(name: str, error: BaseException) -> Rule:
    def fail(evidence: Evidence) -> list[Problem]:
        raise error

    return Rule(name, f"Plug-in {name}", f"It could not be loaded: {error}", fail)
