"""Gives every run the same random numbers. The script's own seeding wins, unless the gate says otherwise."""

import os
import random
from typing import Any

from .imports import when_imported, wrap
from .spec import Spec


def seed_everything(spec: Spec, rank: int) -> None:
    pid, base = os.getpid(), spec.seed_offset + 1000 * rank

    def take_over(owner: Any, name: str) -> None:
        getattr(owner, name)(base)
        if not (spec.seed_offset or spec.override_seeds):
            return

        @wrap(owner, name)
        def _(set_seed: Any, seed: Any = None, *args: Any, **kwargs: Any) -> Any:
            if os.getpid() == pid and isinstance(seed, int):  # a loader's workers derive their own
                seed = base if spec.override_seeds else (seed + spec.seed_offset) % 2**32
            return set_seed(seed, *args, **kwargs)

    def seed_numpy(module: Any) -> None:
        take_over(module, "seed")
        entropy, fresh = random.Random(base), module.bit_generator.randbits
        # Reaches `default_rng()` without a seed.
        module.bit_generator.randbits = lambda bits: entropy.getrandbits(bits) if os.getpid() == pid else fresh(bits)

    take_over(random, "seed")
    when_imported("numpy.random", seed_numpy)
    when_imported("torch", lambda torch: take_over(torch, "manual_seed"))
