"""What the leading run tells those that follow it: its gradients, and where it skipped ahead.

A follower may read while the leader still writes, or long after it has ended.
"""

import contextlib
import json
import os
import pickle
import struct
import sys
import time
from collections.abc import Callable
from typing import Any

Entry = dict[str, Any]
Address = tuple[Any, ...]
Packed = tuple[Any, ...]
LENGTH = struct.Struct("<Q")


class Tape:
    def __init__(self, path: str, beat: Callable[[], None]) -> None:
        self.path, self.beat = path, beat
        self.bytes = 0
        self.ahead: list[Entry] = []
        """Entries that a follower has read and not used."""

    def write(self, entry: Entry) -> None:
        data = pickle.dumps(entry)
        with open(self.path, "ab") as file:
            self.bytes += file.write(LENGTH.pack(len(data)) + data)

    def find(self, address: Address) -> Entry | None:
        """The leader's decision at this place, if it passed there before its next update."""
        index = 0
        while (entry := self._at(index))["kind"] == "decision":
            if entry["address"] == address:
                return self.ahead.pop(index)
            index += 1
        return None

    def next_update(self) -> tuple[Entry, list[Entry]]:
        """The next update or the end, and the decisions before it that the follower never came to."""
        passed = []
        while self._at(0)["kind"] == "decision":
            passed.append(self.ahead.pop(0))
        return self.ahead[0] if self.ahead[0]["kind"] == "end" else self.ahead.pop(0), passed

    def _at(self, index: int) -> Entry:
        while len(self.ahead) <= index:
            if not self._read():
                self.beat()
                time.sleep(0.002)
        return self.ahead[index]

    def _read(self) -> bool:
        with contextlib.suppress(FileNotFoundError, struct.error), open(self.path, "rb") as file:
            file.seek(self.bytes)
            (size,) = LENGTH.unpack(file.read(LENGTH.size))
            if os.fstat(file.fileno()).st_size >= self.bytes + LENGTH.size + size:
                self.ahead.append(pickle.loads(file.read(size)))
                self.bytes = file.tell()
                return True
        return False


class Wishes:
    """The steps that a patched script asks the leader not to skip, because a condition of its own flips there."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._made: set[Address] = set()

    def add(self, address: Address) -> None:
        if address not in self._made:
            self._made.add(address)
            with open(self.path, "a", encoding="utf-8") as file:
                file.write(json.dumps(address) + "\n")

    def within(self, loop: Address) -> list[int]:
        with contextlib.suppress(FileNotFoundError), open(self.path, encoding="utf-8") as file:
            wished = [json.loads(line) for line in file if line.endswith("\n")]
            return [address[-1] for address in wished if tuple(address[:-1]) == loop]
        return []


def pack(tensor: Any, coarsely: bool = False) -> Packed:
    """Coarsely, only each value's sign is kept, in two bits. That still points downhill, and keeps zeros at zero."""
    torch = sys.modules["torch"]
    if tensor.is_sparse:
        merged = tensor.coalesce()
        return "sparse", tensor.shape, pack(merged.indices()), pack(merged.values())
    flat = tensor.detach().reshape(-1)
    if not coarsely or flat.is_complex():
        data = flat.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
        return "dense", tensor.shape, tensor.dtype, data
    size = float(flat.abs().sum(dtype=torch.float32)) / max(1, int(flat.count_nonzero()))
    codes = torch.constant_pad_nd((flat.sign() + 1).to(torch.uint8), (0, -len(flat) % 4)).view(4, -1)
    return "signs", tensor.shape, size, pack(codes[0] | codes[1] << 2 | codes[2] << 4 | codes[3] << 6)


def unpack(packed: Packed, device: Any) -> Any:
    torch = sys.modules["torch"]
    form, shape, first, second = packed
    if form == "sparse":
        return torch.sparse_coo_tensor(unpack(first, device), unpack(second, device), shape, check_invariants=False)
    if form == "dense":
        flat = torch.frombuffer(bytearray(second), dtype=first) if second else torch.empty(0, dtype=first)
        return flat.view(shape).to(device)
    bits = unpack(second, device)
    codes = torch.cat([bits >> shift & 3 for shift in (0, 2, 4, 6)])[: shape.numel()]
    return codes.float().sub_(1).mul_(first).view(shape)
