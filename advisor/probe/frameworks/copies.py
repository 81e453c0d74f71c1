"""Reaches a function that a preloaded framework imported by name before the probe replaced it."""

import sys
from typing import Any

IMPORTERS = ("transformers", "accelerate", "huggingface_hub")


def replace_copies(original: Any, replacement: Any, *names: str) -> None:
    for module in [module for name, module in list(sys.modules.items()) if name.startswith(IMPORTERS) and module]:
        held = vars(module)
        held.update({name: replacement for name in names if held.get(name, replacement) is original})
