"""The models that the script calls: their names in its code, their sizes and their inputs."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ...model.recording import Binding, Model
from ..collector import Collector, Event
from ..hooks.sites import Sites
from ..hooks.variables import named_values, type_name
from ..hooks.work import tensors_in
from .checkpoints import layout_of
from .optimizers import Optimizers, parameters_of

MOST_SHAPES = 20


@dataclass
class CalledModel:
    module: Any
    names: list[Binding]
    autocast: str | None = None
    input_shapes: list[list[int]] = field(default_factory=list)


class Models(Collector[list[Model]]):
    """It notes each model's index on the event of its call, as `model`."""

    name = "models"

    def start(self) -> None:
        self.called: list[CalledModel] = []

    def before(self, event: Event) -> None:
        if event.kind != "forward":
            return
        event.notes["model"] = self._index_of(event.subject)
        called, first = self.called[event.notes["model"]], next(tensors_in(event.arguments), None)
        called.autocast = called.autocast or self._autocast()
        if first is not None and not first.is_nested and list(first.shape) not in called.input_shapes:
            called.input_shapes = [*called.input_shapes, list(first.shape)][:MOST_SHAPES]

    def result(self) -> list[Model]:
        return [self._measure(called) for called in self.called]

    def _index_of(self, module: Any) -> int:
        for index, called in enumerate(self.called):
            if called.module is module:
                return index
        self.called.append(CalledModel(module, bindings_of(module, self.run.sites)))
        return len(self.called) - 1

    def _autocast(self) -> str | None:
        torch = self.run.work.torch
        on = (str(torch.get_autocast_dtype(device)) for device in ("cuda", "cpu") if torch.is_autocast_enabled(device))
        return next(on, None)

    def _measure(self, called: CalledModel) -> Model:
        torch, model = self.run.work.torch, called.module
        tensors = [p for p in model.parameters() if not torch.nn.parameter.is_lazy(p)]
        kernels = [p for p in tensors if p.dim() == 4 and p.shape[1] > 1 and p.shape[2:].numel() > 1]
        optimized = {id(p) for optimizer, _ in self.run.use(Optimizers).known for p in parameters_of(optimizer)}
        unoptimized = [(n, p) for n, p in model.named_parameters() if p.requires_grad and id(p) not in optimized]
        return Model(
            type=type_name(model),
            names=called.names,
            autocast=called.autocast,
            input_shapes=called.input_shapes,
            parameters=sum(p.numel() for p in tensors),
            trainable_parameters=sum(p.numel() for p in tensors if p.requires_grad),
            size_bytes=sum(p.numel() * p.element_size() for p in tensors),
            device=str(tensors[0].device) if tensors else "cpu",
            dtype=str(tensors[0].dtype).removeprefix("torch.") if tensors else "float32",
            layers=sorted({type(module).__name__ for module in model.modules()}),
            channels_last=any(not p.is_contiguous() for p in kernels),
            highest_rank=max((t.dim() for t in (*tensors, *model.buffers())), default=0),
            compiled=hasattr(model, "_orig_mod") or model._compiled_call_impl is not None,
            optimized=[name for name, p in model.named_parameters() if id(p) in optimized],
            unoptimized=[name for name, p in unoptimized if p.grad is not None],
            keys=layout_of(model.state_dict(), ""),
            ddp=_ddp_options(model),
        )


def bindings_of(model: Any, sites: Sites) -> list[Binding]:
    names = []
    for frame in sites.frames():
        if name := next((name for name, value in named_values(frame) if value is model), None):
            scope: Literal["local", "global"] = "local" if name.partition(".")[0] in frame.f_locals else "global"
            names.append(Binding(site=sites.of(frame), name=name, scope=scope))
    return names


def _ddp_options(model: Any) -> dict[str, bool | None] | None:
    if not hasattr(type(model), "no_sync"):
        return None
    return {name: getattr(model, name, None) for name in ("find_unused_parameters", "gradient_as_bucket_view")}
