"""Collects which positions of a batch are padding, and which of them a gradient reaches."""

import contextlib
import inspect
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

from advisor.probe.collector import Collector, Event, Site

HOOKED_STEPS, MOST_STEPS = 2, 24
MOST_CALLS, MOST_HOOKED_CALLS = 16, 500
"""In a step. A cell that is called for each position has no padded input."""
MOST_INPUTS, MOST_TAPS, MOST_ENTRIES = 32, 8, 32
NARROWEST, FEWEST_CLASSES = 8, 200
MOST_POSITIONS = 2**20
SLACK = 4
"""Labels may end this much before their tokens do."""
KEEPS, HIDES = re.compile(r"attention_mask$"), re.compile(r"pad(ding)?_mask$")


@dataclass
class Holder:
    """A variable, or an entry of one, with a tensor that is padded as the input is."""

    frame: int
    """Its place in the stack."""
    name: str
    key: str | None
    in_dict: bool
    kind: str
    """`mask`, `ids`, `frames`, `lengths`, `shorter` if its rows end a little earlier, or `other`."""
    pad: int
    axis: int


@dataclass
class Padded:
    """One argument of the calls of a model from one place."""

    stack: list[Site]
    name: str
    is_named_a_mask: bool
    on_the_left: bool
    holders: list[Holder]
    keys: list[str]
    """The keywords of the call that are padded alike."""
    rows: int = 0
    has_shorter: bool = False
    """Whether a tensor that would be cut with it had rows that end earlier."""
    widths: list[int] = field(default_factory=list)
    longest: list[int] = field(default_factory=list)
    mean_lengths: list[float] = field(default_factory=list)
    reaches_loss: bool | None = None
    """Whether any padded position got a gradient. None if no gradient was seen."""
    work_share: float = 0
    """Of a step's multiplications, those in layers that run at this width."""


@dataclass
class Head:
    """The layer that makes the logits."""

    stack: list[Site]
    shape: list[int]
    work_share: float
    selects: str | None
    """What a Hugging Face causal model takes as `logits_to_keep`: `positions` or `columns`."""
    rows: int = 0
    rows_with_gradient: int = 0


@dataclass
class PositionsSeen:
    inputs: list[Padded]
    heads: list[Head]
    draws: bool
    """Whether a model draws random numbers, as dropout does."""


@dataclass
class Rows:
    """Where the rows of one tensor end."""

    kind: str
    pad: int
    axis: int
    lengths: list[int]
    is_padding: Any

    @property
    def width(self) -> int:
        return int(self.is_padding.shape[self.axis])


@dataclass
class Layer:
    """One call of a module with weights."""

    features_in: int
    shape: list[int]
    work: float


class Positions(Collector[PositionsSeen]):
    name = "positions"

    def start(self) -> None:
        self.inputs: dict[Any, Padded] = {}
        self.heads: dict[Any, Head] = {}
        self.draws = False
        self._steps = self._calls = 0
        self._layers: list[Layer] = []
        self._in_this_step: list[tuple[Padded, Rows]] = []
        self._widest: tuple[Any, Layer, list[Site], Any] | None = None

    def torch_imported(self, torch: Any) -> None:
        self.torch = torch

    def result(self) -> PositionsSeen:
        return PositionsSeen(list(self.inputs.values()), list(self.heads.values()), self.draws)

    def end_step(self) -> None:
        total = sum(layer.work for layer in self._layers)
        for padded, rows in self._in_this_step if total else ():
            wide = sum(layer.work for layer in self._layers if _spans(layer.shape, rows))
            padded.work_share = max(padded.work_share, wide / total)
        self._steps += bool(self._calls)
        self._calls, self._layers, self._in_this_step, self._widest = 0, [], [], None

    def before(self, event: Event) -> None:
        if not self.in_step or self.run.is_timed or self._steps >= MOST_STEPS:
            return
        if event.kind == "backward":
            with self._unseen():
                self._tap_head()
        elif event.kind == "forward":
            self._calls += 1
            with self._unseen():
                found = self._read_inputs(event) if self._calls <= MOST_CALLS else []
                if self._steps < HOOKED_STEPS and self._calls <= MOST_HOOKED_CALLS:
                    self._hook(event, found)

    def after(self, event: Event) -> None:
        if self.name not in event.notes:
            return
        hooks, note, generators = event.notes.pop(self.name)
        for hook in hooks:
            hook.remove()
        note(event.subject, event.arguments, event.result)
        with self._unseen():
            self.draws |= not all(map(self.torch.equal, generators, self._generators(event.subject)))
            self._note_tied_head(event)

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        """Other collectors must not take these operators for the script's."""
        with self.torch._C.DisableTorchFunction(), self.torch._C._DisableTorchDispatch():
            yield

    def _generators(self, model: Any) -> list[Any]:
        weight = next(model.parameters())
        return [self.torch.get_rng_state(), *([self.torch.cuda.get_rng_state(weight.device)] if weight.is_cuda else [])]

    def _read_inputs(self, event: Event) -> list[tuple[Padded, Rows, Any]]:
        given, stack, found = dict(_arguments(event)), self.stack(), list[tuple[Padded, Rows, Any]]()
        for name in sorted(given, key=lambda name: not _is_named_a_mask(name)):
            key = (*map(str, stack), name)
            known = self.inputs.get(key)
            rows = None if "label" in name else _rows_of(given[name], name)
            if not rows or (not known and len(self.inputs) >= MOST_INPUTS):
                continue
            if any(_relation(given[name], name, other) for _, other, _ in found):
                continue
            holders = list(self._holders(rows))
            keys = [each for each, tensor in given.items() if tensor.dim() > 1 and _relation(tensor, each, rows)]
            padded = self.inputs.setdefault(key, Padded(stack, name, _is_named_a_mask(name), False, holders, keys))
            padded.holders = [each for each in padded.holders if each in holders]
            padded.keys = [each for each in padded.keys if each in keys]
            padded.on_the_left |= bool(rows.is_padding.select(rows.axis, 0).any())
            kinds = [_relation(given[each], each, rows) for each in padded.keys]
            padded.has_shorter |= "shorter" in {*(e[0] for e in kinds if e), *(e.kind for e in padded.holders)}
            padded.rows += len(rows.lengths)
            padded.widths.append(rows.width)
            padded.longest.append(max(rows.lengths))
            padded.mean_lengths.append(sum(rows.lengths) / len(rows.lengths))
            found.append((padded, rows, [given[each] for each in keys]))
        self._in_this_step += [(padded, rows) for padded, rows, _ in found]
        return found

    def _holders(self, rows: Rows) -> Iterator[Holder]:
        for index, frame in enumerate(self.run.sites.frames()):
            for name, value in list(frame.f_locals.items()):
                for key, tensor in _entries(value):
                    if relation := _relation(tensor, key or name, rows):
                        yield Holder(index, name, key, type(value) is dict, *relation)

    def _hook(self, event: Event, found: list[tuple[Padded, Rows, Any]]) -> None:
        model, taps = event.subject, [0] * len(found)
        stack, causal = self.stack(), _selects(model)

        def note(module: Any, arguments: Any, result: Any) -> None:
            with self._unseen():
                given, output = self._first_tensor(arguments), self._first_tensor(result)
                if output is None or not output.dim() or not module._parameters:
                    return
                self._note_layer(module, given, output, stack, causal)
                for index, (padded, rows, tensors) in enumerate(found):
                    if taps[index] < MOST_TAPS and output.requires_grad and output.dim() > 2:
                        taps[index] += self._tap(padded, rows, tensors, given, output)

        noting = partial(self.safely, note)
        layers = (each for each in model.modules() if each is not model and each._parameters)
        hookable = (each for each in layers if not isinstance(each, self.torch.jit.ScriptModule))
        hooks = [each.register_forward_hook(noting) for each in hookable]
        event.notes[self.name] = hooks, noting, self._generators(model)

    def _first_tensor(self, value: Any) -> Any:
        while isinstance(value, tuple | list) and value:
            value = value[0]
        return value if _is_plain(value) else None

    def _tap(self, padded: Padded, rows: Rows, tensors: list[Any], given: Any, output: Any) -> int:
        """Look at the gradient of an early layer's output. Returns how many taps that is worth."""
        embeds = given is not None and not given.is_floating_point()
        if embeds and not any(_share_memory(given, each) for each in tensors):
            return 0
        mask = rows.is_padding if output.shape[:2] == rows.is_padding.shape else rows.is_padding.T
        if output.shape[:2] != mask.shape:
            return 0

        def look(gradient: Any) -> None:
            with self._unseen():
                reached = gradient.flatten(2).any(2).cpu()
                if reached.any() and mask.any():
                    padded.reaches_loss = bool(padded.reaches_loss or reached[mask].any())

        output.register_hook(partial(self._on_gradient, look))
        return MOST_TAPS if embeds else 1

    def _on_gradient(self, look: Any, gradient: Any) -> None:
        if gradient is not None:
            self.safely(look, gradient)

    def _note_layer(self, module: Any, given: Any, output: Any, stack: list[Site], causal: str | None) -> None:
        weights = sum(each.numel() for each in module._parameters.values() if each is not None and each.dim() > 1)
        if not weights or given is None or not given.dim() or not given.is_floating_point():
            return
        is_convolution = isinstance(module, self.torch.nn.modules.conv._ConvNd)
        rows = output.numel() / max(1, module.out_channels if is_convolution else output.shape[-1])
        layer = Layer(given.shape[-1], list(output.shape), weights * rows * (1 + 2 * output.requires_grad))
        self._layers.append(layer)
        if not is_convolution:
            self._consider_as_head(output, layer, stack, causal)

    def _consider_as_head(self, output: Any, layer: Layer, stack: list[Site], causal: str | None) -> None:
        if self._widest and layer.features_in == self._widest[1].shape[-1]:
            self._widest = None  # another layer reads it
        is_widest = layer.shape[-1] >= (self._widest[1].shape[-1] if self._widest else FEWEST_CLASSES)
        if is_widest and output.requires_grad and layer.shape[-1] > layer.features_in:
            self._widest = output, layer, stack, causal

    def _note_tied_head(self, event: Event) -> None:
        """A product with the embedding's weights makes logits without a module."""
        output = self._first_tensor(event.result)
        if output is None or output.dim() != 3 or not self._layers or self._widest:
            return
        tables = (each for each in event.subject.modules() if isinstance(each, self.torch.nn.Embedding))
        if table := next((each for each in tables if each.num_embeddings == output.shape[-1]), None):
            layer = Layer(table.embedding_dim, list(output.shape), 3 * output.numel() * table.embedding_dim)
            self._consider_as_head(output, layer, self.stack(), None)
            self._layers += [layer] * bool(self._widest)

    def _tap_head(self) -> None:
        if not self._widest:
            return
        (output, layer, stack, causal), self._widest = self._widest, None
        if not any(each is layer for each in self._layers[-3:]) or output.dim() < 2:
            return
        share = sum(e.work for e in self._layers if e.shape[-1] == layer.shape[-1]) / sum(e.work for e in self._layers)
        head = self.heads.setdefault(tuple(map(str, stack)), Head(stack, layer.shape, share, causal))

        def look(gradient: Any) -> None:
            with self._unseen():
                if reached := int(gradient.any(-1).sum()):
                    head.rows += math.prod(gradient.shape[:-1])
                    head.rows_with_gradient += reached

        output.register_hook(partial(self._on_gradient, look))


def _is_plain(value: Any) -> bool:
    if not hasattr(type(value), "grad_fn") or type(value).__name__ not in ("Tensor", "Parameter"):
        return False
    return not (value.is_nested or value.is_meta or value.is_quantized) and str(value.layout) == "torch.strided"


def _share_memory(a: Any, b: Any) -> bool:
    return bool(a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())


def _is_named_a_mask(name: str) -> bool:
    return bool(KEEPS.search(name) or HIDES.search(name))


def _entries(value: Any) -> list[tuple[str | None, Any]]:
    held = (
        value if type(value) is dict else vars(value).get("data") if type(value).__name__ == "BatchEncoding" else None
    )
    if isinstance(held, Mapping) and len(held) <= MOST_ENTRIES:
        return [(key, each) for key, each in held.items() if isinstance(key, str) and _is_plain(each)]
    return [(None, value)] if _is_plain(value) else []


def _arguments(event: Event) -> Iterator[tuple[str, Any]]:
    """The tensors of a module's call, by name. A global hook is not given the keywords."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    code = getattr(inspect.unwrap(event.subject.forward), "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    given = {names[i] if i < len(names) else f"argument {i + 1}": value for i, value in enumerate(event.arguments)}
    for name, value in (given | (frame.f_locals.get("kwargs", {}) if frame else {})).items():
        yield from ((key or name, tensor) for key, tensor in _entries(value))


def _rows_of(tensor: Any, name: str, axis: int | None = None) -> Rows | None:
    """A mask, numbers whose rows end in a run of one value, or vectors whose rows end in zeros."""
    if tensor.requires_grad or tensor.is_complex() or tensor.dim() not in (2, 3) or not tensor.numel():
        return None
    if math.prod(tensor.shape[:2]) > MOST_POSITIONS:
        return None
    if tensor.dim() == 3:
        if not tensor.is_floating_point():
            return None
        kind, values = "frames", tensor.any(2).cpu().long()
    else:
        is_binary = bool(((tensor == 0) | (tensor == 1)).all())
        if tensor.is_floating_point() and not is_binary:
            return None
        kind, values = "mask" if is_binary else "ids", tensor.cpu().long()
    if kind == "mask" and _is_named_a_mask(name) and axis != 0:
        return _named_mask(values, name)
    found = [_trailing(values, kind, each) for each in ((1, 0) if axis is None else (axis,))]
    return max(filter(None, found), key=lambda rows: int(rows.is_padding.sum()), default=None)


def _named_mask(values: Any, name: str) -> Rows | None:
    # Only torch's own name is sure to mean that true is hidden.
    pad = 0 if KEEPS.search(name) else 1 if "key_padding" in name else 1 - int(values[:, 0].mode().values)
    real = values != pad
    columns = real.any(0).nonzero()
    if len(columns) and not real[:, 0].all():
        return Rows("mask", pad, 1, (real.cumsum(1) > 0).sum(1).tolist(), ~real) if real[:, -1].all() else None
    return Rows("mask", pad, 1, (real.cumsum(1).argmax(1) + 1).tolist(), ~real) if len(columns) else None


def _trailing(values: Any, kind: str, axis: int) -> Rows | None:
    rows = values if axis else values.T
    if rows.shape[1] < NARROWEST:
        return None
    pad = 0 if kind == "frames" else 1 - int(rows[0, 0]) if kind == "mask" else int(rows[:, -1].mode().values)
    is_padding = (rows != pad).flip(1).cumsum(1).flip(1) == 0
    lengths = (~is_padding).sum(1).tolist()
    return Rows(kind, pad, axis, lengths, is_padding if axis else is_padding.T) if min(lengths) else None


def _relation(tensor: Any, name: str, rows: Rows) -> tuple[str, int, int] | None:
    """If the tensor can be cut where `rows` can: what it is, its padding's value, and the axis of its positions."""
    count = len(rows.lengths)
    if tensor.shape == (count,) and not tensor.is_floating_point():
        return ("lengths", 0, 0) if tensor.tolist() == rows.lengths else None
    if tensor.dim() not in (2, 3) or tensor.requires_grad:
        return None
    fits = (a for a in (rows.axis, 1 - rows.axis) if tensor.shape[1 - a] == count)
    # Inputs and targets may be cut from a tensor that is one longer.
    axis = next((a for a in fits if tensor.shape[a] - rows.width in (0, 1)), None)
    if axis is None:
        return None
    own = _rows_of(tensor, name, axis)
    if own and own.axis == axis:
        gaps = {a - b for a, b in zip(rows.lengths, own.lengths, strict=True)}
        if gaps == {0} or (own.width > rows.width and gaps <= {0, -1}):
            return own.kind, own.pad, axis
        if min(gaps) >= 0 and max(gaps) <= SLACK:
            return "shorter", own.pad, axis
    return ("other", 0, axis) if re.search("position|token_type|segment", name) else None


def _spans(shape: list[int], rows: Rows) -> bool:
    """Whether a layer's output has an entry for each position."""
    count = len(rows.lengths)
    return shape[0] == count * rows.width or (len(shape) > 2 and rows.width in shape and count in shape[:2])


def _selects(model: Any) -> str | None:
    for module in model.modules():
        kind = type(module)
        if kind.__name__ == "DataParallel":
            return None
        if kind.__module__.startswith("transformers.") and kind.__name__.endswith(("ForCausalLM", "LMHeadModel")):
            if "logits_to_keep" not in inspect.signature(kind.forward).parameters:
                return None
            return "positions" if hasattr(sys.modules[kind.__module__], "slice_logits_to_keep") else "columns"
    return None
