"""What the script's checkpoints hold: the names, shapes and types of their tensors."""

from typing import Any

from ..collector import Collector
from ..frameworks.copies import replace_copies

MOST_CHECKPOINTS = 8


class Checkpoints(Collector[list[list[str]]]):
    name = "checkpoints"

    def start(self) -> None:
        self._layouts: list[list[str]] = []
        self.when_imported("safetensors.torch", self._watch_safetensors)

    def torch_imported(self, torch: Any) -> None:
        self.watch(torch, "save", self._note)

    def result(self) -> list[list[str]]:
        return self._layouts

    def _watch_safetensors(self, module: Any) -> None:
        original = module.save_file
        self.watch(module, "save_file", self._note)
        replace_copies(original, module.save_file, "safe_save_file")

    def _note(self, *args: Any, **kwargs: Any) -> None:
        if len(self._layouts) < MOST_CHECKPOINTS:
            self._layouts.append(layout_of(args[0] if args else kwargs.get("obj", kwargs.get("tensors")), ""))


def layout_of(value: Any, prefix: str, depth: int = 4) -> list[str]:
    if hasattr(type(value), "state_dict") and hasattr(type(value), "forward"):
        return [f"{prefix}{type(value).__name__}", *layout_of(value.state_dict(), prefix, depth)]
    if hasattr(type(value), "grad_fn"):
        return [f"{prefix} {list(value.shape)} {value.dtype}"]
    if not isinstance(value, dict) or not depth:
        return []
    return [line for key, inner in value.items() for line in layout_of(inner, f"{prefix}/{key}", depth - 1)]
