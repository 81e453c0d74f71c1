"""The commands that write a report or a verdict. Each returns its exit status."""

import contextlib
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial
from pathlib import Path

from advisor.cli.fail_on import FAILED, guarded_rules, offences
from advisor.cli.printing import print_report
from advisor.commands.check import resumed, run_check, run_unfinished
from advisor.commands.compare import run_compare
from advisor.commands.invocation import Invocation
from advisor.commands.trace import run_trace
from advisor.commands.verify import VerifyRequest, run_verify
from advisor.demo import copy_example
from advisor.inputs.jobs import job_for, nodes_for
from advisor.inputs.settings import CheckSettings, settings_for
from advisor.launch.follower import Follower
from advisor.launch.nodes import Joined, meet
from advisor.model.job import Job
from advisor.model.report import Report
from advisor.store import folders

VERDICT_STATUSES = {"same": 0, "different": 3, "unproved": 4}
INTERRUPTED = 130


def check(given: Namespace) -> int:
    asked = _invocation(given)
    if given.resume is not None:
        unfinished, asked = resumed(Path(given.resume) if given.resume else None, asked)
        guarded = guarded_rules(asked.settings.fail_on)
        return _show(*run_unfinished(unfinished, asked), guarded)
    guarded = guarded_rules(asked.settings.fail_on)
    return _show(*_on_nodes(run_check, given, asked), guarded)


def verify(given: Namespace) -> int:
    request = VerifyRequest(given.patch, given.against, given.allow or [], not given.no_timing)
    report, folder = _on_nodes(lambda job, asked: run_verify(job, request, asked), given, _invocation(given))
    assert report.verification
    answer = report.verification.answer(folder)
    if given.json:
        print(answer.model_dump_json())
    else:
        print_report(report, folder, "terminal")
    return VERDICT_STATUSES[answer.verdict]


def compare(given: Namespace) -> int:
    result = run_compare(given.before, given.after, _invocation(given))
    print(result.model_dump_json() if given.json else result.describe())
    return int(given.fail_slower is not None and result.is_slower_by(given.fail_slower))


def trace(given: Namespace) -> int:
    asked = _invocation(given)
    guarded = guarded_rules(asked.settings.fail_on)
    return _show(*run_trace(given.traces, asked), guarded)


def demo(given: Namespace) -> int:
    folders.refuse_unusable(given.out)
    folder = folders.create(given.out)
    script = copy_example(folder)
    print(f"Checking {script}, a copy of the bundled example.", file=sys.stderr)
    job = Job(script.name, (), cwd=folder.resolve(), root=folder.resolve())
    settings = CheckSettings(budget=CheckSettings().budget if given.budget is None else given.budget)
    return _show(*run_check(job, Invocation(settings, folder, partial(_say, time.monotonic()))))


def _invocation(given: Namespace) -> Invocation:
    settings = settings_for(Path.cwd(), **{name: getattr(given, name, None) for name in CheckSettings.model_fields})
    stdin = None if sys.stdin is None or os.isatty(0) else 0
    return Invocation(settings, getattr(given, "out", None), partial(_say, time.monotonic()), stdin)


def _say(started: float, message: str) -> None:
    print(f"[{time.monotonic() - started:4.0f} s] {message}", file=sys.stderr, flush=True)


def _on_nodes(
    work: Callable[[Job, Invocation], tuple[Report, Path]], given: Namespace, asked: Invocation
) -> tuple[Report, Path]:
    """Node 0 does the work. Any other runs its share of the ranks, and the command then ends."""
    job = job_for(given.target, given.arguments, given.is_module, asked.settings.nproc_per_node)
    nodes = nodes_for(
        given.nnodes, given.node_rank, given.master_addr, given.master_port, given.rdzv_endpoint, given.rdzv_id
    )
    others = meet(nodes, job, asked.settings.timeout, asked.progress) if nodes else None
    if isinstance(others, Joined):
        asked.progress(f"Following node 0, as node {others.rank}")
        with asked.launcher() as launcher:
            Follower(others, launcher, job).serve()
        print("Node 0 has the report.")
        sys.exit(0)
    with others or contextlib.nullcontext():
        return work(job, replace(asked, followers=others))


def _show(report: Report, folder: Path, guarded: Set[str] = frozenset()) -> int:
    print_report(report, folder, "terminal")
    if report.interrupted:
        return INTERRUPTED
    if rules := offences(report, guarded):
        print(f"advisor: failing because of findings by {', '.join(rules)} (--fail-on).", file=sys.stderr)
    return FAILED if rules else 0
