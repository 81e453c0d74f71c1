"""Finds what slows a PyTorch script, patches it, and proves the patch. The API is loaded on first use."""

import importlib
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
    "resume",
    "undo",
    "verify",
]

if TYPE_CHECKING:
    from advisor.api import Result, analyze_trace, apply, check, load, profile, resume, undo, verify
    from advisor.model.base import AdvisorError
    from advisor.model.profile import ModelProfile
    from advisor.model.report import Verified
    from advisor.patching.apply import Change


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'advisor' has no attribute {name!r}")
    return getattr(importlib.import_module("advisor.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
