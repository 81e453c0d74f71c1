"""Gets from a script to its recordings: scout, survey, profile. Runs again where our own meddling broke a run."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from advisor.features import shortening
from advisor.features.kineto import read_marked_traces
from advisor.features.structure import plan_from
from advisor.gather import crashes, previewing
from advisor.gather.crashes import ScriptCrashed
from advisor.gather.holding import holding_setup
from advisor.gather.shrinking import Shortage, shrink
from advisor.gather.weighing import death_of, weigh
from advisor.launch.downloads import keep_caches, keep_downloads
from advisor.launch.launcher import FRAMEWORKS, PRELOADABLE, Launcher
from advisor.launch.leader import Leader
from advisor.launch.run import NeedsRanks, OutOfMemory, Run, RunFailed, TierUnavailable, TrainsInChildren
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.model.recording import Profiling, Survey
from advisor.model.scouting import Outcome, Plan, Scouting
from advisor.model.trace import TraceProfile
from advisor.model.weighing import Weighing
from advisor.probe.orders import ScoutOrders

SCOUT_SECONDS, BRIEF_SCOUT_SECONDS = 9, 1.5
SLOW_SETUP_SECONDS, WORTH_A_CACHE_SECONDS = 15, 6
MOST_ATTEMPTS = 5
GRAPH_ERRORS = ("backward through the graph a second time", "modified by an inplace operation")
NO_STEP = (
    "The script ran to its end, but no step was seen: no loop called a model, ran a backward pass or stepped an "
    "optimizer more than once. Check that its arguments make it train or infer, and that it does not leave that to a "
    "pool of workers or to another program. A notebook's `!python` and `%run` lines are not run."
)


@dataclass
class Prober:
    launcher: Launcher
    job: Job
    progress: Callable[[str], None]
    notes: list[str] = field(default_factory=list)
    uncut_loops: set[str] = field(default_factory=set)
    """Loops that the script cannot do without any iteration of."""
    error_without_preview: str | None = None
    shares_caches: bool = False
    """Whether later runs find the caches that a slow set-up wrote. Another version may fill them otherwise."""
    always_weighs: bool = False
    """Otherwise only a job that is held to a limit is weighed."""
    limit_bytes: int | None = None
    shortage: Shortage | None = None

    def __post_init__(self) -> None:
        self._held_before = self.launcher.traffic.held_back

    def scout(self) -> tuple[Scouting, Plan]:
        self.progress("Running the script to find its steps")
        self.launcher.preload(PRELOADABLE[:3])
        self.launcher.take_input()
        for _ in range(MOST_ATTEMPTS + 2):
            scouting = self._scout_once()
            plan = plan_from(scouting, self.uncut_loops)
            remedies = (self._began_preview, self._opened_up, self._spared_a_loop, self._missed_training)
            again = self.launcher.take_input() or any(remedy(scouting) for remedy in remedies)
            if not (again or (not plan and self._began_preview(scouting, on_suspicion=True))):
                break
        if scouting.error and not (plan and is_graph_error(scouting.error)):
            raise self.crash(scouting)
        if not plan:
            raise AdvisorError(NO_STEP)
        if scouting.setup_seconds > SLOW_SETUP_SECONDS and not scouting.compiles:
            self.progress(f"The first step came after {scouting.setup_seconds:.0f} s")
        self._prepare_forks(scouting)
        return scouting, plan

    def glance(self) -> Scouting:
        """Runs the script as far as its first work, which shows how its runs have to be started."""
        self.progress("Running the script to its first step")
        self.launcher.preload(PRELOADABLE[:3])
        self.launcher.take_input()
        for _ in range(MOST_ATTEMPTS):
            scouting = self._scout_once(glances=True)
            if not (self.launcher.take_input() or self._opened_up(scouting)):
                break
        if scouting.error and previewing.lacked_a_gpu(scouting):
            raise ScriptCrashed(
                self.cleaned(scouting.error), "It needs a GPU, and a preview on the CPU proves nothing."
            )
        if scouting.error:
            raise self.crash(scouting)
        if not scouting.paths:
            raise AdvisorError(NO_STEP)
        self._prepare_forks(scouting)
        return scouting

    def has_a_remedy(self, run: Outcome) -> bool:
        """Whether a crash may have been our doing, which the next run will do without."""
        return self._opened_up(run) or self._stopped_forking()

    def _prepare_forks(self, scouting: Scouting) -> None:
        self.launcher.preload(scouting.packages)
        self.launcher.start_forking(not scouting.changed_environment)

    def survey(self, scouting: Scouting, plan: Plan, plug_ins: dict[str, tuple[str, str]]) -> tuple[Survey, Plan]:
        """The plan comes back with what this run learned about which loops may be cut."""
        self.progress("Surveying two short epochs")
        with holding_setup(self.launcher, self.job, scouting, self.notes.append):
            return self._survey(scouting, plan, plug_ins)

    def _survey(self, scouting: Scouting, plan: Plan, plug_ins: dict[str, tuple[str, str]]) -> tuple[Survey, Plan]:
        for _ in range(MOST_ATTEMPTS + 1):
            plan = plan_from(scouting, self.uncut_loops) or plan
            orders = replace(shortening.survey_orders(plan), plug_ins=plug_ins)
            try:
                with self.launcher.start(self.job, orders) as run:
                    run.wait()
                    survey = run.recordings(Survey)[0]
            except RunFailed:
                if not self._stopped_forking():
                    raise
                continue
            lost_gpu = scouting.peak_device_bytes is not None and not (survey.settings and survey.settings.gpu)
            if lost_gpu and not survey.error and self._stopped_forking():
                continue  # a preloaded package may have started CUDA, which no fork survives
            if not survey.error or (scouting.error and is_graph_error(survey.error)):
                self.notes += [
                    f"Some evidence is missing, because of an error that is not the script's: {f}"
                    for f in survey.faults
                ]
                return survey, plan
            if self.launcher.drop_caches():
                continue
            if not (self._opened_up(survey) or self._spared_a_loop(survey) or self._stopped_forking()):
                break
        raise self.crash(survey)

    def profile(self, plan: Plan, keep_as: Path) -> tuple[Profiling, TraceProfile | None]:
        self.progress("Profiling a few steps")
        try:
            with self.launcher.start(replace(self.job, forks_late=True), shortening.profile_orders(plan)) as run:
                run.wait()
                profiling, traces = run.recordings(Profiling)[0], sorted(run.folder.glob("trace*.json"))
                if not traces:
                    raise RunFailed("the script ended before the profiled steps")
                shutil.copyfile(traces[0], keep_as)
                trace, breakdown = read_marked_traces(traces)
                return profiling.model_copy(update={"breakdown": breakdown}), trace
        except AdvisorError as error:
            if self.launcher.drop_snapshot():  # this was its first fork
                self.notes.append("Each run repeats the set-up, since the script failed when it was forked there.")
                return self.profile(plan, keep_as)
            self.notes.append(f"Operators were not measured: {str(error).splitlines()[0]}")
            return Profiling(), None

    def weigh(self, plan: Plan) -> Weighing | None:
        """Briefly, unless the job is held to a limit."""
        is_brief = not (self.limit_bytes or self.shortage)
        if is_brief and (self.job.preview or not self.always_weighs):
            return None
        self.progress("Looking at who holds the memory")
        if self.job.preview:
            raise AdvisorError(
                "The script asks for a GPU, and only a machine with one can show what fits into its memory."
            )
        try:
            weighing = weigh(self.launcher, replace(self.job, forks_late=is_brief), plan, is_brief=is_brief)
            failure = weighing.error or next(iter(weighing.faults * is_brief), None)
            if not failure and weighing.uses:
                return weighing
            may_be_short = bool(death_of(weighing))
        except RunFailed as error:
            failure, may_be_short = str(error).splitlines()[0], isinstance(error, OutOfMemory)
        # This run reaches late code, which may be where the script itself would die.
        if may_be_short and (death := death_of(weigh(self.launcher, self.job, plan, is_bare=True))):
            raise OutOfMemory(death)
        why = failure.strip().splitlines()[-1][:300] if failure else "no model was called"
        if not is_brief:
            raise AdvisorError(f"The job's memory could not be measured, so it cannot be held to a limit: {why}")
        self.notes.append(f"Who holds the memory was not measured: {why}")
        return None

    def shrink(self, death: OutOfMemory) -> None:
        """From now on the job runs with smaller batches."""
        if self.shortage or isinstance(self.launcher, Leader):
            raise death
        self.launcher.drop_snapshot()
        self.launcher.drop_caches()
        self.shortage = shrink(self.launcher, self.job, death, self.limit_bytes)
        self.job = replace(
            self.job, batch_divisor=self.shortage.divisor, evaluation_divisor=self.shortage.evaluation_divisor
        )
        self.notes.append(self.shortage.in_words())

    def scout_again(self, patched: Job) -> Plan | None:
        """A brief scout of the patched script, for the picture of its step."""
        self.progress("Looking at a patched step")
        self.launcher.deadline = None
        try:
            with self.launcher.start(patched, self._scout_orders(BRIEF_SCOUT_SECONDS)) as run:
                run.wait()
                scouting = run.recordings(Scouting)[0]
        except RunFailed:
            return None
        return None if scouting.error else plan_from(scouting, self.uncut_loops)

    def _scout_orders(self, seconds: float) -> ScoutOrders:
        return ScoutOrders(
            uncut_loops=sorted(self.uncut_loops),
            seconds=seconds,
            has_several_ranks=self.job.ranks > 1,
            finds_ranks=self.job.ranks == 1 and not self.job.rank_function,
            preloadable=PRELOADABLE,
            frameworks=FRAMEWORKS if self.job.ranks == 1 else [],
        )

    def _scout_once(self, glances: bool = False) -> Scouting:
        while True:
            try:
                orders = replace(self._scout_orders(SCOUT_SECONDS), stops_at_first_work=glances)
                with self.launcher.start(self.job, orders) as run:
                    run.wait()
                    scouting = run.recordings(Scouting)[0]
                    if death := death_of(scouting):
                        self._prepare_forks(scouting)
                        raise OutOfMemory(f"{death}\n\n{self.cleaned(scouting.error or '').strip()}")
                    if scouting.error and scouting.error.startswith("The script called exit"):
                        said = "\n".join(run.output("stderr").splitlines()[-12:])
                        scouting = scouting.model_copy(update={"error": f"{said}\n{scouting.error}"})
                    self._keep_files(run, scouting)
                    return scouting
            except TierUnavailable as error:
                self.launcher.fall_back(error)
            except TrainsInChildren as found:
                self._follow_children(found)
            except NeedsRanks as found:
                if self.job.ranks > 1:
                    raise
                self.progress(f"Running it again, as the {found.count} ranks that Lightning would start")
                self.job = replace(self.job, ranks=found.count)

    def _keep_files(self, run: Run, scouting: Scouting) -> None:
        launcher, is_slow = self.launcher, scouting.setup_seconds > WORTH_A_CACHE_SECONDS
        if scouting.downloads_read:
            run.end()
            keep_downloads(run.folder, scouting, launcher.downloads)
        if self.shares_caches and is_slow and not (scouting.error or launcher.caches.exists()):
            run.end()
            keep_caches(run.folder, scouting, self.job.root, launcher.downloads, launcher.caches)

    def _follow_children(self, found: TrainsInChildren) -> None:
        if found.world_size not in (None, found.count):
            raise AdvisorError(
                f"The script's process group has {found.world_size} ranks, but {found.count} of its child processes "
                f"run `{found.function}`. Ranks can be followed when all of them are children that run one function, "
                "or when the script takes torchrun's variables: then give --nproc-per-node."
            )
        self.progress(f"Running it again, to follow the processes that run `{found.function}`")
        self.job = replace(self.job, ranks=found.count, rank_function=found.function)
        self.notes.append(
            f"The script trains in child processes, which run `{found.function}`. "
            "What the parent does after they end was not run."
        )

    def _began_preview(self, run: Outcome, on_suspicion: bool = False) -> bool:
        if self.job.preview or not (previewing.may_have_lacked_a_gpu if on_suspicion else previewing.lacked_a_gpu)(run):
            return False
        self.progress("It found no GPU, so running it again as a preview")
        self.job, self.error_without_preview = replace(self.job, preview=True), run.error
        self.notes.append(previewing.NOTE)
        return True

    def _opened_up(self, run: Outcome) -> bool:
        """For the next attempt, cover a folder that a write was refused in, or else take the next tier."""
        error, launcher = run.error or "", self.launcher
        paths = [path for path in crashes.REFUSED_WRITE.findall(error) if path not in launcher.writable]
        launcher.writable += paths
        if paths and launcher.tiers[0] == "overlay":
            return True
        return bool(crashes.MAY_BE_THE_ISOLATION.search(error)) and launcher.try_next_tier()

    def _spared_a_loop(self, run: Outcome) -> bool:
        """A crash after we ended a loop early may be our doing, so that loop is left uncut from now on."""
        if not run.error or not run.cut:
            return False
        if not self.uncut_loops:
            self.notes.append(
                f"With a loop shortened the script failed ({run.error.strip().splitlines()[-1][:200]}), "
                "so that loop was left uncut, and the code after it may not have been reached."
            )
        self.uncut_loops |= set(run.cut[-1:] if len(self.uncut_loops) < MOST_ATTEMPTS - 2 else run.cut)
        return True

    def _missed_training(self, scouting: Scouting) -> bool:
        """Training may begin late in a loop that we took for inference and cut."""
        if scouting.error or not scouting.optimizers or any(path.backward for path in scouting.paths):
            return False
        self.uncut_loops |= set(scouting.cut)
        return bool(scouting.cut)

    def _stopped_forking(self) -> bool:
        forked = self.launcher.forks
        self.launcher.start_forking(False)
        return forked

    def cleaned(self, traceback: str) -> str:
        return crashes.cleaned(traceback, self.launcher)

    def crash(self, run: Outcome) -> AdvisorError:
        was_held = self.launcher.traffic.held_back != self._held_before
        return crashes.explain(run, self.launcher, self.job, self.error_without_preview or "", was_held)


def is_graph_error(traceback: str) -> bool:
    return any(message in traceback for message in GRAPH_ERRORS)
