"""Gives every run the same random numbers. The script's own seeding wins, unless the gate says otherwise."""

import os
import random
from typing import Any

from ..hooks.imports import when_imported, wrap
from ..spec import Spec

_seeded: dict[str, int] = {}
"""The process whose seeds we set, and its seed."""


def seed_fork(rank: int) -> None:
    """A forked rank carries on with its parent's generators, except Python's own, which a fork seeds anew."""
    _seeded.update(pid=os.getpid(), base=_seeded["base"] + 1000 * rank)
    random.setstate(random.Random(_seeded["base"]).getstate())


def carry_on() -> None:
    """A late fork takes its parent's place."""
    _seeded["pid"] = os.getpid()


def seed_everything(spec: Spec, rank: int) -> None:
    _seeded.update(pid=os.getpid(), base=1000 * rank)
    entropy: dict[int, random.Random] = {}

    def is_ours() -> bool:
        return os.getpid() == _seeded["pid"]

    def take_over(owner: Any, name: str) -> None:
        getattr(owner, name)(_seeded["base"])
        override(owner, name)

    def override(owner: Any, name: str) -> None:
        if not spec.override_seeds:
            return

        @wrap(owner, name)
        def _(set_seed: Any, seed: Any = None, *args: Any, **kwargs: Any) -> Any:
            if is_ours() and isinstance(seed, int):  # a loader's workers derive their own
                seed = _seeded["base"]
            return set_seed(seed, *args, **kwargs)

    def seed_numpy(module: Any) -> None:
        take_over(module, "seed")

        @wrap(module.bit_generator, "randbits")  # reaches `default_rng()` without a seed
        def _(fresh: Any, bits: int) -> Any:
            source = entropy.setdefault(_seeded["base"], random.Random(_seeded["base"]))
            return source.getrandbits(bits) if is_ours() else fresh(bits)

    def seed_torch(torch: Any) -> None:
        take_over(torch, "manual_seed")  # which seeds the GPUs too
        for owner in (torch.random, torch.cuda, torch.cuda.random):
            override(owner, "manual_seed")
        for owner in (torch.cuda, torch.cuda.random):
            override(owner, "manual_seed_all")

    take_over(random, "seed")
    when_imported("numpy.random", seed_numpy)
    when_imported("torch", seed_torch)
