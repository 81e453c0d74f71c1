"""Takes a run through a long job in a few steps. The leader chooses what to skip, and followers skip the same."""

import math
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any, Literal

from ...model.gating import FinishedLoop, Skip, Unreached
from ..frameworks.followed import COUNTERS, EPOCH
from ..hooks.loops import Observer, Pass
from ..hooks.work import Event
from ..orders import GateOrders
from ..process.session import Session
from . import carried
from .census import Census
from .conditions import Condition
from .course import Course, Totals
from .coverage import LineCoverage
from .draws import random_state
from .forecast import Forecast, Reading, Stop, Trends
from .itinerary import GO_ON, Itinerary, Move
from .skipping import Skipper
from .tape import Address, Entry, Tape, Wishes

SHORTEST_DRAIN_SECONDS = 2
MOST_LOOPS = 2000


class FastForward(Observer):
    def __init__(
        self, session: Session, orders: GateOrders, tape: Tape, wishes: Wishes, census: Census, coverage: LineCoverage
    ) -> None:
        self.session, self.orders, self.tape, self.wishes = session, orders, tape, wishes
        self.coverage, self.carried = coverage, carried.Carried(session.sites, census, coverage.fetched, self._take)
        self.forecast, self.skipper = Forecast(coverage.is_unexplored), Skipper(session.beat)
        self.itinerary = Itinerary(
            self.orders.seconds, self.orders.every_step_seconds, session.started + self.orders.limit_seconds
        )
        self.totals = Totals()
        self.is_leader: bool = self.orders.role == "leader"
        self.on_training_end: Callable[[], None] = lambda: None
        self.skips: list[Skip] = []
        self.unreached: list[Unreached] = []
        """Parts of the job that this run should have reached, and did not."""
        self.finished: list[FinishedLoop] = []
        self.outlasted = False
        """Whether this follower came to an update after the leader's job had ended."""
        self._changed_before: dict[str, dict[str, bool]] = {}
        self._working: set[str] = set()
        self._slow_to_skip: set[str] = set()
        self._trainings = self._decisions = 0
        self._evaluations = 0, 0
        self._is_skipping = False
        coverage.on_condition = self._note
        session.compiler.readers += [coverage.learn, self.carried.learn]

    @property
    def courses(self) -> list[Course]:
        return [current.notes for current in self.session.loops.stack if current.notes]

    def place(self) -> list[tuple[int, int | None]]:
        return [(course.loop.done, course.loop.length()) for course in self.courses]

    def count(self, event: Event, may_train: bool) -> None:
        """A model call or a backward pass that has ended."""
        if event.kind in ("forward", "backward"):
            self.session.beat()
            self.itinerary.begin()
            trains = event.kind == "forward" and may_train and event.subject.training
            counted = "backwards" if event.kind == "backward" else "training_calls" if trains else "evaluations"
            self.totals = self.totals._replace(**{counted: getattr(self.totals, counted) + 1})

    def _note(self, condition: Condition, left: float, right: Any) -> None:
        if not self._is_skipping:
            for key in self.forecast.note(condition, left, right):
                for course in self.courses:
                    course.trends.in_this_step.setdefault(key, Reading(course.loop.done - 1, left, right))

    def enter(self, current: Pass) -> None:
        current.notes = Course(current, self.totals, Trends(current.key))

    def proceed(self, current: Pass) -> bool:
        course: Course | None = current.notes
        if course and not current.done and current.key in self._working:
            course.snapshot = self.carried.snapshot(COUNTERS.get(current.key, []))
        if not course or course.at_step is self.totals or not (kind := course.work_since_step(self.totals)):
            return True
        self.session.beat()
        sys.settrace(None)  # until the next step begins
        self._end_step(course, kind)
        before, course.snapshot = course.snapshot, self.carried.snapshot(COUNTERS.get(current.key, []))
        moving = carried.changed(before or {}, course.snapshot)
        earlier = self._changed_before.get(current.key, moving)  # a rare event, or a reset, must not be repeated
        steady = {path for path, _ in moving.items() & earlier.items()}
        if before is not None:
            self._changed_before[current.key] = moving
        stops = self.forecast.stops(course.trends, current.done, course.cycle)
        self._is_skipping = True
        try:
            decision = self._lead(course, stops, before is not None) if self.is_leader else self._follow(course, stops)
            if decision and decision["skips"]:
                self._note_skip(
                    course, decision, stops, self._move_on(course, before or {}, set(moving), steady, decision)
                )
        finally:
            self._is_skipping = False
        course.at_step, course.step_began_at, course.step_began = self.totals, current.done, time.perf_counter()
        self.coverage.begin_step()
        return not (decision and decision["ending"] == "cut")

    def _move_on(
        self, course: Course, before: carried.Snapshot, moving: set[str], steady: set[str], decision: Entry
    ) -> dict[str, Any]:
        now = course.snapshot or {}
        if not self.orders.makes_up_steps:
            counters = self.forecast.counter_names()
            kept = {
                path for path in steady if now[path].kind in ("scheduler", "iterator") or course.loop.key in COUNTERS
            }
            steady = kept | {p for p in steady if type(now[p].value) is int and carried.name_at(p) in counters}
        return {
            "moved": sorted({name for path in moving for name in path.split("/")[1:]}),
            "stores": self.carried.stores([now[path] for path in moving]),
            "rates": self.carried.move_on(before, now, steady, int(decision["steps"])),
        }

    def _take(self, iterator: Any, name: str, count: int) -> None:
        """Batches that the script fetches by hand. The leader takes those that it has time for, and followers too."""
        address = ("fetched", self.totals.updates, name)
        given = None if self.is_leader else self.tape.find(address)
        count, seconds = (given["steps"], math.inf) if given else (count, SHORTEST_DRAIN_SECONDS)
        taken, _ = self.skipper.take(iterator, count, seconds)
        if self.is_leader:
            self.tape.write({"kind": "decision", "address": address, "skips": False, "steps": taken})

    def _end_step(self, course: Course, kind: str) -> None:
        if kind != course.kind:
            course.kind, course.steps, course.ran, course.seconds = kind, 0, 0, []
        course.cycle = course.loop.done - course.step_began_at or 1
        course.steps, course.ran = course.steps + 1, course.ran + 1
        course.seconds.append(time.perf_counter() - course.step_began)
        self.forecast.end_step(course.trends, course.cycle)
        if kind == "training" and len(self.courses) == 1 and (length := course.loop.length()):
            self.forecast.look_to_the_end(course.trends, course.loop.done, length)
        self._working.add(course.loop.key)
        for condition in self.forecast.left_behind:
            self._note_unreached("counter", f"the counter that {condition} tests could not be moved on")
        self.forecast.left_behind.clear()

    def _address(self, course: Course) -> Address:
        """Loops are matched by the work done so far, and not by their names or their order in the code."""
        if self._evaluations[0] != self.totals.updates:
            self._evaluations = self.totals.updates, 0
        count = self._trainings if course.kind == "training" else "{} {}".format(*self._evaluations)
        return course.kind, count, *(each.steps * (each.kind == course.kind) for each in self.courses)

    def _lead(self, course: Course, stops: list[Stop], is_ready: bool) -> Entry:
        address, left = self._address(course), course.iterations_left
        move = self._agreed(course, lambda: self._choose(course, address, stops) if is_ready else GO_ON)
        patience = self._patience(course, stops)
        taken, ran_out = self.skipper.skip(course.loop, move.iterations, patience) if move.iterations else (0, False)
        is_cut = move.ends_loop or (taken < move.iterations and not ran_out)
        if is_cut and not move.ends_loop:
            self._slow_to_skip.add(course.loop.key)
        decision = {
            "kind": "decision",
            "address": address,
            "skips": move != GO_ON,
            "steps": (left if is_cut and left is not None else taken) / course.cycle,
            "ending": "cut" if is_cut else "exhausted" if ran_out else None,
            "steps_left": None if left is None else math.ceil(left / course.cycle),
        }
        self.tape.write(decision)
        return decision

    def _patience(self, course: Course, stops: list[Stop]) -> float:
        """For how long to take items from an iterator that makes each one, before the loop is left instead."""
        if _store() is not None or not course.is_over_batches:
            return math.inf
        if any(stop.is_needed for stop in stops):
            return max(SHORTEST_DRAIN_SECONDS, self.itinerary.seconds / 3)
        return 0 if course.loop.key in self._slow_to_skip else max(SHORTEST_DRAIN_SECONDS, 2 * course.step_seconds)

    def _choose(self, course: Course, address: Address, stops: list[Stop]) -> Move:
        key = course.loop.key
        is_uncut = key in self.orders.uncut_loops or (course.kind == "evaluation" and self.orders.uncut_evaluation)
        if is_uncut or course.has_unlike_items or (key == EPOCH and key not in COUNTERS):
            return GO_ON
        around = self.courses[:-1]
        if course.kind == "evaluation" and _store() is not None:  # not every rank may be here, so no clock decides
            left = course.iterations_left or 0
            return Move(left - 1) if course.ran > 2 and left > 8 and not course.holds_loops else GO_ON
        if self.itinerary.move(course, around, stops, []) == GO_ON:
            return GO_ON
        time.sleep(min(0.3, 0.05 * course.step_seconds) * self.orders.is_followed_live)  # for its wishes
        wished = [course.loop.done + (step - course.steps) * course.cycle for step in self.wishes.within(address[:-1])]
        return self.itinerary.move(course, around, stops, wished)

    def _agreed(self, course: Course, choose: Callable[[], Move]) -> Move:
        """Ranks exchange gradients in each step, so they must all skip the same ones. Rank 0 chooses."""
        store = _store()
        if store is None or course.kind != "training":
            return choose()
        self._decisions += 1
        if self.session.rank == 0:
            store.set(f"advisor/{self._decisions}", pickle.dumps(choose()))
        move: Move = pickle.loads(store.get(f"advisor/{self._decisions}"))
        return move

    def _follow(self, course: Course, stops: list[Stop]) -> Entry | None:
        address = self._address(course)
        needed = [stop for stop in stops if stop.is_needed]
        # Later ones may yet turn out needless, unless the leader is about to skip them.
        self._wish(course, address, needed[:1])
        decision = self.tape.find(address)
        if not decision or not decision["skips"]:
            return decision
        left, reached = course.iterations_left, course.loop.done + decision["steps"] * course.cycle
        self._wish(course, address, [stop for stop in needed if stop.iteration < reached])
        if course.kind == "evaluation" and decision["steps_left"] != (left and math.ceil(left / course.cycle)):
            self._note_unreached("evaluation", "the two versions evaluate in loops of different lengths")
        if decision["ending"] != "cut":
            taken, _ = self.skipper.skip(course.loop, round(decision["steps"] * course.cycle))
            return decision | {"steps": taken / course.cycle}
        if left is not None and decision["steps_left"] is not None:
            return decision | {"steps": left / course.cycle}
        return decision

    def _wish(self, course: Course, address: Address, stops: list[Stop]) -> None:
        for stop in stops if self.orders.role == "patched" and self.session.rank == 0 else []:
            self.wishes.add((*address[:-1], course.steps + (stop.iteration - course.loop.done) // course.cycle))

    def _note_skip(self, course: Course, decision: Entry, stops: list[Stop], moved: dict[str, Any]) -> None:
        site = self.session.compiler.loops.get(course.loop.key)
        where = f"the loop at {site}" if site else "the trainer's loop"
        is_cut = decision["ending"] == "cut"
        reached = (course.loop.length() or math.inf) if is_cut else course.loop.done
        for stop in stops:
            if stop.is_needed and stop.iteration < reached and course.kind == "training":
                self._note_unreached("stop", f"the step at which the condition at {stop.condition} flips was skipped")
        if is_cut and decision["steps_left"] is None and not (course.is_endless and len(self.courses) == 1):
            self._note_unreached("length", f"{where} was left before its end, and its length is not known")
        course.steps += int(decision["steps"])
        course.has_leapt = True
        self.forecast.has_skipped |= course.kind == "training"
        course.snapshot = self.carried.snapshot(COUNTERS.get(course.loop.key, []))
        self.session.loops.cut.append(course.loop.key)
        is_plain = course.kind == "training" or course.is_over_batches
        self.skips.append(
            Skip(
                update=self.totals.updates,
                kind=_kind(course),
                steps=decision["steps"],
                loop=where,
                **moved,
                random_state=random_state(),
                is_cut=is_cut,
                is_plain=is_plain,
            )
        )

    def next_update(self) -> Entry:
        """A follower ends where it has lost the leader, since nothing after that could be compared."""
        entry, passed = self.tape.next_update()
        self._note_unfollowed(passed)
        if entry["kind"] == "end":
            self.outlasted = entry["ended"] == "completed"
            self.session.finish()
        return entry

    def close(self, ended: str) -> None:
        for condition in self.forecast.jumped_over() if self.skips else []:
            self._note_unreached("counter", f"the step at which the condition at {condition} flips could not be found")
        if self.is_leader:
            self.tape.write({"kind": "end", "ended": ended})
        elif ended == "completed":
            entry, passed = self.tape.next_update()
            self._note_unfollowed(passed if entry["kind"] == "end" else [])  # otherwise it has simply ended sooner

    def _note_unfollowed(self, passed: list[Entry]) -> None:
        for decision in (each for each in passed if each["skips"]):
            kind = "evaluation" if decision["address"][0] == "evaluation" else "loops"
            self._note_unreached(kind, "the two versions' loops could not be matched where steps were skipped")

    def leave(self, current: Pass) -> None:
        course: Course | None = current.notes
        if not course or not (course.kind or course.work_since_step(self.totals) == "training"):
            return
        if course.kind != "evaluation" and course.work_since_step(self.totals) == "training":  # left by `break`
            self._note_early_end(course)
            course.steps, course.ran = course.steps + 1, course.ran + 1
        around = self.courses
        if around and course.ran > 1 and around[-1].work_since_step(self.totals) == (course.kind or "training"):
            around[-1].holds_loops = True
        if course.kind == "evaluation":
            self._address(course)
            self._evaluations = self.totals.updates, self._evaluations[1] + 1
        elif not around:
            self._trainings += 1
            self.on_training_end()
        if len(self.finished) < MOST_LOOPS:
            self.finished.append(
                FinishedLoop(
                    update=self.totals.updates,
                    kind=_kind(course),
                    holds_loops=course.holds_loops,
                    steps=course.steps,
                    ran=course.ran,
                )
            )
        current.notes = None

    def _note_early_end(self, course: Course) -> None:
        """With little training the loss stalls, so early stopping may end the run before the real job would end."""
        if self.courses or not self.skips:
            return
        length = course.loop.length() or 0
        for stop in self.forecast.stops(course.trends, course.loop.done, course.cycle):
            if stop.is_needed and not stop.condition.recurs and stop.iteration < length - 1:
                self._note_unreached("early end", f"the loop ended before the condition at {stop.condition} flipped")

    def _note_unreached(self, kind: Any, reason: str) -> None:
        if all(each.reason != reason for each in self.unreached):
            self.unreached.append(Unreached(update=self.totals.updates, kind=kind, reason=reason))


def _kind(course: Course) -> Literal["training", "evaluation"]:
    return "evaluation" if course.kind == "evaluation" else "training"


def _store() -> Any:
    """The key-value store that the ranks share, if there are several."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return distributed.distributed_c10d._get_default_store()
    return None
