"""Time by module, on the scale of the steps that ran without a profiler."""

from collections import defaultdict

from advisor.model.profile import CalledModule, ModuleTime
from advisor.model.recording import Breakdown, Spent

MOST_MODULES = 2000


def module_times(
    called: list[CalledModule], breakdown: Breakdown, forward_ms: float, backward_ms: float
) -> list[ModuleTime]:
    """The two passes' times, divided among the modules. The dearest come first."""
    forward = _with_children(divide(forward_ms, breakdown.forward))
    backward = _with_children(divide(backward_ms, breakdown.backward))
    modules = [
        ModuleTime(
            **dict(module),
            forward_ms=forward[module.name],
            backward_ms=backward[module.name] if breakdown.backward else None,
        )
        for module in called
    ]
    modules.sort(key=lambda module: (-module.forward_ms - (module.backward_ms or 0), len(module.name)))
    return modules[:MOST_MODULES]


def pass_times(breakdown: Breakdown, step_ms: float) -> tuple[float, float]:
    """Forward and backward, for a step that holds nothing else."""
    passes = {"forward": _total(breakdown.forward), "backward": _total(breakdown.backward)}
    forward_ms, backward_ms = divide(step_ms, passes).values()
    return forward_ms, backward_ms


def divide(ms: float, parts: dict[str, Spent]) -> dict[str, float]:
    """The profiler slows the host and not the kernels. So each part keeps its kernels, and the host shares the rest."""
    total = _total(parts)
    on_device = min(ms, total.device_ms)
    per_device_ms, per_host_ms = on_device / (total.device_ms or 1), (ms - on_device) / (total.host_ms or 1)
    return {name: part.device_ms * per_device_ms + part.host_ms * per_host_ms for name, part in parts.items()}


def _total(parts: dict[str, Spent]) -> Spent:
    times = parts.values()
    return Spent(host_ms=sum(part.host_ms for part in times), device_ms=sum(part.device_ms for part in times))


def _with_children(own: dict[str, float]) -> defaultdict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for name, ms in own.items():
        while name:
            totals[name] += ms
            name = name.rpartition(".")[0]
    return totals
