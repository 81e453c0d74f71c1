"""Books each rise in memory to a moment of the job, and says what kind each tensor is."""

from collections import Counter
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from ...model.memory import HOST, Kind, MemoryUse, Moment, Peak
from ...model.weighing import Load
from ..collectors.optimizers import parameters_of
from ..hooks import machine
from ..hooks.sites import Sites
from ..hooks.work import Event, tensors_in
from .set_up import take_stock
from .storages import Storage, Storages

NOTABLE_BYTES = 4 << 20
"""After a tensor of this size, the size of the process is read."""
CLEARLY_MORE = 1.15
MOST_POINTS, MOST_LOADS = 120, 300


@dataclass
class High:
    tensor_bytes: int = 0
    tick: int = 0
    total_bytes: int = 0


@dataclass
class Stretch:
    """Work whose moment is known only when it ends: a model call may or may not be followed by a backward pass."""

    began: int
    moment: Moment = "between steps"
    highs: dict[str, High] = field(default_factory=dict)
    curves: dict[str, list[int]] = field(default_factory=dict)
    times: dict[str, list[float]] = field(default_factory=dict)
    given: tuple[list[int], bool] | None = None


class Moments:
    def __init__(self, torch: Any, sites: Sites) -> None:
        self.torch, self.sites = torch, sites
        self.storages = Storages(self._place, self._note_growth)
        self.storages.ticks_to_keep = lambda: [h.tick for h in (*self.highs.values(), *self.stretch.highs.values())]
        self.highs: dict[tuple[str, Moment], High] = {}
        self.loads: list[tuple[Moment, tuple[list[int], bool], dict[str, int]]] = []
        self._loads_of: Counter[Moment] = Counter()
        self.stretch = Stretch(0, "set-up")
        self.last_input: tuple[list[int], bool] | None = None
        self._step: list[Stretch] = []
        self._fullest: dict[str, list[tuple[Moment, int]]] = {}
        self._marks: dict[str, int] = {}
        self._backward_place: tuple[str, int] | None = None
        self._node_places: dict[int, tuple[str, int]] = {}
        take_stock(torch, self.storages, sites)
        self.end_stretch()
        self.storages.start()

    def _place(self) -> tuple[str, int] | None:
        """In a backward pass, the line whose work is differentiated."""
        node = self.torch._C._current_autograd_node()
        if node is not None and (place := self._node_places.get(node._sequence_nr())):
            return place
        frame = next(self.sites.frames(), None)  # a card's backward pass runs in a thread of torch's
        return (self.sites.user_file(frame.f_code.co_filename) or "", frame.f_lineno) if frame else self._backward_place

    def _note_growth(self, storage: Storage) -> None:
        held = self.storages.bytes[storage.device]
        self.stretch.curves.setdefault(storage.device, []).append(held)
        self.stretch.times.setdefault(storage.device, []).append(perf_counter())
        if self.stretch.moment == "forward" and storage.site:  # the node of this operator is the latest
            self._node_places[self.torch.autograd._get_sequence_nr() - 1] = storage.site
        high = self.stretch.highs.setdefault(storage.device, High())
        if held > high.tensor_bytes:
            high.tensor_bytes, high.tick = held, self.storages.tick
            if storage.bytes > NOTABLE_BYTES:
                high.total_bytes = max(high.total_bytes, machine.bytes_in_use(storage.device))

    def note_input(self, arguments: Any) -> None:
        first = None if self.stretch.given else next(tensors_in(arguments), None)
        if first is not None and not first.is_nested:
            self.last_input = self.stretch.given = list(first.shape), not first.is_floating_point()

    def before(self, event: Event) -> None:
        event.notes["tick"] = self.storages.tick
        if event.kind == "data":
            self.storages.new_kind = "data"
        elif event.kind == "forward":
            self._call(event.subject)
            for tensor in tensors_in(event.arguments):
                if not tensor.requires_grad and (storage := self.storages.of(tensor)) and storage.kind == "temporaries":
                    storage.kind = "data"
        elif event.kind == "backward":
            self._backward_place, self.stretch.moment = self._place(), "forward"
            self._keep_for_backward(self.stretch.began)
            self.end_stretch("backward")
        elif event.kind == "update":
            self._name_gradients(parameters_of(event.subject))
            self.end_stretch("update")

    def _call(self, model: Any) -> None:
        moment: Moment = "forward" if model.training and self.torch.is_grad_enabled() else "evaluation"
        if self.stretch.moment not in ("forward", moment):
            self.end_stretch(moment)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if self._name(tensor, "weights", name) and tensor.is_leaf and tensor.grad is not None:
                self._name(tensor.grad, "gradients", name)

    def after(self, event: Event) -> None:
        if event.kind == "data":
            self.storages.new_kind = "temporaries"
        elif event.kind == "forward" and self.torch.is_grad_enabled():
            self._keep_for_backward(event.notes["tick"])
        elif event.kind == "backward":
            self.end_stretch()
        elif event.kind == "update":
            for parameter, state in event.subject.state.items():
                weight = self.storages.of(parameter) if isinstance(parameter, self.torch.Tensor) else None
                for tensor in tensors_in(state):
                    self._name(tensor, "optimizer", weight.name if weight else None)
            self.end_stretch()
            self._end_step()

    def _keep_for_backward(self, since: int) -> None:
        for storage in self.storages.made_since(since):
            storage.kind = "activations" if storage.kind == "temporaries" else storage.kind

    def _name_gradients(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            weight = self._name(parameter, "weights", None)
            if parameter.grad is not None:
                self._name(parameter.grad, "gradients", weight.name if weight else None)

    def _name(self, tensor: Any, kind: Kind, name: str | None) -> Storage | None:
        if (storage := self.storages.of(tensor)) and storage.kind != kind:
            storage.kind, storage.name, storage.site = kind, name or storage.name, None
        return storage

    def end_iteration(self) -> None:
        if self.stretch.moment == "evaluation":
            self.end_stretch()

    def end_stretch(self, following: Moment = "between steps") -> None:
        ended, self.stretch = self.stretch, Stretch(self.storages.tick, following)
        for device in {HOST, *self.storages.bytes}:
            high = ended.highs.setdefault(device, High())
            if self.storages.bytes[device] > high.tensor_bytes:
                high.tensor_bytes, high.tick = self.storages.bytes[device], self.storages.tick
            mark = machine.most_bytes_in_use(device)
            total = mark if mark > self._marks.get(device, 0) else max(high.total_bytes, machine.bytes_in_use(device))
            self._marks[device], known = mark, self.highs.setdefault((device, ended.moment), High())
            known.total_bytes = max(known.total_bytes, total)
            if high.tensor_bytes > known.tensor_bytes:
                known.tensor_bytes, known.tick = high.tensor_bytes, high.tick
        given = self.last_input if ended.moment == "backward" else ended.given
        if given and self._loads_of[ended.moment] < MOST_LOADS:
            self._loads_of[ended.moment] += 1
            self.loads.append(
                (ended.moment, given, {device: high.tensor_bytes for device, high in ended.highs.items()})
            )
        if ended.moment == "forward" or (self._step and ended.moment != "evaluation"):
            self._step.append(ended)

    def _end_step(self) -> None:
        step, self._step, self._node_places = self._step, [], {}
        for device in {device for each in step for device in each.curves}:
            curve = [(each.moment, held) for each in step for held in each.curves.get(device, ())]
            if max(held for _, held in curve) > max((held for _, held in self._fullest.get(device, ())), default=0):
                self._fullest[device] = _evenly(curve, [time for each in step for time in each.times.get(device, ())])

    def close(self) -> None:
        if self.stretch.moment == "forward":  # it may have died there
            self._keep_for_backward(self.stretch.began)
        self.end_stretch()
        if not self._fullest:
            self._end_step()

    def uses(self, reached_end: bool) -> list[MemoryUse]:
        return [
            MemoryUse(
                device=device, peaks=self._peaks(device), step=self._fullest.get(device, []), reached_end=reached_end
            )
            for device in dict.fromkeys(device for device, _ in self.highs)
        ]

    def _peaks(self, device: str) -> list[Peak]:
        highs = [(moment, high) for (each, moment), high in self.highs.items() if each == device]
        later = max((high.total_bytes for moment, high in highs if moment != "set-up"), default=0)

        def height(entry: tuple[Moment, High]) -> tuple[bool, int]:
            """Only the size of the process shows what the set-up needed and has freed again."""
            moment, high = entry
            return moment == "set-up" and high.total_bytes > CLEARLY_MORE * later, high.tensor_bytes

        peaks = []
        for moment, high in sorted(highs, key=height, reverse=True):
            kinds, holders = self.storages.held_at(high.tick, device)
            peaks.append(Peak(moment=moment, kinds=kinds, holders=holders, total_bytes=high.total_bytes))
        return peaks

    def loads_on(self, device: str) -> list[Load]:
        return [
            Load(moment=moment, shape=shape, are_tokens=are_tokens, tensor_bytes=held.get(device, 0))
            for moment, (shape, are_tokens), held in self.loads
        ]


def _evenly(points: list[tuple[Moment, int]], times: list[float]) -> list[tuple[Moment, int]]:
    """The highest point of each equal span of time. A span without any has the level before it."""
    width = (times[-1] - times[0]) / (MOST_POINTS - 1) or 1
    spans: list[list[tuple[Moment, int]]] = [[] for _ in range(MOST_POINTS)]
    for point, time in zip(points, times, strict=True):
        spans[round((time - times[0]) / width)].append(point)
    even, level = [], points[0]
    for span in spans:
        even.append(max(span, key=lambda point: point[1], default=level))
        level = span[-1] if span else level
    return even
