"""The first run: finds the loops that hold the work, and times their iterations with light hooks."""

import contextlib
import copy
import os
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from time import perf_counter, process_time, time
from typing import Any

from ...model.scouting import LIBRARY_LOOP, Iteration, Loop, LoopPass, Scouting, WorkCount, WorkPath
from ...model.timeline import Chore, Round, Timeline
from ..collectors.files import CONFIG_SUFFIXES
from ..hooks import machine
from ..hooks.chores import Chores
from ..hooks.device_clock import DeviceClock
from ..hooks.imports import when_imported, wrap
from ..hooks.loops import Observer, Pass
from ..hooks.model_methods import ModelMethods
from ..hooks.setup_stretches import SetUpStretches
from ..hooks.timeline import TimelineRecorder
from ..hooks.work import Event, Work
from ..isolation.tiers import real_path
from ..orders import ScoutOrders
from ..process.channel import Message
from ..process.session import Session

KINDS = ("forward", "backward", "update")
PHASES = ("data", "forward", "backward", "update")
FORWARD = len(KINDS) + PHASES.index("forward")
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

    __slots__ = (
        "at_entry",
        "at_iteration",
        "began",
        "busy",
        "entered",
        "fetched",
        "has_inner_work",
        "is_overtime",
        "left_out",
        "mark",
        "rounds",
        "since",
        "trained",
        "was_steered",
    )

    def __init__(self, totals: tuple[float, ...]) -> None:
        self.at_entry = self.at_iteration = totals
        self.began = self.entered = self.since = perf_counter()
        self.rounds: list[Round] = []
        self.left_out = 0.0
        """Seconds of the present iteration that went on a rehearsal."""
        self.is_overtime = self.was_steered = False
        """Whether this iteration is run only for a rehearsal, and whether one has been held in it."""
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
        self.loops: defaultdict[str, Loop] = defaultdict(_unseen_loop)
        self.first_work: float | None = None
        self.first_training: float | None = None
        self.first_work_time: float | None = None
        self.optimizers = self.workers = 0
        self.workers_read = 0.0, 0
        self.counted: dict[str, int] = {}
        self.idle: Counter[str] = Counter()
        self.optimizers_within: Counter[str] = Counter()
        self.models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.environment, self.changed_environment = _variables(), False
        self.connected, self.read_in_setup = False, set[str]()
        self.configs = set[str]()
        self.setup = SetUpStretches(session.sites, lambda: bool(self.optimizers))
        self.work = Work(session.loops)
        self.device_clock = DeviceClock(self.work)
        self.methods = ModelMethods(self.work, self.device_clock, self._add_forward_seconds)
        self.timeline = TimelineRecorder(session.sites, self.work)
        # Ranks must do the same, and a brief scout is only after the steps.
        may_rehearse = not orders.has_several_ranks and orders.seconds > OUTER_SECONDS
        self.chores = Chores(self, session.sites, session.loops, may_rehearse)
        session.compiler.readers.append(self.chores.branches.mark)
        self.chores.variables = session.compiler.variables
        self.work.before.append(self._begin)
        self.work.after.append(self._end)
        when_imported("torch", self._count_optimizers)
        sys.addaudithook(self._audit)

    def _count_optimizers(self, torch: Any) -> None:
        @wrap(torch.optim.Optimizer, "__init__")
        def _(original: Any, *args: Any, **kwargs: Any) -> None:
            self.optimizers += 1
            self.optimizers_within.update(current.key for current in self.session.loops.stack)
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
        elif event.kind == "forward":
            self.models[id(event.subject)] = event.subject

    def _add_forward_seconds(self, seconds: float) -> None:
        self.totals = (*self.totals[:FORWARD], self.totals[FORWARD] + seconds, *self.totals[FORWARD + 1 :])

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
            self.timeline.start_sampling()
        if kind != "forward" and self.first_training is None:
            self.first_training = now
            for current in self.session.loops.stack:
                self.idle[current.key] += current.done - 1
                self.loops[current.key].iterations.clear()
        self.session.beat()

    @contextlib.contextmanager
    def span(self, key: str, kind: Chore) -> Iterator[dict[str, Any]]:
        before, fields = self.totals, {"key": key, "kind": kind, "start": perf_counter()}
        try:
            yield fields
        finally:
            self.timeline.spans.append(fields | self._since(before))

    def _since(self, before: tuple[float, ...]) -> dict[str, Any]:
        """The fields of a span that ends now."""
        forward_seconds = self.totals[FORWARD] - before[FORWARD]
        return {"end": perf_counter(), "forward_seconds": forward_seconds, "trained": self.totals[1] > before[1]}

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """What happens meanwhile is on the timeline alone, so that the plan is that of the script's own course."""
        kept, cut = (self.totals, self.paths, self.loops), len(self.session.loops.cut)
        around = [(each.notes, each.notes.has_inner_work) for each in self.session.loops.stack if each.notes]
        modes = [(part, part.training) for model in self.models.values() for part in model.modules()]
        had_grad = self.work.torch.is_grad_enabled()
        self.paths, self.loops = defaultdict(Counter), defaultdict(_unseen_loop)
        started, mark = perf_counter(), self.device_clock.mark()
        try:
            yield
        finally:
            self.work.abandon()
            self.totals, self.paths, self.loops = kept
            del self.session.loops.cut[cut:]
            self.device_clock.left_out.update(range(mark, self.device_clock.mark() or mark) if mark else ())
            self.work.torch.set_grad_enabled(had_grad)
            for part, was_training in modes:
                part.training = was_training
            for progress, had_inner_work in around:
                progress.left_out += perf_counter() - started
                progress.entered += perf_counter() - started
                progress.has_inner_work, progress.was_steered = had_inner_work, True

    def enter(self, current: Pass) -> None:
        current.notes = Progress(self.totals)
        if remaining := self.session.compiler.counts.get(current.key):
            frame = next(self.session.sites.frames())
            with contextlib.suppress(Exception):  # the bound may be unset, or no number
                self.counted[current.key] = max(0, int(eval(remaining, frame.f_globals, dict(frame.f_locals))))

    def proceed(self, current: Pass) -> bool:
        if current.notes is None:
            self.enter(current)
        current.notes.was_steered = False
        if current.notes.at_iteration is self.totals and not current.notes.busy:
            current.notes.since, current.notes.fetched = perf_counter(), current.fetch_seconds * bool(current.done)
            return True
        self._record_iteration(current)
        if not current.notes.busy:
            return True
        if current.key not in self.orders.uncut_loops and current.key != LIBRARY_LOOP:
            return self._goes_on(current)
        if current.notes.busy >= 4 and self._is_overdue(current) and not self.chores.is_rehearsing:
            self.session.finish()
        return True

    def _goes_on(self, current: Pass) -> bool:
        """A loop that we have seen enough of gets one more iteration, if there is a chore in it to rehearse."""
        if current.notes.is_overtime:
            return current.done == current.length()
        if not self._seen_enough(current):
            return True
        current.notes.is_overtime = self.chores.arm(current)
        return bool(current.notes.is_overtime)

    def _record_iteration(self, current: Pass) -> None:
        self.methods.pause()
        progress, now = current.notes, perf_counter()
        change = [after - before for before, after in zip(progress.at_iteration, self.totals, strict=True)]
        if progress.busy or any(change[: len(KINDS)]):
            if not progress.busy:
                progress.entered = now if _starts_slowly() else progress.since
            progress.busy += 1
            progress.trained += bool(change[1])
            progress.rounds.append(self._round(current, now))
            iterations = self.loops[current.key].iterations
            if len(iterations) < MOST_ITERATIONS:
                mark = self.device_clock.mark()
                iterations.append(self._iteration(current, now, change))
                self.device_clock.book(iterations[-1], progress.mark, mark)
                progress.mark = self.device_clock.mark()
        progress.at_iteration, progress.fetched, progress.since = self.totals, current.fetch_seconds, perf_counter()
        progress.left_out = 0.0
        self.methods.resume()

    def _round(self, current: Pass, now: float) -> Round:
        progress = current.notes
        forward_seconds = self.totals[FORWARD] - progress.at_iteration[FORWARD]
        return Round(progress.since, now, current.fetch_seconds - progress.fetched, forward_seconds)

    def _iteration(self, current: Pass, now: float, change: list[float]) -> Iteration:
        faults, system_seconds = machine.faults_and_system_seconds()
        phases = dict(zip(PHASES, change[len(KINDS) :], strict=True))
        phases["data"] = max(phases["data"], current.fetch_seconds - current.notes.fetched)
        return Iteration(
            index=current.done - 1,
            start=current.notes.since,
            seconds=now - current.notes.since - current.notes.left_out,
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
        if progress.was_steered and not current.was_cut:  # by a `break` in a branch that was not due
            current.was_cut = True
            self.session.loops.cut.append(current.key)
        self.loops[current.key].passes.append(self._describe_pass(current, current.was_cut))
        self.timeline.spans.append(self._span_of(current, current.was_cut))
        stack = self.session.loops.stack
        if stack:
            stack[-1].notes.has_inner_work |= progress.busy > 1
        elif self.first_training is not None and not self.chores.is_rehearsing:
            started = perf_counter()
            self.session.save("stopped")  # what follows training may take long, and is not needed
            self.timeline.spans.append({"key": "", "kind": "probe", "start": started, "end": perf_counter()})
            self.session.channel.send(Message("idle"))

    def _describe_pass(self, current: Pass, was_cut: bool) -> LoopPass:
        # A `while` loop's test runs in an iteration of ours, which then does no work.
        by_its_test = "|while|" in current.key and current.notes.at_iteration is self.totals
        length = (
            current.done - by_its_test if not was_cut else current.length() or self.counted.get(current.key) or None
        )
        trained = self.totals[1] > current.notes.at_entry[1]
        return LoopPass(done=current.done, length=length, told=current.length(), was_cut=was_cut, trained=trained)

    def _span_of(self, current: Pass, was_cut: bool) -> dict[str, Any]:
        progress, site = current.notes, self.session.compiler.loops.get(current.key)
        rounds, length = progress.rounds[:], self._describe_pass(current, was_cut).length
        if progress.at_iteration[: len(KINDS)] != self.totals[: len(KINDS)]:  # left by `break`, or still running
            rounds.append(self._round(current, perf_counter()))
        return self._since(progress.at_entry) | {
            "key": current.key,
            "kind": "loop",
            "start": progress.began,
            "rounds": rounds,
            # Without the iterations before the first one that did any work.
            "length": length and length - max(0, current.done - len(rounds)) if was_cut else len(rounds),
            "was_cut": was_cut,
            "is_optional": bool(site and (site.file, site.line) in self.chores.branches.breaking_loops),
        }

    def _on_timeline(self, moment: float) -> float:
        return self.device_clock.caught_up(moment) - self.session.started

    def _timeline(self) -> Timeline | None:
        if self.first_work is None:
            return None
        running = [self._span_of(each, True) for each in reversed(self.session.loops.stack) if each.notes]
        worked = [span | {"is_running": True} for span in running if span["rounds"]]
        return self.timeline.result(self._on_timeline, self.first_work, worked, self.chores.periods())

    def _placed(self, iteration: Iteration) -> Iteration:
        placed = copy.copy(iteration)
        placed.start = self._on_timeline(iteration.start)
        return placed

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
            key: Loop(
                site=sites.get(key),
                variables=self.session.compiler.variables.get(key, []),
                idle=self.idle[key],
                iterations=[self._placed(each) for each in loop.iterations],
                passes=loop.passes,
                optimizers=self.optimizers_within[key],
            )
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
            timeline=self._timeline(),
        )


def _unseen_loop() -> Loop:
    return Loop(site=None, idle=0, iterations=[], passes=[])


def _compiles() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters["stats"]["unique_graphs"])


def _starts_slowly() -> bool:
    """A first iteration that compiles, or picks a GPU's kernels, must not use up the time for the steady ones."""
    return _compiles() or bool(machine.used_gpus())


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in SET_BY_LIGHTNING}


observe = ScoutMode
