"""Follows results through the memory that holds them, to tell which ones reach anything."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...model.tape import TapedCall


@dataclass(eq=False, slots=True)
class Result:
    """Of one call. It holds no tensor."""

    place: int
    call: TapedCall
    sources: "list[Result]"
    step: int
    run: int = 0
    is_used: bool = False


class Reach:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.results: list[Result] = []
        self._holding: dict[int, tuple[Any, Result]] = {}
        """For the memory that is alive, by its id: the result that was last put there."""

    def memory_of(self, tensor: Any) -> Any:
        """Views share it."""
        is_plain = type(tensor) in (self.torch.Tensor, self.torch.nn.Parameter) and tensor.layout == self.torch.strided
        return tensor.untyped_storage() if is_plain and self.torch._C._has_storage(tensor) else tensor

    def result_in(self, memory: Any) -> Result | None:
        return self._holding[id(memory)][1] if id(memory) in self._holding else None

    def put(self, result: Result, memory: Any) -> None:
        key, holding = id(memory), self._holding
        holding[key] = weakref.ref(memory, lambda _: holding.pop(key, None)), result

    def use(self, results: Iterable[Result]) -> None:
        waiting = list(results)
        while waiting:
            if not (result := waiting.pop()).is_used:
                result.is_used = True
                waiting += result.sources

    def lose_sight(self) -> None:
        """Code that is not watched may use whatever is alive."""
        self.use(result for _, result in list(self._holding.values()))
        self._holding.clear()
