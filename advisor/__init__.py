"""Finds what slows a PyTorch script, patches it, and proves the patch. The API is loaded on first use."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = [
    "AdvisorError",
    "Change",
    "ModelProfile",
    "Result",
    "Verified",
    "analyze_trace",
    "apply",
    "check",
    "load",
    "profile",
    "undo",
    "verify",
]

if TYPE_CHECKING:
    from advisor.api import (
        AdvisorError,
        Change,
        ModelProfile,
        Result,
        Verified,
        analyze_trace,
        apply,
        check,
        load,
        profile,
        undo,
        verify,
    )


class _CheckModule(ModuleType):
    """`advisor.check` names a module as well as a function, so calling the module calls the function."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return importlib.import_module("advisor.api").check(*arguments, **options)


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'advisor' has no attribute {name!r}")
        return getattr(importlib.import_module("advisor.api"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "check" and type(value) is ModuleType:
            value.__class__ = _CheckModule
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


sys.modules[__name__].__class__ = _Package
