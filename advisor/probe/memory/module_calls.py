"""Weighs each call of a module: what a block keeps for the backward pass, and what a call needs while it runs."""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...model.base import Site
from ...model.weighing import Block, WeighedCall, WeighedModel
from ..collectors.models import bindings_of
from ..faults import safely
from ..hooks.module_names import owner_on_the_stack
from ..hooks.sites import Sites
from ..hooks.work import Work, tensors_in
from .moments import Moments
from .split_evaluation import shared_rows

WORTH_SPLITTING_BYTES = 16 << 20
TESTED_ROWS = 3


@dataclass
class Open:
    tick: int
    held: dict[str, int]
    first_point: dict[str, int]


class ModuleCalls:
    def __init__(self, work: Work, sites: Sites, moments: Moments, tests_rows: bool, parts: int) -> None:
        self.tests_rows, self._worth_splitting = tests_rows, WORTH_SPLITTING_BYTES / parts
        self.torch, self.work, self.sites = work.torch, work, sites
        self.moments, self.storages = moments, moments.storages
        self.models: list[WeighedModel] = []
        self.blocks: dict[int, Block] = {}
        self.calls: dict[object, WeighedCall] = {}
        self.uses_batch_statistics = False
        self._roots: list[Any] = []
        self._open: list[Open] = []
        hooks = self.torch.nn.modules.module
        hooks.register_module_forward_pre_hook(lambda module, given: safely(partial(self.enter, module), given))
        hooks.register_module_forward_hook(
            lambda module, given, output: safely(partial(self._leave, module, given), output), always_call=True
        )

    def _is_watching(self) -> bool:
        return not self.storages.is_paused and bool(self.work.open) and self.work.open[-1].kind in ("forward", "loss")

    def enter(self, module: Any, given: Any) -> None:
        if not self._is_watching():
            return
        if not self._open and id(module) not in self.blocks and next(module.parameters(), None) is not None:
            self._meet((owner_on_the_stack(module) or [module])[0])
        self.moments.note_input(given)
        self.uses_batch_statistics |= module.training and isinstance(module, self.torch.nn.modules.batchnorm._BatchNorm)
        points = {device: len(curve) for device, curve in self.moments.stretch.curves.items()}
        self._open.append(Open(self.storages.tick, dict(self.storages.bytes), points))

    def _meet(self, root: Any) -> None:
        self._roots.append(root)
        has_switch = getattr(root, "supports_gradient_checkpointing", None) is True
        self.models.append(
            WeighedModel(
                type=type(root).__name__, names=bindings_of(root, self.sites), can_checkpoint_itself=has_switch
            )
        )
        for path, module in root.named_modules():
            code = getattr(type(module).__init__, "__code__", None)
            self.blocks[id(module)] = Block(
                model=len(self.models) - 1,
                path=path,
                type=type(module).__name__,
                file=code and self.sites.user_file(code.co_filename),
                kept_bytes=0,
                output_bytes=0,
                is_sequential=type(module) is self.torch.nn.Sequential,
                has_buffers=next(module.buffers(), None) is not None,
                works_in_place=getattr(next(_leaves(module), None), "inplace", False) is True,
            )

    def _leave(self, module: Any, given: Any, output: Any) -> None:
        if self.storages.is_paused or not self._open:
            return
        call, builds_a_graph = self._open.pop(), any(each.requires_grad for each in tensors_in(output))
        kept = sum(self.storages.bytes.values()) - sum(call.held.values())
        if builds_a_graph and (block := self.blocks.get(id(module))) and kept > block.kept_bytes:
            made = self.storages.of(next(tensors_in(output)))  # callers mostly drop the others, as attention weights
            block.kept_bytes, block.output_bytes = kept, made.bytes if made and made.born > call.tick else 0
        if output is not None and (site := self._direct_caller()):
            self._note_call(site, module, given, output, call, builds_a_graph)

    def _direct_caller(self) -> Site | None:
        frame: Any = sys._getframe(1)
        while frame and frame.f_code.co_name != "_wrapped_call_impl":
            frame = frame.f_back
        caller = frame and frame.f_back
        return self.sites.of(caller) if caller and self.sites.user_file(caller.f_code.co_filename) else None

    def _note_call(self, site: Site, module: Any, given: Any, output: Any, call: Open, builds_a_graph: bool) -> None:
        rises = (
            max(curve[call.first_point.get(device, 0) :], default=0) - call.held.get(device, 0)
            for device, curve in self.moments.stretch.curves.items()
        )
        key, working = (site.file, site.line, site.call_end), max(rises, default=0)
        known = self.calls.get(key)
        if not known or working > known.working_bytes:
            shapes = [self._shape(each) for each in given]
            trains = builds_a_graph and module.training
            is_tested = self.tests_rows and not (trains or self._open) and working > self._worth_splitting
            self.calls[key] = WeighedCall(
                site=site,
                type=type(module).__name__,
                shapes=shapes,
                output_shape=self._shape(output),
                tuple_rows=shared_rows(self.torch, output) if type(output) is tuple else None,
                working_bytes=working,
                builds_a_graph=builds_a_graph or bool(known and known.builds_a_graph),
                rows_are_independent=self._treats_rows_apart(module, given, output) if is_tested else None,
            )
        self.calls[key].builds_a_graph |= builds_a_graph

    def _shape(self, value: Any) -> list[int] | None:
        return list(value.shape) if isinstance(value, self.torch.Tensor) and not value.is_nested else None

    def _treats_rows_apart(self, module: Any, given: Any, output: Any) -> bool:
        rows = shared_rows(self.torch, output)
        few = [each[-TESTED_ROWS:] if (self._shape(each) or [0])[0] == rows else each for each in given]
        self.storages.is_paused = True
        try:
            with self.work.unseen(), self.torch.no_grad():
                pairs = list(zip(tensors_in(module(*few)), tensors_in(output), strict=True))
                return bool(rows) and all(_agree(alone, whole[-TESTED_ROWS:]) for alone, whole in pairs)
        except Exception:  # the model needs all of its rows
            return False
        finally:
            self.storages.is_paused = False


def _agree(alone: Any, whole: Any) -> bool:
    tolerance = (1e-3 if whole.element_size() > 2 else 3e-2) * whole.float().norm()
    return alone.shape == whole.shape and bool((alone.float() - whole.float()).norm() <= tolerance)


def _leaves(module: Any) -> Any:
    return (each for each in module.modules() if next(each.children(), None) is None)
