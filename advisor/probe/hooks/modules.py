"""Times the modules of some models, and marks each call in the profiler's trace."""

from time import perf_counter
from typing import Any

from ...model.profile import ModuleTime
from .work import tensors_in

MOST_MODULES = 2000


class ModuleTimer:
    def __init__(self, torch: Any, names: dict[int, str]) -> None:
        """`names` are by `id`. Calls count only while `active` is set."""
        self.torch, self.names, self.active = torch, names, False
        self._modules: dict[str, dict[str, Any]] = {}
        self._open: list[tuple[Any, float, Any]] = []
        self._hooks = [
            torch.nn.modules.module.register_module_forward_pre_hook(self._enter),
            torch.nn.modules.module.register_module_forward_hook(self._leave, always_call=True),
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def per_step(self, steps: int) -> list[ModuleTime]:
        costliest = sorted(self._modules.values(), key=lambda module: -module["forward_ms"])[:MOST_MODULES]
        return [
            ModuleTime(**module | {key: module[key] / steps for key in ("calls", "forward_ms")}) for module in costliest
        ]

    def _is_watched(self, module: Any) -> bool:
        return not self.torch.compiler.is_compiling() and self.active and id(module) in self.names

    def _enter(self, module: Any, inputs: Any) -> None:
        if self._is_watched(module):
            marked = self.torch.autograd.profiler.record_function(f"advisor.module {self.names[id(module)]}")
            self._open.append((marked.__enter__(), perf_counter(), inputs))

    def _leave(self, module: Any, inputs: Any, output: Any) -> None:
        if not self._is_watched(module) or not self._open:
            return
        marked, started, inputs = self._open.pop()
        seconds = perf_counter() - started
        marked.__exit__(None, None, None)
        name = self.names[id(module)]
        if name not in self._modules:
            self._modules[name] = {
                "name": name,
                "type": type(module).__name__,
                "parameters": sum(parameter.numel() for parameter in module.parameters()),
                "input_shape": _shape(inputs),
                "output_shape": _shape(output),
                "calls": 0,
                "forward_ms": 0.0,
            }
        self._modules[name]["calls"] += 1
        self._modules[name]["forward_ms"] += 1000 * seconds


def _shape(value: Any) -> list[int] | None:
    return next((list(tensor.shape) for tensor in tensors_in(value) if not tensor.is_nested), None)
