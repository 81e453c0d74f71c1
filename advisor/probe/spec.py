"""What the launcher asks of one run."""

import json
import os
from dataclasses import dataclass

from .orders import Orders, from_json, to_json

FILE = "spec.json"


@dataclass
class Spec:
    orders: Orders
    target: str
    is_module: bool
    arguments: list[str]
    cwd: str
    root: str
    folder: str
    """The run's own scratch."""
    port: int
    token: str
    relay: str
    """The URL of the launcher's proxy, which decides what may leave the run."""
    proxy_variables: dict[str, str]
    """They send the requests of other programs through the relay."""
    tier: str
    downloads: str
    """A tree, laid out by absolute path, of what the first run downloaded."""
    compiled: str
    """torch's cache of compiled code, which the runs of one check share."""
    tapes: str
    """Where a gate run leaves its gradients for those that follow it."""
    writable: list[str]
    files: dict[str, str | None]
    """Patched sources: the real path, and the file that holds its new bytes, or None if the patch removes it."""
    hidden_variables: list[str]
    stdin: str | None = None
    ranks: int = 1
    """Those that we start on this machine."""
    rank_function: str | None = None
    """Where the script starts its ranks itself: the function that they run."""
    as_torchrun: bool = False
    nodes: int = 1
    node_rank: int = 0
    master_address: str = "127.0.0.1"
    master_port: int = 0
    shares_cores: bool = False
    override_seeds: bool = False
    preview: bool = False
    batch_divisor: int = 1
    evaluation_divisor: int = 1
    card_limit_bytes: int | None = None

    @property
    def mode(self) -> str:
        return self.orders.mode

    @property
    def path(self) -> str:
        return os.path.join(self.folder, FILE)

    @property
    def launches_ranks(self) -> bool:
        return self.ranks * self.nodes > 1 or (self.as_torchrun and not self.rank_function)

    @property
    def own_folders(self) -> list[str]:
        """Where writes are neither refused nor redirected."""
        return [self.folder, self.compiled, self.tapes]

    @classmethod
    def load(cls, path: str) -> "Spec":
        with open(path, encoding="utf-8") as file:
            fields = json.load(file)
        return cls(**fields | {"orders": from_json(fields["orders"])})

    def save(self, folder: str) -> None:
        """A late fork knows its `folder` by another name."""
        with open(os.path.join(folder, FILE), "w", encoding="utf-8") as file:
            json.dump(vars(self) | {"orders": to_json(self.orders)}, file)
