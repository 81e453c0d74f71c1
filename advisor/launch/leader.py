"""Node 0's launcher: each of its runs takes in the ranks of the other nodes, which `follower.py` serves."""

import base64
import contextlib
import itertools
import re
import select
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from advisor.launch.launcher import Among, Launcher, free_port
from advisor.launch.link import Link, Message, NodeLost
from advisor.launch.memory_guard import POLL_SECONDS
from advisor.launch.nodes import Followers
from advisor.launch.run import Run, RunFailed, State, TierUnavailable
from advisor.launch.traffic import Traffic
from advisor.model.base import AdvisorError
from advisor.model.job import Job, Tier
from advisor.model.report import HeldBack
from advisor.probe.orders import Orders, to_json

RECORDING = re.compile(r"(result|trace)\d+\.json")

_numbers = itertools.count()


class TierUnavailableThere(TierUnavailable):
    """A follower has moved on to its next tier, and the run can be tried again."""


class Question:
    """One question to every follower. Answers to earlier ones, which were given up, are passed over."""

    def __init__(self, links: Iterable[Link], kind: str, **fields: Any) -> None:
        self.open, self.number = list(links), next(_numbers)
        self.answers: list[Message] = []
        for link in self.open:
            link.send(kind, number=self.number, **fields)

    def collect(self, seconds: float = 0) -> None:
        for link in list(self.open):
            while (answer := link.poll()) and answer["number"] != self.number:
                pass
            if answer and "error" in answer:
                kind = {"run": RunFailed, "tier": TierUnavailableThere}.get(answer["failed"], AdvisorError)
                raise kind(f"{link.name}: {answer['error']}")
            if answer:
                self.open.remove(link)
                self.answers.append(answer)
        if self.open:
            select.select([link.socket for link in self.open], [], [], seconds)

    def all_answers(self) -> list[Message]:
        while self.open:
            self.collect(POLL_SECONDS)
        return self.answers


class SharedRun(Run):
    links: list[Link]
    traffic: Traffic

    def wait(self) -> State:
        request, here = Question(self.links, "wait", run=self.folder.name, timeout=self.timeout), None
        self.begin_waiting()
        while (request.open or not here) and not self.failed:
            here = here or self.poll([link.socket for link in request.open])
            request.collect(POLL_SECONDS if here else 0)
            self.failed |= any(answer["crashed"] for answer in request.answers)
        if not self.failed and {here, *(answer["state"] for answer in request.answers)} == {"paused"}:
            return "paused"
        for answer in self._ask("recordings"):
            for name in filter(RECORDING.fullmatch, answer["files"]):
                (self.folder / name).write_bytes(base64.b64decode(answer["files"][name]))
        return "done"

    def pause(self) -> None:
        super().pause()
        self._ask("pause")

    def resume(self) -> None:
        self._ask("resume")
        super().resume()

    def end(self) -> None:
        request = Question(self.links, "end", run=self.folder.name)
        super().end()
        with contextlib.suppress(NodeLost):  # the next question will say so
            self.traffic.on_other_nodes = [
                HeldBack(**each) for answer in request.all_answers() for each in answer["held_back"]
            ]

    def _ask(self, kind: str) -> list[Message]:
        return Question(self.links, kind, run=self.folder.name).all_answers()


def _encoded(content: bytes | None) -> str | None:
    return None if content is None else base64.b64encode(content).decode()


class Leader(Launcher):
    def __init__(self, followers: Followers, tier: Tier | None, timeout: float, **options: Any) -> None:
        super().__init__(tier, timeout, **options)
        self.nodes, self.links = followers.nodes, list(followers.links.values())

    def preload(self, packages: list[str]) -> None:
        super().preload(packages)
        Question(self.links, "preload", packages=packages).all_answers()

    def share_cores(self, sharing: bool) -> None:
        super().share_cores(sharing)
        Question(self.links, "share_cores", sharing=sharing).all_answers()

    def take_input(self) -> bool:
        there = Question(self.links, "take_input").all_answers()
        return super().take_input() or any(answer["is_new"] for answer in there)

    def fall_back(self, error: TierUnavailable) -> None:
        if not isinstance(error, TierUnavailableThere):
            super().fall_back(error)

    def require_same_files(self, digests: dict[str, str]) -> None:
        Question(self.links, "compare", digests=digests).all_answers()

    def start(self, job: Job, orders: Orders, override_seeds: bool = False, among: Among | None = None) -> Run:
        among = Among(free_port(self.nodes.address), self.nodes.address, self.nodes.count)
        run = super().start(replace(job, ranks=job.ranks // self.nodes.count), orders, override_seeds, among)
        request = Question(
            self.links,
            "start",
            run=run.folder.name,
            arguments=job.arguments,
            files={name: _encoded(content) for name, content in job.files.items()},
            preview=job.preview,
            orders=to_json(orders),
            override_seeds=override_seeds,
            among=vars(among),
            writable=self.writable,
            forks=self.forks,
        )
        try:
            request.all_answers()
        except BaseException:
            run.end()
            raise
        return run

    def _new_run(self, folder: Path, ranks: int) -> Run:
        run = SharedRun(folder, ranks, self.timeout, self.deadline)
        run.links, run.traffic = self.links, self.traffic
        return run
