"""Takes the random draws out of a comparison, for a patch that may draw in another order or in fewer bits.

Each batch is made from a seed of its own, in whichever process. Dropout becomes a plain scaling, which still shows its
rate and its place. What this hides is checked apart: see `_sample_twice`, and the run of the patch as it is.
"""

import contextlib
import itertools
import random
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...model.gating import LoaderPass
from ..hooks.digests import digest, generator_kind, reachable
from ..hooks.imports import wrap

FIRST_LOSS_SCALE = 2.0**12
"""From its usual start, a scaler skips steps while it searches downwards, and only one version may have a scaler."""
ATTENTION_DROPOUT_POSITION = 4
REPEATS, REPEATING_PASSES = 3, 2
MOST_BATCHES = 1000


class Seeded(list[Any]):
    """The indices of a batch, with the seed from which to make it."""

    seed = 0


def random_state() -> int:
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    _, keys, position, *_ = numpy.get_state() if numpy else (0, b"", 0)
    checksum = zlib.crc32(b"".join([*(state.numpy().tobytes() for state in states), bytes(keys)]))
    return hash((checksum, position, random.getstate()[1]))


def reseed(seed: int, on_gpu: bool = False) -> None:
    torch = sys.modules["torch"]
    random.setstate(random.Random(seed).getstate())
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy.random"):
        numpy.set_state(numpy.RandomState(seed).get_state())
    if on_gpu and torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed)


@contextlib.contextmanager
def _apart(*seed: object) -> Iterator[None]:
    """Draws made in here come from `seed`, and leave the script's generators as they were."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    own, torchs, numpys = random.getstate(), torch.get_rng_state(), numpy and numpy.get_state()
    reseed(_seed(*seed))
    try:
        yield
    finally:
        random.setstate(own)
        torch.set_rng_state(torchs)
        if numpy:
            numpy.set_state(numpys)


def _seed(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


class FixedDraws:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.passes: list[LoaderPass] = []
        self._updates = self._passes_since_update = 0
        self._state: int | None = None
        self._first_indices: dict[int, tuple[Any, Any]] = {}
        self._passes_of: Counter[int] = Counter()
        self._pass: dict[str, Any] = {}
        loading = torch.utils.data.dataloader
        wrap(torch.nn.functional, "dropout")(_scaled)
        wrap(torch.nn.functional, "scaled_dot_product_attention")(_attend)
        # `torch.jit` knows a native function by its identity.
        attention = torch.nn.functional.scaled_dot_product_attention
        torch.jit._builtins._register_builtin(attention, "aten::scaled_dot_product_attention")
        wrap(torch.amp.GradScaler, "__init__")(_start_low)
        wrap(loading.DataLoader, "__iter__")(self._begin_pass)
        wrap(loading._BaseDataLoaderIter, "_reset")(self._reset)
        wrap(loading._BaseDataLoaderIter, "_next_index")(self._next_index)
        wrap(loading._BaseDataLoaderIter, "__next__")(self._next)
        seed_fetches(torch)

    def after_update(self) -> bool:
        """Gives the next step the same generators in every version. Returns whether the last one drew from them."""
        drew = self._state not in (None, random_state())
        self._updates, self._passes_since_update = self._updates + 1, 0
        reseed(_seed(self._updates), on_gpu=True)
        self._state = random_state()
        return drew

    def _begin_pass(self, begin: Any, loader: Any) -> Any:
        self._passes_since_update += 1
        self._pass = {"seed": _seed(self._updates, self._passes_since_update), "loader": loader, "repeats": None}
        with _apart("start", self._pass["seed"]):
            iterator = begin(loader)
        vars(iterator).setdefault("_advisor_pass", self._pass)
        return iterator

    def _reset(self, reset: Any, iterator: Any, *args: Any, **kwargs: Any) -> None:
        iterator._advisor_pass = self._pass
        reset(iterator, *args, **kwargs)

    def _next_index(self, next_index: Any, iterator: Any) -> Any:
        state = iterator._advisor_pass
        if state["repeats"] is None:
            state["repeats"] = self._sample_twice(iterator, state)
        if state["repeats"]:
            return state["repeats"].pop()
        indices = next_index(iterator)
        if type(indices) is list:
            state["asked"] = state.get("asked", 0) + (indices[:1] == [None])  # a stream has no indices
            indices = Seeded(indices)
            indices.seed = _seed(state["seed"], indices, state["asked"])
        return indices

    def _sample_twice(self, iterator: Any, state: dict[str, Any]) -> list[Any]:
        """The first passes open with the same samples, several times, drawn as the script would draw them.

        The script does not get these. Which of them are equal shows copied generators and frozen augmentation.
        """
        loader = state.pop("loader")
        if isinstance(loader.dataset, self.torch.utils.data.IterableDataset):
            return []
        if generator := getattr(loader.sampler, "generator", None):
            generator.manual_seed(state["seed"])
        with _apart("order", state["seed"]):
            batches = list(itertools.islice(iterator._sampler_iter, MOST_BATCHES))
        iterator._sampler_iter = itertools.chain(batches, iterator._sampler_iter)
        dataset = id(loader.dataset)
        self._passes_of[dataset] += 1
        if not batches or self._passes_of[dataset] > REPEATING_PASSES:
            return []
        first = self._first_indices.setdefault(dataset, (loader.dataset, batches[0]))[1]
        indices = [index for batch in batches for index in (batch if isinstance(batch, list) else [batch])]
        state["record"] = LoaderPass(
            update=self._updates,
            samples=len(indices) if len(batches) < MOST_BATCHES else None,
            has_duplicates=len(set(map(str, indices))) < len(indices),
            in_order=all(isinstance(b, int) and a < b for a, b in itertools.pairwise(indices)),
            repeats=[],
        )
        self.passes.append(state["record"])
        return [first] * REPEATS

    def _next(self, fetch: Any, iterator: Any) -> Any:
        state = iterator._advisor_pass
        with _apart("fetch", state["seed"], iterator._num_yielded):
            if state["repeats"] is None:
                state["repeats"] = self._sample_twice(iterator, state)
            if record := state.pop("record", None):
                record.repeats += [digest(fetch(iterator)) for _ in range(REPEATS)]
                iterator._num_yielded = 0
            return fetch(iterator)


def seed_fetches(torch: Any) -> None:
    """In whichever process makes the batch."""

    def fetch_seeded(fetch: Any, fetcher: Any, indices: Any) -> Any:
        if isinstance(indices, Seeded):
            if not hasattr(fetcher, "_advisor_generators"):
                held = reachable(fetcher.dataset).values()
                fetcher._advisor_generators = list({id(each): each for each in held if generator_kind(each)}.values())
            reseed(indices.seed)
            for number, generator in enumerate(fetcher._advisor_generators, 1):
                _reseed_own(generator, (indices.seed + number) % 2**32)
            indices = list(indices)
        return fetch(fetcher, indices)

    fetching = torch.utils.data._utils.fetch
    for fetcher in (fetching._MapDatasetFetcher, fetching._IterableDatasetFetcher):
        wrap(fetcher, "fetch")(fetch_seeded)


def _reseed_own(generator: Any, seed: int) -> None:
    kind = generator_kind(generator)
    if kind == "numpy":
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (generator.manual_seed if kind == "torch" else generator.seed)(seed)


def _scaled(_: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not training or not p:
        return input
    return input.mul_(1 - p / 2) if inplace else input * (1 - p / 2)


def _attend(attend: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) > ATTENTION_DROPOUT_POSITION:
        rate, rest = args[ATTENTION_DROPOUT_POSITION], args[ATTENTION_DROPOUT_POSITION + 1 :]
        return _scaled(None, attend(*args[:ATTENTION_DROPOUT_POSITION], 0.0, *rest, **kwargs), rate)
    rate = kwargs.pop("dropout_p", 0.0)
    return _scaled(None, attend(*args, **kwargs), rate)


def _start_low(start: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
    start(scaler, *args, **kwargs)
    if scaler.is_enabled():
        scaler._init_scale = min(scaler._init_scale, FIRST_LOSS_SCALE)
