"""Marks each call of some models' modules in the profiler's trace, and notes its shapes."""

from typing import Any

from ...model.profile import CalledModule
from .work import tensors_in


class ModuleMarks:
    def __init__(self, torch: Any, names: dict[int, str]) -> None:
        """`names` are by `id`. Calls count only while `active` is set."""
        self.torch, self.names, self.active = torch, names, False
        self._modules: dict[str, dict[str, Any]] = {}
        self._open: list[tuple[Any, Any, Any]] = []
        self._outermost: Any = None
        self.calls = 0
        self._hooks = [
            torch.nn.modules.module.register_module_forward_pre_hook(self._before),
            torch.nn.modules.module.register_module_forward_hook(self._after, always_call=True),
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def per_step(self, steps: int) -> list[CalledModule]:
        return [CalledModule(**module | {"calls": module["calls"] / steps}) for module in self._modules.values()]

    def enter_outermost(self, module: Any, inputs: Any) -> None:
        """For a caller that also sees models which were compiled in place, where hooks do nothing."""
        self._outermost = module
        self._enter(module, inputs)

    def leave_outermost(self, output: Any) -> None:
        while self._open:
            self._leave(output)

    def _is_watched(self, module: Any) -> bool:
        if self.torch.compiler.is_compiling():
            return False
        return self.active and id(module) in self.names and module is not self._outermost

    def _before(self, module: Any, inputs: Any) -> None:
        if self._is_watched(module):
            self._enter(module, inputs)

    def _after(self, module: Any, inputs: Any, output: Any) -> None:
        if self._is_watched(module) and self._open:
            self._leave(output)

    def _enter(self, module: Any, inputs: Any) -> None:
        marked = self.torch.autograd.profiler.record_function(f"advisor.module {self.names[id(module)]}")
        self._open.append((marked.__enter__(), module, inputs))

    def _leave(self, output: Any) -> None:
        marked, module, inputs = self._open.pop()
        marked.__exit__(None, None, None)
        name = self.names[id(module)]
        if name not in self._modules:
            self._modules[name] = describe(module, name) | {
                "input_shape": _shape(inputs),
                "output_shape": _shape(output),
            }
        self._modules[name]["calls"] += 1
        self.calls += 1


def describe(module: Any, name: str) -> dict[str, Any]:
    """The fields of a `CalledModule` that was not called yet."""
    return {
        "name": name,
        "type": type(module).__name__,
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "input_shape": None,
        "output_shape": None,
        "calls": 0,
    }


def _shape(value: Any) -> list[int] | None:
    return next((list(tensor.shape) for tensor in tensors_in(value) if not tensor.is_nested), None)
