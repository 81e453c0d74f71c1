"""Counts a preview's would-be syncs, uploads and fp32 work by the user's line."""

import sys
from collections import Counter, defaultdict
from types import FrameType
from typing import Any

from ...model.base import Site
from ...model.device import WouldBe
from ..faults import PROBE_FOLDER
from ..hooks.dispatch import is_wrapper
from ..hooks.loops import Loops, Pass
from ..hooks.sites import Sites

READERS = ("torch.utils.tensorboard", "tensorboardX", "tqdm", "logging", "torch.distributions")
"""Libraries that read a value on any device. Others, such as optimizers, may do so only on their CPU path."""
MOVES = ("to", "cuda")
KINDS = ("syncs", "uploads", "fp32_math", "syncs_between_steps")


class Ledger:
    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.muted = False
        self.loops: Loops | None = None
        self._step_loop, self._step_count = "", 0
        self._around_steps: set[str] = set()
        self._calls: dict[str, Counter[Any]] = {kind: Counter() for kind in KINDS}
        self._turns: defaultdict[Any, set[int]] = defaultdict(set)
        """The steps in which each call was made, or the iterations of the loop beside them."""

    def follow(self, loops: Loops, step_loop: str) -> None:
        """Until then, nothing is counted."""
        self.loops, self._step_loop = loops, step_loop

    def note(self, kind: str, name: str, in_step: bool, pinned: bool) -> None:
        if self.muted or not self.loops:
            return
        if in_step:
            self._see_step(self.loops.stack)
        elif not (kind == "syncs" and self._rivals_the_steps(self.loops.stack)):
            return
        caller, user = _caller(), next(self.sites.frames(), None)
        module = "" if caller is user or kind == "fp32_math" else caller.f_globals.get("__name__", "?")
        if not user or (module and not (module.startswith(READERS) if kind == "syncs" else name in MOVES)):
            return
        site, kind = self.sites.of(user), kind if in_step else "syncs_between_steps"
        inside = next((reader for reader in READERS if module.startswith(reader)), module.partition(".")[0])
        key = site.file, site.line, site.call_end, name, inside, pinned and kind == "uploads"
        self._calls[kind][key] += 1
        turn = getattr(self.loops.observer, "steps", 0) if in_step else self.loops.stack[-1].done
        self._turns[kind, key].add(turn)

    def _see_step(self, stack: list[Pass]) -> None:
        for current in stack:
            if current.key not in self._around_steps and current.key == self._step_loop:
                self._step_count = current.length() or sys.maxsize
            self._around_steps.add(current.key)

    def _rivals_the_steps(self, stack: list[Pass]) -> bool:
        """Whether we are in a loop beside the steps that turns at least as often, as a rollout does."""
        if not (stack and self._step_count) or stack[-1].key in self._around_steps:
            return False
        return (stack[-1].length() or sys.maxsize) >= self._step_count

    def result(self, steps: int) -> dict[str, list[WouldBe]]:
        return {
            kind: [
                self._describe(kind, key, max(steps, 1))
                for key, _ in calls.most_common()
                if kind != "syncs_between_steps" or len(self._turns[kind, key]) > 1
            ]
            for kind, calls in self._calls.items()
        }

    def _describe(self, kind: str, key: Any, steps: int) -> WouldBe:
        file, line, end, name, inside, pinned = key
        return WouldBe(
            site=Site(file=file, line=line, call_end=end),
            name=name,
            calls_per_step=self._calls[kind][key] / steps,
            share_of_steps=min(1.0, len(self._turns[kind, key]) / steps),
            inside=inside or None,
            pinned=pinned,
        )


def _caller() -> FrameType:
    """The frame that made the intercepted call, or called a stand-in."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "__torch_function__" and _is_ours(frame):
        frame = frame.f_back
    while frame.f_back and is_wrapper(frame):
        frame = frame.f_back
    return frame


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(PROBE_FOLDER)
