"""What every command is given, by the CLI or by the API."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from advisor.inputs.settings import CheckSettings
from advisor.launch.launcher import Launcher
from advisor.launch.leader import Leader
from advisor.launch.nodes import Followers
from advisor.model.job import Job
from advisor.model.report import Report


@dataclass(frozen=True)
class Invocation:
    settings: CheckSettings
    out: Path | None = None
    progress: Callable[[str], None] = lambda _: None
    stdin: int | None = None
    """A file descriptor whose content every run gets."""
    followers: Followers | None = None
    """The other nodes, which run their share of the ranks."""
    started: float = field(default_factory=time.monotonic)

    def launcher(self) -> Launcher:
        settings, kind = self.settings, partial(Leader, self.followers) if self.followers else Launcher
        return kind(
            settings.isolation,
            settings.timeout,
            allowed_hosts=settings.allow_host,
            stdin=self.stdin,
            progress=self.progress,
        )

    def on_all_nodes(self, job: Job) -> Job:
        return replace(job, ranks=job.ranks * self.followers.nodes.count) if self.followers else job

    def report(self, **fields: Any) -> Report:
        seconds = time.monotonic() - self.started
        return Report(advisor_version=version("train-advisor"), created=datetime.now(UTC), seconds=seconds, **fields)
