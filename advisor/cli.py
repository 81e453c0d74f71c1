"""Arguments in, messages out. Each command imports what it needs, so that `--help` is instant."""

import enum
import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from advisor.model.report import Report

TIMEOUT = 180

app = typer.Typer(
    help="Finds what slows a PyTorch script, patches it, and proves the patch.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Isolation(enum.StrEnum):
    overlay = "overlay"
    landlock = "landlock"
    mirror = "mirror"


Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Write the report here, and nothing in the project.")]
Budget = Annotated[float, typer.Option(metavar="S", min=0, help="Seconds to spend on trials.")]
Timeout = Annotated[float, typer.Option(metavar="S", min=1, help="Seconds that a run may go without a step.")]
Tier = Annotated[Isolation | None, typer.Option(help="How your files are protected. Default: the best available.")]
Folder = Annotated[Path | None, typer.Argument(metavar="[DIR]", help="A report's folder. Default: the latest.")]


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def check(
    command: Annotated[list[str], typer.Argument(metavar="(SCRIPT | -m MODULE) [ARGUMENTS]...", show_default=False)],
    out: Out = None,
    budget: Budget = 120,
    timeout: Timeout = TIMEOUT,
    select: Annotated[list[str] | None, typer.Option(metavar="RULE", help="Use only these rules.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="RULE", help="Leave these rules out.")] = None,
    isolation: Tier = None,
    nproc_per_node: Annotated[int, typer.Option(metavar="N", min=1, help="Start N ranks with torchrun.")] = 1,
) -> None:
    """Probe a script, try fixes for what is slow, and write a report.

    Our options come before the script, and the script's own after it. None of your files is changed.
    """
    from advisor.check import run_check
    from advisor.jobs import job_for

    is_module = command[0] == "-m"
    if command[is_module:][:1] == [] or command[is_module].startswith("-"):
        raise typer.BadParameter(f"expected a script or `-m MODULE`, and got `{command[-1 if is_module else 0]}`")
    report, folder = run_check(
        job_for(command[is_module], command[is_module + 1 :], is_module, nproc_per_node),
        out=out,
        budget=budget,
        timeout=timeout,
        select=_names(select),
        ignore=_names(ignore),
        isolation=isolation.value if isolation else None,
        progress=_progress(),
    )
    _show(report, folder)


@app.command()
def apply(
    folder: Folder = None,
    add: Annotated[list[str] | None, typer.Option("--with", metavar="RULE", help="Add an opt-in fix.")] = None,
    drop: Annotated[list[str] | None, typer.Option("--without", metavar="RULE", help="Leave a fix out.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the diff, and write nothing.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Restore the files as they were.")] = False,
) -> None:
    """Write the fixes that a check proved into your files."""
    from advisor import folders
    from advisor.patching import apply as patching

    folder = folder or folders.latest()
    folder = folder.parent if folder.is_file() else folder
    report = folders.load(folder)
    if undo:
        restored = ", ".join(patching.undo(report, folder, dry_run))
        print(f"{'Would restore' if dry_run else 'Restored'} {restored}." if restored else "Nothing to undo.")
        return
    change = patching.apply(report, folder, _names(add), _names(drop), dry_run)
    if not change.rules:
        offers = "".join(f" `--with {fix.rule}` adds an opt-in fix." for fix in report.optional)
        print(f"Nothing to apply.{offers}")
        return
    print(change.diff)
    if not change.measured:
        print("This combination of fixes was not measured. Run `advisor check` again to measure it.")
    if change.files:
        undo_hint = "" if dry_run else f" `advisor apply --undo {shlex.quote(str(folder))}` takes it out."
        verb = "Would apply" if dry_run else "Applied"
        print(f"{verb} {', '.join(change.rules)} to {', '.join(change.files)}.{undo_hint}")
    if change.command:
        print(f"From now on, run: python {shlex.join(change.command)}")


@app.command()
def compare(
    before: Annotated[str, typer.Argument(help="A script, a report's folder or a trace.", show_default=False)],
    after: Annotated[str, typer.Argument(help="Another of the same kind.", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    budget: Budget = 120,
    fail_slower: Annotated[
        float | None, typer.Option(metavar="PERCENT", min=0, help="Exit 1 if AFTER is slower by more than this.")
    ] = None,
    timeout: Timeout = TIMEOUT,
    isolation: Tier = None,
) -> None:
    """Time AFTER against BEFORE. It does not check that they compute the same.

    To give a script arguments, quote them with it: "train.py --lr 0.1".
    """
    from advisor.compare import run_compare

    result = run_compare(before, after, budget, timeout, isolation.value if isolation else None, _progress())
    print(result.model_dump_json() if as_json else result.describe())
    if fail_slower is not None and result.is_slower_by(fail_slower):
        raise typer.Exit(1)


@app.command()
def trace(
    traces: Annotated[list[Path], typer.Argument(metavar="TRACE...", help=".json, .json.gz or a log folder.")],
    out: Out = None,
) -> None:
    """Report on traces that torch.profiler has already written. Give several files for several ranks."""
    from advisor.trace import run_trace

    _show(*run_trace(traces, out))


@app.command()
def explain(rule: Annotated[str | None, typer.Argument(metavar="[RULE]", show_default=False)] = None) -> None:
    """Describe a rule, or list them all."""
    from advisor.engine.discovery import choose

    for each in choose([rule] if rule else [], []):
        print(f"{each.id}: {each.title}\n\n{each.documentation}" if rule else f"{each.id:20}{each.title}")


@app.command()
def demo(out: Out = None, budget: Budget = 120) -> None:
    """Check a bundled torchvision example, which downloads nothing."""
    from advisor import folders
    from advisor.check import run_check
    from advisor.demo import copy_example
    from advisor.model.job import Job

    folders.refuse_unusable(out)
    folder = folders.create(out)
    script = copy_example(folder)
    print(f"Checking {script}, a copy of the bundled example.", file=sys.stderr)
    job = Job(script.name, (), cwd=folder.resolve(), root=folder.resolve())
    _show(*run_check(job, out=folder, budget=budget, timeout=TIMEOUT, progress=_progress()))


def _names(values: list[str] | None) -> list[str]:
    return [name.strip() for value in values or [] for name in value.split(",") if name.strip()]


def _progress() -> Callable[[str], None]:
    import time

    started = time.monotonic()
    return lambda message: print(f"[{time.monotonic() - started:4.0f} s] {message}", file=sys.stderr, flush=True)


def _show(report: "Report", folder: Path) -> None:
    from rich.console import Console

    from advisor_reports.terminal import print_verdict

    print_verdict(report, str(folder), Console())
    if report.interrupted:
        raise typer.Exit(130)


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
