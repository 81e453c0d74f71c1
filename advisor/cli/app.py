"""Arguments in, messages out. Each command imports what it needs, so that `--help` is instant."""

import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from advisor.cli import options

if TYPE_CHECKING:
    from advisor.commands.invocation import Invocation
    from advisor.inputs.settings import CheckSettings
    from advisor.model.job import Job, Nodes
    from advisor.model.report import Report

VERDICT_STATUSES = {"same": 0, "different": 3, "unproved": 4}

app = typer.Typer(
    help="Finds what slows a PyTorch script, patches it, and proves the patch.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def check(
    command: options.Command,
    out: options.Out = None,
    budget: options.Budget = None,
    timeout: options.Timeout = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    isolation: options.Tier = None,
    allow_host: options.AllowHost = None,
    fail_on: options.FailOn = None,
    nproc_per_node: options.Ranks = None,
    nnodes: options.NodeCount = 1,
    node_rank: options.NodeRank = None,
    master_addr: options.MasterAddress = None,
    master_port: options.MasterPort = 29500,
    rdzv_endpoint: options.Endpoint = None,
    rdzv_id: options.JobId = "",
    rdzv_backend: options.Backend = "",  # like the next, accepted so that a torchrun command works as it is
    standalone: options.Standalone = False,
) -> None:
    """Probe a script, try fixes for what is slow, and write a report.

    Our options come before the script, and the script's own after it. None of your files is changed.
    Defaults can be set in [tool.advisor] of pyproject.toml.
    """
    from advisor.cli.fail_on import guarded_rules
    from advisor.commands.check import run_check
    from advisor.inputs.jobs import nodes_for

    settings = _settings(
        budget=budget,
        timeout=timeout,
        select=select,
        ignore=ignore,
        isolation=isolation,
        allow_host=allow_host,
        fail_on=fail_on,
        nproc_per_node=nproc_per_node,
    )
    guarded, job = guarded_rules(settings.fail_on), _job(command, settings)
    nodes = nodes_for(nnodes, node_rank, master_addr, master_port, rdzv_endpoint, rdzv_id)
    _show(*_on_nodes(partial(run_check, job), job, nodes, _invocation(settings, out)), guarded)


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def verify(
    command: options.Command,
    patch: Annotated[Path | None, typer.Option(metavar="FILE", help="A unified diff against your files.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="REVISION", help="Compare your files with this git revision.")
    ] = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="Also accept random-stream or precision.")
    ] = None,
    no_timing: Annotated[bool, typer.Option("--no-timing", help="Do not measure speed and memory.")] = False,
    as_json: options.Json = False,
    out: options.Out = None,
    budget: options.Budget = None,
    timeout: options.Timeout = None,
    isolation: options.Tier = None,
    allow_host: options.AllowHost = None,
    nproc_per_node: options.Ranks = None,
    nnodes: options.NodeCount = 1,
    node_rank: options.NodeRank = None,
    master_addr: options.MasterAddress = None,
    master_port: options.MasterPort = 29500,
    rdzv_endpoint: options.Endpoint = None,
    rdzv_id: options.JobId = "",
    rdzv_backend: options.Backend = "",
    standalone: options.Standalone = False,
) -> None:
    """Prove that a change, by anyone, keeps the result of the whole job.

    It exits with 0 for `same`, 3 for `different` and 4 for `unproved`. None of your files is changed.
    """
    from advisor.cli.printing import print_report
    from advisor.commands.verify import VerifyRequest, run_verify
    from advisor.inputs.jobs import nodes_for

    settings = _settings(
        budget=budget, timeout=timeout, isolation=isolation, allow_host=allow_host, nproc_per_node=nproc_per_node
    )
    job = _job(command, settings)
    nodes = nodes_for(nnodes, node_rank, master_addr, master_port, rdzv_endpoint, rdzv_id)
    work = partial(run_verify, job, VerifyRequest(patch, against, _names(allow), not no_timing))
    report, folder = _on_nodes(work, job, nodes, _invocation(settings, out))
    assert report.verification
    answer = report.verification.answer(folder)
    if as_json:
        print(answer.model_dump_json())
    else:
        print_report(report, folder, "terminal")
    raise typer.Exit(VERDICT_STATUSES[answer.verdict])


@app.command()
def apply(
    folder: options.Folder = None,
    add: Annotated[list[str] | None, typer.Option("--with", metavar="RULE", help="Add an opt-in fix.")] = None,
    drop: Annotated[list[str] | None, typer.Option("--without", metavar="RULE", help="Leave a fix out.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the diff, and write nothing.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Restore the files as they were.")] = False,
) -> None:
    """Write the fixes that a check proved into your files."""
    from advisor.patching import apply as patching
    from advisor.patching.whereabouts import project_root
    from advisor.store import folders

    folder = folders.last_applied() if undo and not folder else folders.locate(folder)
    report = folders.load(folder)

    def listed(files: list[str]) -> str:
        root = project_root(report, folder)
        return ", ".join(files) + f" in {root}" * (root != Path.cwd().resolve())

    if undo:
        restored = patching.undo(report, folder, dry_run)
        verb = "Would restore" if dry_run else "Restored"
        print(f"{verb} {listed(restored)}." if restored else f"Nothing to undo: no patch of {folder} is in your files.")
        return
    change = patching.apply(report, folder, _names(add), _names(drop), dry_run)
    if not change.rules:
        offers = "".join(f" `--with {fix.rule}` adds an opt-in fix." for fix in report.optional)
        if report.preview and report.trials:
            rules = ", ".join(dict.fromkeys(trial.rule for trial in report.trials))
            offers = f" A preview proves no fix. `--with RULE` writes an untried one: {rules}."
        print(f"Nothing to apply.{offers}")
        return
    print(change.diff)
    if report.preview:
        print(
            "A preview neither times a fix nor checks that training is unchanged. `advisor check` on a GPU does both."
        )
    elif not change.measured:
        print("This combination of fixes was not measured. Run `advisor check` again to measure it.")
    if change.files:
        undo_hint = "" if dry_run else f" `advisor apply --undo {shlex.quote(str(folder))}` takes it out."
        verb = "Would apply" if dry_run else "Applied"
        print(f"{verb} {', '.join(change.rules)} to {listed(change.files)}.{undo_hint}")
    if change.command:
        print(f"From now on, run: python {shlex.join(change.command)}")


@app.command()
def compare(
    before: Annotated[str, typer.Argument(help="A script, a report's folder or a trace.", show_default=False)],
    after: Annotated[str, typer.Argument(help="Another of the same kind.", show_default=False)],
    as_json: options.Json = False,
    budget: options.Budget = None,
    fail_slower: Annotated[
        float | None, typer.Option(metavar="PERCENT", min=0, help="Exit 1 if AFTER is slower by more than this.")
    ] = None,
    timeout: options.Timeout = None,
    isolation: options.Tier = None,
    allow_host: options.AllowHost = None,
) -> None:
    """Time AFTER against BEFORE. It does not check that they compute the same.

    To give a script arguments, quote them with it: "train.py --lr 0.1".
    """
    from advisor.commands.compare import run_compare

    settings = _settings(budget=budget, timeout=timeout, isolation=isolation, allow_host=allow_host)
    result = run_compare(before, after, _invocation(settings, None))
    print(result.model_dump_json() if as_json else result.describe())
    if fail_slower is not None and result.is_slower_by(fail_slower):
        raise typer.Exit(1)


@app.command()
def trace(
    traces: Annotated[list[Path], typer.Argument(metavar="TRACE...", help=".json, .json.gz or a log folder.")],
    out: options.Out = None,
    fail_on: options.FailOn = None,
) -> None:
    """Report on traces that torch.profiler has already written. Give several files for several ranks."""
    from advisor.cli.fail_on import guarded_rules
    from advisor.commands.trace import run_trace

    settings = _settings(fail_on=fail_on)
    guarded = guarded_rules(settings.fail_on)
    _show(*run_trace(traces, _invocation(settings, out)), guarded)


@app.command()
def render(
    folder: options.Folder = None,
    form: Annotated[options.Format | None, typer.Option("--format", help="Print this, and write nothing.")] = None,
) -> None:
    """Write a saved run's report.html and report.md again, or print it in one format. Nothing is run."""
    from advisor.cli.printing import print_report, rewrite_pages
    from advisor.store import folders

    path = folder or folders.latest()
    report, folder = folders.load(path), folders.locate(path)
    if form:
        print_report(report, folder, form.value)
    else:
        rewrite_pages(report, folder)
        print(f"Wrote {folder / 'report.html'} and {folder / 'report.md'}.")


@app.command()
def explain(rule: Annotated[str | None, typer.Argument(metavar="[RULE]", show_default=False)] = None) -> None:
    """Describe a rule, or list them all."""
    from advisor.engine.discovery import choose

    for each in choose([rule] if rule else [], []):
        print(f"{each.id}: {each.title}\n\n{each.documentation}" if rule else f"{each.id:20}{each.title}")


@app.command()
def demo(out: options.Out = None, budget: options.Budget = None) -> None:
    """Check a bundled torchvision example, which downloads nothing."""
    from advisor.commands.check import run_check
    from advisor.demo import copy_example
    from advisor.inputs.settings import CheckSettings
    from advisor.model.job import Job
    from advisor.store import folders

    folders.refuse_unusable(out)
    folder = folders.create(out)
    script = copy_example(folder)
    print(f"Checking {script}, a copy of the bundled example.", file=sys.stderr)
    job = Job(script.name, (), cwd=folder.resolve(), root=folder.resolve())
    settings = CheckSettings() if budget is None else CheckSettings(budget=budget)
    _show(*run_check(job, replace(_invocation(settings, folder), stdin=None)))


def _job(command: list[str], settings: "CheckSettings") -> "Job":
    from advisor.inputs.jobs import job_for

    is_module = command[0] == "-m"
    if command[is_module:][:1] == [] or command[is_module].startswith("-"):
        raise typer.BadParameter(f"expected a script or `-m MODULE`, and got `{command[-1 if is_module else 0]}`")
    return job_for(command[is_module], command[is_module + 1 :], is_module, settings.nproc_per_node)


def _invocation(settings: "CheckSettings", out: Path | None) -> "Invocation":
    from advisor.commands.invocation import Invocation

    return Invocation(settings, out, _progress(), _piped_input())


def _on_nodes(
    work: Callable[["Invocation"], tuple["Report", Path]], job: "Job", nodes: "Nodes | None", asked: "Invocation"
) -> tuple["Report", Path]:
    """Node 0 does the work. Any other runs its share of the ranks, and the command then ends."""
    from advisor.launch.follower import Follower
    from advisor.launch.nodes import Joined, meet

    others = meet(nodes, job, asked.settings.timeout, asked.progress) if nodes else None
    if isinstance(others, Joined):
        asked.progress(f"Following node 0, as node {others.rank}")
        with asked.launcher() as launcher:
            Follower(others, launcher, job).serve()
        print("Node 0 has the report.")
        raise typer.Exit
    with others or contextlib.nullcontext():
        return work(replace(asked, followers=others))


def _names(values: list[str] | None) -> list[str]:
    return [name.strip() for value in values or [] for name in value.split(",") if name.strip()]


def _settings(isolation: options.Isolation | None = None, **given: Any) -> "CheckSettings":
    from advisor.inputs.settings import settings_for

    lists = {key: _names(value) if value else None for key, value in given.items() if isinstance(value, list)}
    return settings_for(Path.cwd(), isolation=isolation and isolation.value, **given | lists)


def _piped_input() -> int | None:
    return None if sys.stdin is None or os.isatty(0) else 0


def _progress() -> Callable[[str], None]:
    import time

    started = time.monotonic()
    return lambda message: print(f"[{time.monotonic() - started:4.0f} s] {message}", file=sys.stderr, flush=True)


def _show(report: "Report", folder: Path, guarded: Set[str] = frozenset()) -> None:
    from advisor.cli.fail_on import FAILED, offences
    from advisor.cli.printing import print_report

    print_report(report, folder, "terminal")
    if report.interrupted:
        raise typer.Exit(130)
    if rules := offences(report, guarded):
        print(f"advisor: failing because of findings by {', '.join(rules)} (--fail-on).", file=sys.stderr)
        raise typer.Exit(FAILED)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinds, so that runs are ended before we are
    try:
        app()
    except Exception as error:
        from advisor.model.base import AdvisorError

        if not isinstance(error, AdvisorError):
            raise
        print(f"advisor: {error}", file=sys.stderr)
        sys.exit(1)
