"""Puts every torch call of the watched steps on the tape, whether the user's line or a library makes it."""

import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from itertools import islice, takewhile
from time import perf_counter
from types import FrameType
from typing import Any

from ...model.tape import Tape, TapedCall, TapedTensor
from ..collector import Collector, Event
from ..faults import PROBE_FOLDER
from ..hooks import machine
from ..hooks.dispatch import is_wrapper
from ..hooks.work import tensors_in
from ..tape.reach import Reach, Result
from ..tape.returns import Returns
from ..tape.sameness import Sameness

MOST_CALLS, MOST_PLACES, MOST_FRAMES = 30_000, 4000, 8
ASK_ONLY_THE_FORM = {
    *("size", "dim", "ndimension", "numel", "nelement", "__len__", "stride", "element_size", "__get__", "__hash__"),
    *("is_contiguous", "is_floating_point", "is_complex", "get_device", "is_inference", "storage_offset"),
}
TAKE_ONLY_THE_FORM = {
    *(f"{kind}_like" for kind in ("zeros", "ones", "empty", "full", "rand", "randn")),
    *(f"new_{kind}" for kind in ("zeros", "ones", "empty", "full", "tensor")),
}
HAVE_EFFECTS = ("batch_norm", "instance_norm", "backward", "grad", "all_", "broadcast", "reduce", "_foreach", "_amp")
LAYER_CALLS = os.path.join("torch", "nn", "modules", "module.py")


class Taping(Collector[Tape]):
    name = "tape"

    def start(self) -> None:
        self.calls: list[TapedCall] = []
        self.sameness, self.returns = Sameness(), Returns(self.run.sites)
        self._places: dict[tuple[Any, ...], int] = {}
        self._first_inputs: dict[int, list[Any]] = {}
        self._last_step: dict[int, int] = {}
        self._writers_were_read: dict[int, bool] = {}
        self._sparse: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._step = 0
        self._reach: Reach | None = None

    def torch_imported(self, torch: Any) -> None:
        self.torch, self._reach = torch, Reach(torch)

    def begin_step(self) -> None:
        self._step += 1
        self.sameness.begin_step()
        self.returns.sameness.begin_step()

    def before(self, event: Event) -> None:
        if event.kind == "forward" and isinstance(event.subject, self.torch.jit.ScriptModule):
            self.lose_sight()

    def lose_sight(self) -> None:
        if self._reach:
            self._reach.lose_sight()

    def note_return(self, frame: FrameType, value: Any) -> None:
        if self._reach and self.in_step and not self._is_in("data"):
            with self.torch._C.DisableTorchFunction():
                self.safely(self.returns.note, frame, value)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes the call, and records it."""
        name = getattr(function, "__name__", "")
        if name in ASK_ONLY_THE_FORM or name.startswith("_record_function") or self.error or not self._is_recording():
            return function(*args, **kwargs)
        if kwargs.get("max_norm") is not None and name.startswith("embedding"):
            name = "embedding_renorm_"  # it writes into its table
        started = perf_counter()
        made = function(*args, **kwargs)
        with self.torch._C.DisableTorchFunction():
            self.safely(self._record, name, args, kwargs, made, started)
        return made

    def result(self) -> Tape:
        self.lose_sight()
        unused = Counter(each.place for each in self._reach.results if not each.is_used) if self._reach else Counter()
        for place, call in enumerate(self.calls):
            call.unused = unused[place]
            call.is_constant &= self._writers_were_read.get(place, True) and not call.varies
        constant = [each for each in self.returns.places.values() if each.is_constant]
        return Tape(calls=self.calls, returns=constant)

    def _is_in(self, *kinds: str) -> bool:
        return any(event.kind in kinds for event in self.run.work.open)

    def _is_in_a_custom_function(self) -> bool:
        """What an `autograd.Function` saves is read in the backward pass, which is not on the tape."""
        return not (self.torch._C._is_fwd_grad_enabled() or self.torch.is_inference_mode_enabled())

    def _is_recording(self) -> bool:
        if not self._reach or self.torch.compiler.is_compiling():
            return False
        cuda = machine.cuda_in_use()
        is_full = len(self._reach.results) > MOST_CALLS or len(self.calls) > MOST_PLACES
        if is_full or (cuda and cuda.is_current_stream_capturing()) or self.torch._C._are_functorch_transforms_active():
            self.lose_sight()
            return False
        return not self._is_in("data", "update")

    def _record(self, name: str, args: Any, kwargs: dict[str, Any], made: Any, started: float) -> None:
        assert self._reach
        machine.wait_for(machine.used_gpus())
        seconds, reach = perf_counter() - started, self._reach
        inputs, outputs = list(tensors_in([args, kwargs])), list(tensors_in(made))
        memories = [reach.memory_of(each) for each in inputs]
        held = [reach.result_in(each) for each in memories]
        if any(found is None and each.grad_fn is not None for found, each in zip(held, inputs, strict=True)):
            reach.use(each for each in reach.results[-200:] if each.step == self._step)  # native code made it
        for tensor in (each for found, each in zip(held, inputs, strict=True) if each.is_sparse and not found):
            if self._sparse.get(id(tensor)) is not tensor:  # `torch.sparse.FloatTensor` reads its parts unseen
                self._sparse[id(tensor)] = tensor
                reach.use(takewhile(lambda each: each.step == self._step, reversed(reach.results)))
        sources = [] if name in TAKE_ONLY_THE_FORM else list(dict.fromkeys(filter(None, held)))
        place = None if name == "__set__" else self._place(name, args, kwargs, inputs, outputs)
        if place is None:
            reach.use(sources)
            return
        call, writes = self.calls[place], _writes(name, kwargs) and bool(inputs)
        result = Result(place, call, [] if _is_times_zero(name, args) else sources, self._step)
        reach.results.append(result)
        self._count(result, sources, inputs, seconds)
        if self.in_step:
            self._compare(result, writes, inputs, held, outputs)
        if writes and held[0] and held[0].place not in self._writers_were_read:
            held[0].call.is_constant = False
        lasts = (writes and not (held[0] and held[0].step == self._step)) or "out" in kwargs
        if lasts or self._is_in_a_custom_function() or name.startswith(HAVE_EFFECTS) or not (outputs or writes):
            reach.use([result])
        for memory in [*map(reach.memory_of, outputs), *memories[:writes]]:
            is_a_view_of_an_older = not writes and any(
                memory is m and not h for m, h in zip(memories, held, strict=True)
            )
            if is_a_view_of_an_older:
                reach.use([result])
            else:
                reach.put(result, memory)

    def _count(self, result: Result, sources: list[Result], inputs: list[Any], seconds: float) -> None:
        call, place = result.call, result.place
        call.calls, call.calls_in_steps, call.seconds = (
            call.calls + 1,
            call.calls_in_steps + self.in_step,
            call.seconds + seconds,
        )
        call.sources += sorted({each.place for each in sources[:16]}.difference(call.sources))
        result.run = max(
            (each.run + 1 for each in sources if each.place == place and each.step == self._step), default=0
        )
        call.grows = max(call.grows, result.run)
        for described, first, tensor in zip(call.inputs, self._first_inputs[place], inputs, strict=False):
            described.is_kept &= first() is tensor
        for dropped in sources if not result.sources else ():
            dropped.call.zeroed_at = call.stack[0]
        if self.in_step:
            call.steps += self._last_step.get(place) != self._step
            self._last_step[place] = self._step

    def _compare(
        self, result: Result, writes: bool, inputs: list[Any], held: list[Result | None], outputs: list[Any]
    ) -> None:
        """A tensor that is filled piece by piece is compared when it is read."""
        call = result.call
        if writes:
            self._writers_were_read.setdefault(result.place, False)
            call.varies |= not (held[0] and held[0].step == self._step)
        else:
            call.varies = call.varies or not self.sameness.holds(result.place, outputs)
        for writer, tensor in list(zip(held, inputs, strict=True))[writes:4]:
            if writer and writer.place in self._writers_were_read and not writer.call.varies:
                self._writers_were_read[writer.place] = True
                writer.call.varies = not self.sameness.holds((writer.place, result.place), [tensor])

    def _place(self, name: str, args: Any, kwargs: dict[str, Any], inputs: list[Any], outputs: list[Any]) -> int | None:
        """None for a call that the script did not cause."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_name != "__torch_function__":
            frame = frame.f_back
        while frame and is_wrapper(frame):
            frame = frame.f_back
        if not frame or frame.f_code.co_filename.startswith(PROBE_FOLDER):
            return None
        users, through, inner = list[FrameType](), None, frame
        while frame and len(users) < MOST_FRAMES:
            file = frame.f_code.co_filename
            if self.run.sites.user_file(file):
                users.append(frame)
            elif not (users or file.endswith(LAYER_CALLS) or file.startswith(PROBE_FOLDER)):
                through = frame.f_code.co_qualname
            frame = frame.f_back
        key = name, *((id(each.f_code), each.f_lasti) for each in (inner, *users))
        if users and key not in self._places:
            self._places[key] = len(self.calls)
            self._first_inputs[len(self.calls)] = [weakref.ref(each) for each in inputs[:4]]
            self.calls.append(
                self._described(name, users, through, {**dict(enumerate(args)), **kwargs}, inputs, outputs)
            )
        return self._places.get(key)

    def _described(
        self,
        name: str,
        users: list[FrameType],
        through: str | None,
        arguments: dict[Any, Any],
        inputs: list[Any],
        outputs: list[Any],
    ) -> TapedCall:
        numbers = ((key, value) for key, value in arguments.items() if type(value) in (bool, int, float))
        return TapedCall(
            stack=[self.run.sites.of(each) for each in users],
            name=name,
            through=through,
            inputs=[_describe(each) for each in inputs[:4]],
            output=_describe(outputs[0]) if outputs else None,
            options={str(key): float(value) for key, value in islice(numbers, 16) if abs(value) < 1e300},
            sources=[],
        )


def _describe(tensor: Any) -> TapedTensor:
    return TapedTensor(
        shape=[] if tensor.is_nested else list(tensor.shape),
        dtype=str(tensor.dtype).removeprefix("torch."),
        layout=str(tensor.layout).removeprefix("torch."),
        requires_grad=tensor.requires_grad,
        is_kept=True,
    )


def _writes(name: str, kwargs: dict[str, Any]) -> bool:
    is_operator = name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__iand__", "__ior__")
    return is_operator or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


def _is_times_zero(name: str, args: Any) -> bool:
    return name in ("mul", "__mul__", "__rmul__") and any(type(each) in (int, float) and each == 0 for each in args)
