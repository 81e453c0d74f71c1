"""Records what a run computes, for comparison with another run.

The first steps are anchored: weights are put back after each, so that two runs compute every step from the
same state and rounding cannot grow. The remaining steps train freely.
"""

import itertools
import math
from typing import Any

from ..comparable import Comparable, jitter
from ..digests import digest, global_random_state
from ..facts import Facts
from ..graphs import Graphs
from ..imports import when_imported, wrap
from ..lines import Lines
from ..loops import Pass
from ..session import Session
from ..stepping import Stepper
from ..work import Event, Work, tensors_in

SKETCH_VALUES = 64
PART_SIZE = 2**22
"""Values widened at a time, since the model may fill the card."""
MOST_EVENTS = 400
MOST_BATCHES = 1000
REPEATED_BATCHES = 3


class Gate(Stepper):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.work = Work(session.loops)
        self.facts = Facts(session, self.work)
        self.graphs = Graphs(self.facts, self.work)
        self.lines = Lines(session.sites)
        self.records: list[dict[str, Any]] = []
        self.record = _new_record()
        self.outside = _new_record()
        self.anchors: dict[int, tuple[Any, Any]] = {}
        self.gradients: dict[int, Any] = {}
        self.passes: dict[int, dict[str, Any]] = {}
        self.loss_scale = 1.0
        self.comparable: Comparable | None = None
        self.jittered: set[int] = set()
        self.first_indices: dict[int, Any] = {}
        self.work.before.append(self._before)
        self.work.after.append(self._after)
        when_imported("torch", self._install)
        self.lines.start()
        self.start()

    def _install(self, torch: Any) -> None:
        self.comparable = Comparable(torch)

        @wrap(torch.amp.GradScaler, "scale")
        def _(scale: Any, scaler: Any, outputs: Any) -> Any:
            scaled = scale(scaler, outputs)
            self.loss_scale = scaler.get_scale()
            return scaled

        @wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "_reset")
        def _(reset: Any, iterator: Any, *args: Any, **kwargs: Any) -> None:
            self.passes.pop(id(iterator), None)
            reset(iterator, *args, **kwargs)

        @wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__init__")
        def _(start: Any, iterator: Any, loader: Any) -> None:
            self.passes.pop(id(iterator), None)
            start(iterator, loader)

        wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "_next_index")(self._repeat_first_batch)

    def _pass_of(self, iterator: Any) -> dict[str, Any]:
        if id(iterator) not in self.passes:
            self.passes[id(iterator)] = {"asked": 0, "batches": []}
            fact = self.facts.loader(iterator)
            if fact is not None and len(fact.setdefault("recorded", [])) < 4:
                fact["recorded"].append(self.passes[id(iterator)])
        return self.passes[id(iterator)]

    def _repeat_first_batch(self, next_index: Any, iterator: Any) -> Any:
        """Each pass opens with the same samples, several times. Copied generators and stale workers then show."""
        record, fact = self._pass_of(iterator), self.facts.loader(iterator)
        if not fact or fact["is_stream"]:
            return next_index(iterator)
        if not record["asked"]:
            record.update(_read_ahead(iterator))
        indices = next_index(iterator)
        record["asked"] += 1
        first = self.first_indices.setdefault(id(fact), indices)
        repeats = fact["built"] == 1 and record["asked"] <= REPEATED_BATCHES and isinstance(indices, list)
        return first if repeats and len(first) == len(indices) else indices

    def _is_anchored(self) -> bool:
        return self.in_step and self.steps < self.settings["anchored_steps"]

    def _anchor(self) -> None:
        for parameter in self.facts.parameters():
            if id(parameter) not in self.anchors:
                self.anchors[id(parameter)] = parameter, parameter.detach().to("cpu", copy=True)

    def _prepare(self, model: Any) -> None:
        torch = self.work.torch
        assert self.comparable
        self.comparable.is_anchored = self._is_anchored()
        if size := self.settings.get("jitter"):
            ready = (p for p in model.parameters() if p.is_floating_point() and not torch.nn.parameter.is_lazy(p))
            fresh = [p for p in ready if id(p) not in self.jittered]
            self.jittered.update(map(id, fresh))
            jitter(torch, fresh, size)

    def _before(self, event: Event) -> None:
        record = self.record if self.in_step else self.outside
        if event.kind == "forward":
            self._prepare(event.subject)
        if event.kind == "forward" and len(record["inputs"]) < MOST_EVENTS:
            record["inputs"].append(digest([t for t in tensors_in(event.arguments) if not t.requires_grad]))
        elif event.kind == "backward":
            record["losses"] += [_number(tensor.detach().double().mean() / self.loss_scale) for tensor in event.subject]
        if event.kind in ("backward", "update") and self._is_anchored():
            self._anchor()
        if event.kind == "update" and self._is_anchored():
            scale = getattr(event.subject, "grad_scale", None)  # a fused optimizer unscales for itself
            parameters = [p for group in event.subject.param_groups for p in group["params"]]
            self._note_gradients(parameters, 1 if scale is None else scale)

    def _after(self, event: Event) -> None:
        record = self.record if self.in_step else self.outside
        if event.kind == "data" and hasattr(event.subject, "__next__") and event.result is not None:
            self._pass_of(event.subject)["batches"].append(digest(event.result))
        elif event.kind == "forward" and len(record["outputs"]) < MOST_EVENTS:
            floats = [t for t in tensors_in(event.result) if t.is_floating_point() and not t.is_nested]
            record["outputs"] += [_sketch(tensor) for tensor in floats[:1]]
        elif event.kind == "backward" and self._is_anchored() and not self.facts.optimizers:
            self._note_gradients(self.facts.parameters(), self.loss_scale)

    def _note_gradients(self, parameters: list[Any], scale: Any) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                self.gradients[id(parameter)] = _sketch(parameter.grad, float(scale))

    def proceed(self, current: Pass) -> bool:
        if self.idle_steps:
            return super().proceed(current)
        if current.done and current.key in self.settings["carrying"]:
            self.graphs.look_at_variables(current.key, self.session.compiler.loops.get(current.key))
        going_on = super().proceed(current)
        self.graphs.in_step = self.in_step
        return going_on

    def begin_step(self) -> None:
        self.lines.start()
        self.graphs.begin_step()
        self.record = _new_record()

    def end_step(self) -> None:
        torch, parameters = self.work.torch, self.facts.parameters()
        self.record["random_state"] = global_random_state()
        self.record["autocast"] = any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda"))
        self.record["weights"] = digest([_sample(parameter, 4096) for parameter in parameters])
        if self.steps < self.settings["anchored_steps"]:
            self.record["gradients"] = [self.gradients.get(id(parameter)) for parameter in parameters]
            self.record["updates"] = [self._undo_update(parameter) for parameter in parameters]
            self.gradients.clear()
        self.records.append(self.record)

    def _undo_update(self, parameter: Any) -> dict[str, Any] | None:
        if id(parameter) not in self.anchors:
            return None
        before = self.anchors[id(parameter)][1]
        update = _sketch(parameter.detach().cpu() - before)
        parameter.data.copy_(before)
        return update

    def result(self) -> dict[str, Any]:
        return {
            **self.facts.result(),
            **self.graphs.result(),
            "steps": self.steps,
            "executed": self.lines.executed(),
            "computed": self.records,
            "outside_steps": self.outside,
        }


def _read_ahead(iterator: Any) -> dict[str, Any]:
    """Count what the sampler would give over the whole pass, of which only the start is run."""
    batches = list(itertools.islice(iterator._sampler_iter, MOST_BATCHES))
    iterator._sampler_iter = itertools.chain(batches, iterator._sampler_iter)
    indices = [index for batch in batches for index in (batch if isinstance(batch, list) else [batch])]
    in_order = all(isinstance(a, int) and isinstance(b, int) and a < b for a, b in itertools.pairwise(indices))
    return {"samples": len(indices), "distinct": len(set(map(str, indices))), "in_order": in_order}


def _new_record() -> dict[str, Any]:
    return {"inputs": [], "outputs": [], "losses": []}


def _number(tensor: Any) -> float | None:
    value = float(tensor)
    return value if math.isfinite(value) else None


def _sample(tensor: Any, count: int) -> Any:
    flat = tensor.detach().to_dense().reshape(-1)
    return flat[:: (flat.numel() // count) | 1][: 2 * count]  # an odd stride does not stay in one column


def _sketch(tensor: Any, scale: float = 1) -> dict[str, Any]:
    flat = tensor.detach().to_dense().reshape(-1)
    flat = flat.abs() if flat.is_complex() else flat
    flat = flat if flat.is_cuda else flat.cpu()  # MPS has no fp64
    values = (_sample(flat, SKETCH_VALUES).double() / scale).nan_to_num(0, 0, 0).tolist()
    norm = math.hypot(*(float(part.double().norm()) for part in flat.split(PART_SIZE))) / scale
    return {"norm": norm if math.isfinite(norm) else None, "values": values}


observe = Gate
