"""Brings the nodes of one job together. Node 0 listens on the address that the user gave, and the others call it."""

import contextlib
import hashlib
import json
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Self

from advisor.launch.link import SECRET_VARIABLE, Link, Message, NodeLost
from advisor.model.base import AdvisorError
from advisor.model.job import Job, Nodes

GREETING_SECONDS = 5
NO_SECRET = (
    f"Warning: {SECRET_VARIABLE} is not set, so anyone on this network could pose as a node, and have code run as you. "
    "Set it to the same random text on every node."
)


@dataclass
class Followers:
    """The other nodes, as node 0 sees them. Leaving the block tells them how the check ended."""

    nodes: Nodes
    links: dict[int, Link] = field(default_factory=dict)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.dismiss(error)

    def dismiss(self, error: BaseException | None) -> None:
        reason = error and (str(error) if isinstance(error, AdvisorError) else "It was interrupted.")
        for link in self.links.values():
            link.send("dismissed", error=reason)
            link.close()


@dataclass(frozen=True)
class Joined:
    """What a follower has: its link to node 0, and its own number."""

    link: Link
    rank: int


def meet(nodes: Nodes, job: Job, seconds: float, progress: Callable[[str], None]) -> Followers | Joined:
    terms, deadline, place = _terms(nodes, job), time.monotonic() + seconds, f"{nodes.address}:{nodes.port}"
    if not (secret := os.environ.get(SECRET_VARIABLE, "")):
        progress(NO_SECRET)
    if listener := _listen(nodes):
        progress(f"Waiting on {place} for the other nodes")
        with listener:
            return _gather(listener, nodes, terms, deadline, secret)
    progress(f"Joining node 0 at {place}")
    return _join(nodes, terms, deadline, secret)


def _terms(nodes: Nodes, job: Job) -> dict[str, str]:
    """What all nodes must agree on. Only digests travel, since arguments may hold secrets."""
    terms = {
        "version of train-advisor": version("train-advisor"),
        "--nnodes": nodes.count,
        "--nproc-per-node": job.ranks,
        "--rdzv-id": nodes.job_id,
        "script": job.target if job.is_module else (job.cwd / job.target).read_bytes().hex(),
        "list of the script's arguments": job.arguments,
    }
    return {name: hashlib.sha256(json.dumps(value).encode()).hexdigest() for name, value in terms.items()}


def _listen(nodes: Nodes) -> socket.socket | None:
    if nodes.rank:
        return None
    try:
        return socket.create_server((nodes.address, nodes.port))
    except OSError as error:
        if nodes.rank is None:
            return None
        raise AdvisorError(
            f"Node 0 cannot listen on {nodes.address}:{nodes.port}: {error.strerror}. "
            "Give an address of this machine as --master-addr, and a free --master-port."
        ) from error


def _gather(listener: socket.socket, nodes: Nodes, terms: dict[str, str], deadline: float, secret: str) -> Followers:
    followers = Followers(nodes)
    try:
        while free := [rank for rank in range(1, nodes.count) if rank not in followers.links]:
            listener.settimeout(max(0.01, deadline - time.monotonic()))
            try:
                link = Link(listener.accept()[0], "A caller", secret, "leader")
            except TimeoutError:
                raise AdvisorError(
                    f"Node {free[0]} did not join in time. Start the same command on every node, with the same "
                    f"{SECRET_VARIABLE}, or raise --timeout."
                ) from None
            if hello := _greeting(link):
                _admit(followers, link, hello, terms, free)
    except BaseException as error:
        followers.dismiss(error)
        raise
    return followers


def _greeting(link: Link) -> Message | None:
    """Whatever else calls this port is hung up on."""
    until = time.monotonic() + GREETING_SECONDS
    with contextlib.suppress(NodeLost):
        while time.monotonic() < until:
            if (hello := link.poll(0.25)) and hello["kind"] == "hello" and isinstance(hello.get("terms"), dict):
                return hello
    link.close()
    return None


def _admit(followers: Followers, link: Link, hello: Message, terms: dict[str, str], free: list[int]) -> None:
    rank = hello.get("rank") or free[0]
    problems = [f"has another {name} than node 0" for name in terms if hello["terms"].get(name) != terms[name]]
    problems += [] if rank in free else ["joined twice: give each node its own --node-rank"]
    if problems:
        error = AdvisorError(f"Node {rank} {problems[0]}.")
        Followers(followers.nodes, {0: link}).dismiss(error)
        raise error
    link.name, followers.links[rank] = f"Node {rank}", link
    link.send("welcome", rank=rank)


def _join(nodes: Nodes, terms: dict[str, str], deadline: float, secret: str) -> Joined:
    while True:
        try:
            link = Link(
                socket.create_connection((nodes.address, nodes.port), GREETING_SECONDS), "Node 0", secret, "follower"
            )
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise AdvisorError(
                    f"Node 0 did not answer at {nodes.address}:{nodes.port} in time ({error.strerror or error}). "
                    "Start the same command there, or raise --timeout."
                ) from error
            time.sleep(0.25)
    link.send("hello", rank=nodes.rank, terms=terms)
    try:
        answer = link.receive()
    except NodeLost as error:
        link.close()
        raise AdvisorError(f"{error} Is {SECRET_VARIABLE} the same here as on node 0?") from error
    if answer["kind"] != "welcome":
        link.close()
        raise AdvisorError(answer.get("error") or f"{nodes.address}:{nodes.port} is not an advisor.")
    return Joined(link, answer["rank"])
