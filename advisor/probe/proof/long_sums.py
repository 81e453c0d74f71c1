"""Makes a run add its long sums in double precision.

A sum over a whole vocabulary loses its smallest terms, and how many depends on the kernel that the number of rows
selects. No control shows that error, since it has the original's kernel.
"""

from typing import Any

from ..hooks.work import Event, Work

BLOCK = 512
SHORTEST = 16 * BLOCK


class ExactLongSums:
    """Applies to the fp32 matrix products of backward passes."""

    def __init__(self, work: Work) -> None:
        self.work = work
        work.before.append(self._before)
        work.after.insert(0, self._after)

    def _before(self, event: Event) -> None:
        if event.kind == "backward":
            event.notes["sums"] = _mode(self.work.torch).__enter__()

    def _after(self, event: Event) -> None:
        if mode := event.notes.pop("sums", None):
            mode.__exit__(None, None, None)


def _mode(torch: Any) -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    def is_long(left: Any, right: Any) -> bool:
        are_plain = all(each.layout == torch.strided and each.dtype == torch.float32 for each in (left, right))
        return are_plain and len(right) >= SHORTEST and not right.is_mps

    class Mode(TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if operator is not torch.ops.aten.mm.default or types or not is_long(*args):
                return operator(*args, **(kwargs or {}))
            blocks = zip(args[0].split(BLOCK, 1), args[1].split(BLOCK), strict=True)  # doubles take memory
            products: Any = sum(operator(left.double(), right.double()) for left, right in blocks)
            return products.float()

    return Mode()
