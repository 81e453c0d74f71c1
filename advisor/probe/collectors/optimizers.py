"""The optimizers that the script builds, as they are at their first update."""

import inspect
from typing import Any

from ...model.recording import Optimizer
from ..collector import Collector, Event
from ..hooks.variables import type_name
from .frameworks import Frameworks


class Optimizers(Collector[list[Optimizer]]):
    name = "optimizers"

    def start(self) -> None:
        self.known: list[tuple[Any, Optimizer]] = []

    def torch_imported(self, torch: Any) -> None:
        self.watch(torch.optim.Optimizer, "__init__", self._note)
        self.watch(torch.optim.Optimizer, "load_state_dict", self._note_loaded_state)

    def before(self, event: Event) -> None:
        if event.kind == "update":
            self._note(event.subject)
            record = self.known[self.index_of(event.subject)][1]
            if not record.steps:
                _describe(event.subject, record)
            record.steps += 1

    def result(self) -> list[Optimizer]:
        return [record for _, record in self.known]

    def index_of(self, optimizer: Any) -> int:
        return next(index for index, (known, _) in enumerate(self.known) if known is optimizer)

    def _note(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        if not any(known is optimizer for known, _ in self.known):
            place = self.run.use(Frameworks).where_built(optimizer)
            accepted = inspect.signature(type(optimizer).__init__).parameters
            accepts = [name for name in ("fused", "foreach") if name in accepted]
            self.known.append(
                (optimizer, Optimizer(**vars(place), type=type_name(optimizer), steps=0, accepts=accepts))
            )

    def _note_loaded_state(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        for known, record in self.known:
            record.state_loaded |= known is optimizer


def _describe(optimizer: Any, record: Optimizer) -> None:
    group, tensors = optimizer.param_groups[0], parameters_of(optimizer)
    record.fused, record.foreach = group.get("fused"), group.get("foreach")
    record.device, record.tensors = tensors[0].device.type, len(tensors)
    record.dense_floats = all(p.is_floating_point() and (p.grad is None or not p.grad.is_sparse) for p in tensors)
    record.contiguous = all(p.is_contiguous() for p in tensors)


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
