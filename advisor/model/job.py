"""What is run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

Tier = Literal["overlay", "landlock", "mirror"]


@dataclass(frozen=True)
class Job:
    """A script or module with its arguments, and optionally patched sources to run in place of the real ones."""

    target: str
    arguments: tuple[str, ...]
    cwd: Path
    root: Path
    is_module: bool = False
    ranks: int = 1
    """The processes that train. Once a check has begun, those of all nodes."""
    files: Mapping[str, bytes | None] = field(default_factory=dict)
    """None for a file that this version does not have."""
    preview: bool = False
    rank_function: str | None = None
    """Where the script starts its ranks itself: the function that they run."""
    as_torchrun: bool = False
    """Whether even a lone rank gets torchrun's variables."""
    forks_late: bool = False
    """Whether it goes on from the snapshot of the original's set-up, where there is one."""
    batch_divisor: int = 1
    """For a job that does not run at its full size: by how much its batches are made smaller."""
    evaluation_divisor: int = 1
    """The same for a model's calls without gradients, which are then run in parts."""
    host_limit_bytes: int | None = None
    card_limit_bytes: int | None = None

    @property
    def command(self) -> list[str]:
        return [*["-m"] * self.is_module, self.target, *self.arguments]

    @property
    def is_shrunk(self) -> bool:
        return self.batch_divisor > 1 or self.evaluation_divisor > 1

    def at_full_size(self) -> "Job":
        return replace(self, batch_divisor=1, evaluation_divisor=1)

    def patched(self, files: Mapping[str, bytes | None], options: dict[str, str]) -> "Job":
        return replace(self, files=files, arguments=with_options(self.arguments, options))


@dataclass(frozen=True)
class Nodes:
    """The machines of one job, as torchrun's options name them."""

    count: int
    rank: int | None
    """None leaves it open: the node that can listen on the address leads, and the others are numbered as they join."""
    address: str
    port: int
    job_id: str = ""


def with_options(arguments: tuple[str, ...], options: dict[str, str]) -> tuple[str, ...]:
    """Give each option its new value, as `--name value`, `--name=value` or Hydra's `name=value`."""
    words = list(arguments)
    for flag, value in options.items():
        spaced = [index + 1 for index, word in enumerate(words[:-1]) if word == flag]
        joined = [index for index, word in enumerate(words) if word.startswith(f"{flag}=")]
        for index in spaced:
            words[index] = value
        for index in joined:
            words[index] = f"{flag}={value}"
        if not spaced and not joined:
            words += [flag, value] if flag.startswith("-") else [f"{flag}={value}"]
    return tuple(words)
