"""Chooses the modules of a model that are worth checkpointing."""

from collections import defaultdict
from math import isqrt

from advisor.model.weighing import Block

LARGEST_SHARE = 0.3
"""A block that keeps more of the whole is divided, since its second pass would hold all that at once."""
SMALLEST_SHARE = 0.005


class Blocks:
    def __init__(self, modules: list[Block]) -> None:
        self.modules = modules
        self.children: defaultdict[str, list[Block]] = defaultdict(list)
        for module in modules[1:]:
            self.children[module.path.rpartition(".")[0]].append(module)
        self.kept_bytes = self._kept(modules[0]) if modules else 0
        self.segments: dict[str, int] = {}
        """For a flat `nn.Sequential`: the layers in each of its segments."""
        self.chosen = self._within(modules[0]) if self.kept_bytes else []
        """In the model's order. The early ones come first, as the later ones are freed before their second pass."""

    @property
    def has_batch_norm(self) -> bool:
        return any("BatchNorm" in each.type for each in self.modules)

    @property
    def inside_chosen(self) -> list[Block]:
        prefixes = tuple(f"{each.path}." if each.path else "" for each in self.chosen)
        return [each for each in self.modules if f"{each.path}.".startswith(prefixes)]

    def _kept(self, module: Block) -> int:
        """A container is not called itself."""
        return module.kept_bytes or sum(map(self._kept, self.children[module.path]))

    def _within(self, module: Block) -> list[Block]:
        parts, is_worth_it = self.children[module.path], self._saves(module) > SMALLEST_SHARE * self.kept_bytes
        if module.kept_bytes and module.kept_bytes <= LARGEST_SHARE * self.kept_bytes:
            return [module] * (is_worth_it and not module.works_in_place)
        inner = [block for part in parts for block in self._within(part)]
        if module.is_sequential and sum(map(self._saves, inner)) < module.kept_bytes / 2 and (length := _length(parts)):
            self.segments[module.path] = length
            return [module]
        is_better_whole = module.path and is_worth_it and sum(map(self._saves, inner)) < self._saves(module) / 2
        return [module] if is_better_whole and not module.works_in_place else inner

    def _saves(self, module: Block) -> int:
        if length := self.segments.get(module.path):
            ends = self.children[module.path][length - 1 :: length]
            return module.kept_bytes - sum(each.output_bytes or each.kept_bytes for each in ends)
        return module.kept_bytes - module.output_bytes

    def saved_bytes(self, chosen: list[Block]) -> int:
        """The last one's second pass takes back some, unless enough has been freed by then."""
        if not chosen:
            return 0
        last = chosen[-1]
        again = (
            last.kept_bytes
            * self.segments.get(last.path, 1)
            // (len(self.children[last.path]) if last.path in self.segments else 1)
        )
        freed = sum(each.kept_bytes for each in self.chosen[len(chosen) :])
        return sum(map(self._saves, chosen)) - max(0, again - freed)


def _length(layers: list[Block]) -> int | None:
    """No segment may begin with a layer that overwrites its input."""
    usual = max(2, isqrt(len(layers)))
    lengths = sorted(range(2, len(layers) // 2 + 1), key=lambda length: abs(length - usual - 0.1))
    return next((n for n in lengths if not any(each.works_in_place for each in layers[::n])), None)
