"""A node other than 0: it runs its share of the ranks whenever `leader.py` says so."""

import base64
import contextlib
from dataclasses import replace

from advisor.launch.downloads import keep_downloads
from advisor.launch.launcher import Among, Launcher
from advisor.launch.leader import RECORDING
from advisor.launch.link import Message, NodeLost
from advisor.launch.nodes import Joined
from advisor.launch.run import Run, RunFailed, TierUnavailable
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.model.scouting import Scouting
from advisor.patching.project import proof_digest
from advisor.probe.orders import from_json
from advisor.probe.process.server import remove_tree


class Follower:
    def __init__(self, joined: Joined, launcher: Launcher, job: Job) -> None:
        self.link, self.rank, self.launcher, self.job = joined.link, joined.rank, launcher, job
        self.runs: dict[str, Run] = {}
        self.scouts: set[str] = set()
        self.interruption: Message | None = None

    def serve(self) -> None:
        """Until node 0 has its report. If it ends without one, its reason is raised here too."""
        try:
            while (request := self.interruption or self.link.receive())["kind"] != "dismissed":
                self.interruption = None
                self.link.send("answer", number=request["number"], **self._answer(request))
        finally:
            for run in self.runs.values():
                run.end()
            self.link.close()
        if request["error"]:
            raise AdvisorError(f"Node 0 ended the check. {request['error']}")

    def _answer(self, request: Message) -> Message:
        try:
            return getattr(self, f"_on_{request['kind']}")(request) or {}
        except NodeLost:
            raise
        except AdvisorError as error:
            failed = {RunFailed: "run", TierUnavailable: "tier"}.get(type(error), "check")
            return {"error": str(error), "failed": failed}

    def _on_preload(self, request: Message) -> None:
        self.launcher.preload(request["packages"])

    def _on_share_cores(self, request: Message) -> None:
        self.launcher.share_cores(request["sharing"])

    def _on_take_input(self, _: Message) -> Message:
        return {"is_new": self.launcher.take_input()}

    def _on_compare(self, request: Message) -> None:
        for name, expected in request["digests"].items():
            path = self.job.root / name
            if not path.is_file() or proof_digest(name, path.read_bytes()) != expected:
                raise AdvisorError(f"Its {name} is not the same as node 0's. Give every node the same code.")

    def _on_start(self, request: Message) -> None:
        files = {name: None if text is None else base64.b64decode(text) for name, text in request["files"].items()}
        job = replace(self.job, arguments=tuple(request["arguments"]), files=files, preview=request["preview"])
        self.launcher.writable = request["writable"]
        self.launcher.start_forking(request["forks"])
        # How the run is isolated is not among what node 0 can say.
        orders, among = from_json(request["orders"]), Among(**request["among"] | {"node_rank": self.rank})
        self.runs[request["run"]] = self.launcher.start(job, orders, request["override_seeds"], among)
        if orders.mode == "scout":
            self.scouts.add(request["run"])

    def _on_wait(self, request: Message) -> Message | None:
        """Another request ends the wait: node 0 has seen a rank fail, or run out of time."""
        run = self.runs[request["run"]]
        run.timeout = request["timeout"]
        run.begin_waiting()
        try:
            while not (interruption := self.link.poll()):
                if state := run.poll([self.link.socket]):
                    return {"state": state, "crashed": run.failed}
        except TierUnavailable as error:
            self.launcher.fall_back(error)
            raise
        self.interruption = interruption
        return None

    def _on_pause(self, request: Message) -> None:
        self.runs[request["run"]].pause()

    def _on_resume(self, request: Message) -> None:
        self.runs[request["run"]].resume()

    def _on_recordings(self, request: Message) -> Message:
        paths = (path for path in self.runs[request["run"]].folder.iterdir() if RECORDING.fullmatch(path.name))
        return {"files": {path.name: base64.b64encode(path.read_bytes()).decode() for path in paths}}

    def _on_end(self, request: Message) -> Message:
        if run := self.runs.pop(request["run"], None):
            run.end()
            if request["run"] in self.scouts:
                with contextlib.suppress(RunFailed):  # it left no recording
                    keep_downloads(run.folder, run.recordings(Scouting)[0], self.launcher.downloads)
            remove_tree(str(run.folder))
        return {"held_back": [each.model_dump() for each in self.launcher.traffic.held_back]}
