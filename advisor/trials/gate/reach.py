"""What a comparison covered of the job and of the patch, and what it could not reach."""

from collections import Counter
from itertools import groupby

from advisor.model.base import Site
from advisor.model.gating import GateRun
from advisor.model.job import Job
from advisor.model.report import Coverage, Lines
from advisor.patching.changed_lines import ChangedLine, ChangedLines, code_lines, content_of, unchanged_lines

MOST_RANGES = 200


def lines_not_run(changed: ChangedLines, old: list[GateRun], new: list[GateRun]) -> tuple[list[Site], list[Site]]:
    """New lines that did not run, and removed ones that the original did not run. A line that only moved is neither."""
    added = [each for each in changed.added if each.is_code and not _ran(each, new)]
    removed = [each for each in changed.removed if not _ran(each, old)]
    moved = Counter(each.text for each in added) & Counter(each.text for each in removed)
    opened = {file for run in new for file in run.opened}
    return (
        [Site(file=each.file, line=each.line) for each in added if each.text not in moved]
        + [Site(file=file, line=1) for file in changed.other_files if file not in opened],
        [Site(file=each.file, line=each.line) for each in removed if each.text not in moved and each.is_code],
    )


def _ran(line: ChangedLine, ranks: list[GateRun]) -> bool:
    return any(line.line in run.executed.get(line.file, ()) for run in ranks)


def shortfalls(old: GateRun, new: GateRun) -> list[str]:
    """Why runs that agree do not speak for the whole job."""
    reasons = [each.reason for each in (*old.unreached, *new.unreached)]
    if old.ended != "completed" or new.ended != "completed":
        reasons.append(f"time ran out after {len(new.updates)} updates, before the end of the script")
    reasons += [f"the recording is incomplete, by a fault of the probe: {each}" for each in (*old.faults, *new.faults)]
    if not (
        reasons or old.updates or _share_a_call(old, new) or old.files or any(each.has_begun for each in old.printed)
    ):
        reasons.append("the job makes no update, prints nothing and saves nothing that could be compared")
    return list(dict.fromkeys(reasons))


def _share_a_call(old: GateRun, new: GateRun) -> bool:
    before, after = (Counter((call.model, call.shapes) for call in run.last_calls) for run in (old, new))
    return bool(before) and before == after


def coverage_of(old: GateRun, new: list[GateRun], patched: Job) -> Coverage:
    epochs = [each for each in old.loops if each.kind == "training" and each.holds_loops]
    main = max(epochs, key=lambda each: each.steps, default=None)
    reached_end = old.ended == new[0].ended == "completed"
    return Coverage(
        updates=min(len(old.updates), len(new[0].updates)),
        is_whole=reached_end and not old.skips,
        epochs=main.steps if main else None,
        epochs_visited=main.ran if main else None,
        reached_end=reached_end,
        is_endless=any(each.is_cut and each.kind == "training" and not each.steps for each in old.skips),
        printed_lines=len(old.printed),
        files=[file.name for file in old.files if file.size is None],
        unread_files=[file.name for file in old.files if file.size is not None],
        never_ran=_never_ran(new, patched)[:MOST_RANGES],
    )


def _never_ran(ranks: list[GateRun], job: Job) -> list[Lines]:
    ranges = []
    for file in ranks[0].sources:
        ran = {line for run in ranks for line in run.executed.get(file, ())}
        ranges += _ranges_besides(ran, file, job)
    return ranges


def with_setup(coverage: Coverage, job: Job, in_original: dict[str, list[int]]) -> Coverage:
    """A fork does not see its set-up run. `in_original` has the lines that a fresh run of the original reached."""
    ranges = []
    for file in dict.fromkeys(each.file for each in coverage.never_ran):
        unseen = {n for r in coverage.never_ran if r.file == file for n in range(r.line, r.line + r.count)}
        moved = unchanged_lines(file, content_of(job.root, {}, file), content_of(job.root, job.files, file))
        unseen -= {moved.get(line) for line in in_original.get(file, ())}
        ranges += _ranges_besides(set(code_lines(file, content_of(job.root, job.files, file))) - unseen, file, job)
    return coverage.model_copy(update={"never_ran": ranges})


def _ranges_besides(ran: set[int], file: str, job: Job) -> list[Lines]:
    groups = groupby(code_lines(file, content_of(job.root, job.files, file)), key=ran.__contains__)
    runs = [list(group) for has_run, group in groups if not has_run]
    return [Lines(file=file, line=lines[0], count=lines[-1] - lines[0] + 1) for lines in runs]
