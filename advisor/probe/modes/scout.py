"""The first run: finds the loops that hold the work, and times their iterations with light hooks."""

import contextlib
import os
import sys
from collections import Counter, defaultdict
from time import perf_counter, process_time, time
from typing import Any

from ...model.scouting import LIBRARY_LOOP, Iteration, Loop, LoopPass, Scouting, WorkCount, WorkPath
from ..collectors.files import CONFIG_SUFFIXES
from ..hooks import machine
from ..hooks.device_clock import DeviceClock
from ..hooks.imports import when_imported, wrap
from ..hooks.loops import Observer, Pass
from ..hooks.setup_stretches import SetUpStretches
from ..hooks.work import Event, Work
from ..isolation.tiers import real_path
from ..orders import ScoutOrders
from ..process.channel import Message
from ..process.session import Session

KINDS = ("forward", "backward", "update")
PHASES = ("data", "forward", "backward", "update")
MOST_ITERATIONS = 3000
# Seconds that one pass may take: evaluation, training, and a loop around other loops.
EVALUATION_SECONDS, TRAINING_SECONDS, OUTER_SECONDS = 0.4, 1.5, 2.5
WORKER_READING_SECONDS = 0.3
RANK_ITERATIONS, RANK_OUTER_ITERATIONS = 16, 2
GLANCED_CALLS = 8
SET_BY_LIGHTNING = ("PYTORCH_NVML_BASED_CUDA_CHECK", "USE_LIBUV")
FRAMEWORK_VARIABLES = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "XDG_CACHE_HOME")


class Progress:
    """The state of a pass at its start, and at the start of its present iteration."""

    __slots__ = ("at_entry", "at_iteration", "busy", "entered", "fetched", "has_inner_work", "mark", "since", "trained")

    def __init__(self, totals: tuple[float, ...]) -> None:
        self.at_entry = self.at_iteration = totals
        self.entered = self.since = perf_counter()
        self.fetched = 0.0
        self.busy = self.trained = 0
        self.has_inner_work = False
        self.mark: int | None = None


class ScoutMode(Observer):
    lets_loops_doze = True

    def __init__(self, session: Session, orders: ScoutOrders) -> None:
        self.session, self.orders = session, orders
        self.totals: tuple[float, ...] = (0,) * (len(KINDS) + len(PHASES))
        self.paths: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        self.loops: defaultdict[str, Loop] = defaultdict(lambda: Loop(site=None, idle=0, iterations=[], passes=[]))
        self.first_work: float | None = None
        self.first_training: float | None = None
        self.first_work_time: float | None = None
        self.optimizers = self.workers = 0
        self.workers_read = 0.0, 0
        self.counted: dict[str, int] = {}
        self.idle: Counter[str] = Counter()
        self.environment, self.changed_environment = _variables(), False
        self.connected, self.read_in_setup = False, set[str]()
        self.configs = set[str]()
        self.setup = SetUpStretches(session.sites, lambda: bool(self.optimizers))
        self.work = Work(session.loops)
        self.device_clock = DeviceClock(self.work)
        self.work.before.append(self._begin)
        self.work.after.append(self._end)
        when_imported("torch", self._count_optimizers)
        sys.addaudithook(self._audit)

    def _count_optimizers(self, torch: Any) -> None:
        @wrap(torch.optim.Optimizer, "__init__")
        def _(original: Any, *args: Any, **kwargs: Any) -> None:
            self.optimizers += 1
            original(*args, **kwargs)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self.first_work is not None:
            return
        if event == "import" and arguments[0] in ("torch", "numpy"):
            if not {"torch", "numpy"} & sys.modules.keys():
                self.changed_environment = _variables() != self.environment
            elif "torch" not in sys.modules:
                self.changed_environment |= _variables() != self.environment
        elif event == "socket.connect" and isinstance(arguments[1], tuple):
            self.connected = True
        elif event in ("os.system", "subprocess.Popen"):
            self.connected |= any(tool in str(arguments) for tool in ("wget", "curl", "gdown", "aws ", "gsutil"))
        elif event == "open" and self.connected and isinstance(arguments[0], str) and not arguments[2] & 3:
            self.read_in_setup.add(os.path.abspath(arguments[0]))
        if event == "open" and str(arguments[0]).endswith(CONFIG_SUFFIXES) and not arguments[2] & 3:
            self.configs.add(os.path.abspath(arguments[0]))

    def _begin(self, event: Event) -> None:
        event.notes.update(started=perf_counter(), inner=0.0)
        if event.kind == "data":
            self.workers = max(self.workers, getattr(event.subject, "num_workers", 0))

    def _end(self, event: Event) -> None:
        now = perf_counter()
        seconds = now - event.notes["started"]
        if len(self.work.open) > 1:  # a closure, inside the optimizer's step
            self.work.open[-2].notes["inner"] += seconds
        totals = list(self.totals)
        totals[len(KINDS) + PHASES.index(event.kind.replace("loss", "forward"))] += seconds - event.notes["inner"]
        if event.kind in KINDS:
            totals[KINDS.index(event.kind)] += 1
            self._note_work(event.kind, now)
        self.totals = tuple(totals)
        if self.orders.stops_at_first_work and (totals[1] or totals[0] >= GLANCED_CALLS):
            self.session.finish()
        if event.kind == ("update" if self.optimizers else "backward") and len(self.work.open) == 1:
            self.session.loops.library_step()

    def _note_work(self, kind: str, now: float) -> None:
        self.paths[tuple(current.key for current in self.session.loops.stack)][kind] += 1
        if self.first_work is None:
            self.first_work, self.first_work_time = now, time()
            self.setup.end()
        if kind != "forward" and self.first_training is None:
            self.first_training = now
            for current in self.session.loops.stack:
                self.idle[current.key] += current.done - 1
                self.loops[current.key].iterations.clear()
        self.session.beat()

    def enter(self, current: Pass) -> None:
        current.notes = Progress(self.totals)
        if remaining := self.session.compiler.counts.get(current.key):
            frame = next(self.session.sites.frames())
            with contextlib.suppress(Exception):  # the bound may be unset, or no number
                self.counted[current.key] = max(0, int(eval(remaining, frame.f_globals, dict(frame.f_locals))))

    def proceed(self, current: Pass) -> bool:
        if current.notes is None:
            self.enter(current)
        if current.notes.at_iteration is self.totals and not current.notes.busy:
            current.notes.since, current.notes.fetched = perf_counter(), current.fetch_seconds * bool(current.done)
            return True
        self._record_iteration(current)
        if not current.notes.busy:
            return True
        if current.key not in self.orders.uncut_loops and current.key != LIBRARY_LOOP:
            return not self._seen_enough(current)
        if current.notes.busy >= 4 and self._is_overdue(current):
            self.session.finish()
        return True

    def _record_iteration(self, current: Pass) -> None:
        progress, now = current.notes, perf_counter()
        change = [after - before for before, after in zip(progress.at_iteration, self.totals, strict=True)]
        if progress.busy or any(change[: len(KINDS)]):
            if not progress.busy:
                progress.entered = now if _starts_slowly() else progress.since
            progress.busy += 1
            progress.trained += bool(change[1])
            iterations = self.loops[current.key].iterations
            if len(iterations) < MOST_ITERATIONS:
                mark = self.device_clock.mark()
                iterations.append(self._iteration(current, now, change))
                self.device_clock.book(iterations[-1], progress.mark, mark)
                progress.mark = self.device_clock.mark()
        progress.at_iteration, progress.fetched, progress.since = self.totals, current.fetch_seconds, perf_counter()

    def _iteration(self, current: Pass, now: float, change: list[float]) -> Iteration:
        faults, system_seconds = machine.faults_and_system_seconds()
        phases = dict(zip(PHASES, change[len(KINDS) :], strict=True))
        phases["data"] = max(phases["data"], current.fetch_seconds - current.notes.fetched)
        return Iteration(
            index=current.done - 1,
            seconds=now - current.notes.since,
            work=WorkCount(*map(int, change[: len(KINDS)])),
            phases=phases,
            faults=faults,
            system_seconds=system_seconds,
            cpu_seconds=process_time(),
            host_bytes=machine.resident_bytes(),
            worker_bytes=self._worker_bytes(current),
            device_bytes=machine.device_bytes(),
        )

    def _worker_bytes(self, current: Pass) -> int:
        """Read now and then: it takes milliseconds, in which the workers would get ahead."""
        if perf_counter() - self.workers_read[0] > WORKER_READING_SECONDS or current.done == 1:
            self.workers_read = perf_counter(), machine.workers_private_bytes()
        return self.workers_read[1]

    def _seen_enough(self, current: Pass) -> bool:
        progress = current.notes
        if current.done == current.length():
            return False
        if self.orders.has_several_ranks:  # ranks must agree, and their clocks do not
            return bool(progress.busy >= (RANK_OUTER_ITERATIONS if progress.has_inner_work else RANK_ITERATIONS))
        trains = self.totals[1] > progress.at_entry[1] or not self.optimizers
        allowed = OUTER_SECONDS if progress.has_inner_work else TRAINING_SECONDS if trains else EVALUATION_SECONDS
        fewest = 12 if trains and not progress.has_inner_work else 3
        if self.loops[current.key].passes:
            allowed, fewest = allowed / 2, 3
        elapsed = perf_counter() - progress.entered
        if self._is_overdue(current):
            fewest = 1 + _starts_slowly() if progress.has_inner_work else 2 if self.loops[current.key].passes else 3
            return bool(progress.busy >= fewest)
        if 0 < progress.trained < 3:  # updates are rare here, and a cycle shows only between them
            return False
        return bool((elapsed > allowed and progress.busy >= fewest) or (elapsed > 3 * allowed and progress.busy >= 3))

    def _is_overdue(self, current: Pass) -> bool:
        if self.orders.has_several_ranks:
            return bool(current.notes.busy >= 4 * RANK_ITERATIONS)
        since = self.first_training if self.optimizers else self.first_work
        allowed = self.orders.seconds
        if current.key == LIBRARY_LOOP and not self.session.loops.stack:
            allowed = 2 * OUTER_SECONDS
        return since is not None and perf_counter() - since > allowed

    def leave(self, current: Pass) -> None:
        progress = current.notes
        if self.first_training is None:
            self.idle[current.key] += current.done
        if progress.at_entry is self.totals or progress.at_entry[: len(KINDS)] == self.totals[: len(KINDS)]:
            return
        self.loops[current.key].passes.append(self._describe_pass(current, current.was_cut))
        stack = self.session.loops.stack
        if stack:
            stack[-1].notes.has_inner_work |= progress.busy > 1
        elif self.first_training is not None:
            self.session.save("stopped")  # what follows training may take long, and is not needed
            self.session.channel.send(Message("idle"))

    def _describe_pass(self, current: Pass, was_cut: bool) -> LoopPass:
        # A `while` loop's test runs in an iteration of ours, which then does no work.
        by_its_test = "|while|" in current.key and current.notes.at_iteration is self.totals
        length = (
            current.done - by_its_test if not was_cut else current.length() or self.counted.get(current.key) or None
        )
        trained = self.totals[1] > current.notes.at_entry[1]
        return LoopPass(done=current.done, length=length, told=current.length(), was_cut=was_cut, trained=trained)

    def _preloadable(self) -> list[str]:
        changed = _variables().items() ^ self.environment.items()
        is_configured = any(name.startswith(FRAMEWORK_VARIABLES) for name, _ in changed)
        names = self.orders.preloadable + ([] if is_configured else self.orders.frameworks)
        files = {name: getattr(sys.modules[name], "__file__", None) or "" for name in names if name in sys.modules}
        return [name for name, file in files.items() if not self.session.sites.user_file(file)]

    def result(self) -> Scouting:
        self.device_clock.settle()
        sites = self.session.compiler.loops
        loops: dict[str, Loop] = {
            key: Loop(site=sites.get(key), idle=self.idle[key], iterations=loop.iterations, passes=loop.passes)
            for key, loop in self.loops.items()
        }
        for current in self.session.loops.stack:
            if current.key in loops:
                running = self._describe_pass(current, was_cut=True)
                loops[current.key].passes = [*loops[current.key].passes, running]
        return Scouting(
            loops=loops,
            paths=[WorkPath(loops=list(path), **counts) for path, counts in self.paths.items()],
            optimizers=self.optimizers,
            setup_seconds=(self.first_training or self.first_work or perf_counter()) - self.session.started,
            peak_bytes=machine.peak_resident_bytes(),
            peak_device_bytes=machine.peak_device_bytes(),
            device_capacity_bytes=machine.device_capacity_bytes(),
            compiles=_compiles(),
            workers=self.workers,
            changed_environment=self.changed_environment,
            packages=self._preloadable(),
            sources=[*self.session.sites.sources(), *filter(None, map(self.session.sites.user_file, self.configs))],
            downloads_read=[real_path(self.session.spec, path) for path in self.read_in_setup],
            first_work_time=self.first_work_time,
            setup=self.setup.stretches[:],
        )


def _compiles() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters["stats"]["unique_graphs"])


def _starts_slowly() -> bool:
    """A first iteration that compiles, or picks a GPU's kernels, must not use up the time for the steady ones."""
    return _compiles() or bool(machine.used_gpus())


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in SET_BY_LIGHTNING}


observe = ScoutMode
