"""The commands' options. Those that `[tool.advisor]` may set default to None, which means "not given"."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

SCRIPT_USAGE = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [the script's own arguments]"
TAKE_A_SCRIPT = ("check", "verify")
FIXED_ON_RESUMING = ("out", "select", "ignore", "isolation", "allow_host", "nproc_per_node", "memory")


def parse(words: list[str]) -> argparse.Namespace:
    """A script's own arguments are split off first, so that none is taken for ours."""
    parser = argparse.ArgumentParser(
        "advisor", description="Finds what slows a PyTorch script, patches it, and proves the patch."
    )
    commands = _commands(parser)
    if not words:
        parser.exit(2, parser.format_help())
    if words[0] not in commands:
        parser.parse_args(words)  # prints the help, or an error
    if words[0] not in TAKE_A_SCRIPT:
        return commands[words[0]].parse_intermixed_args(words[1:], argparse.Namespace(command=words[0]))
    command, end = commands[words[0]], 1
    while end < len(words) and words[end].startswith("-") and words[end] not in ("-m", "--"):
        option = command._option_string_actions.get(words[end].partition("=")[0])
        if not option:
            command.error(f"there is no option `{words[end]}`")
        is_bare = option.nargs == 0 or (option.nargs == "?" and "".join(words[end + 1 : end + 2]).startswith("-"))
        end += 1 if is_bare or "=" in words[end] else 2
    given, script = parser.parse_args(words[:end]), words[end + (words[end : end + 1] == ["--"]) :]
    if getattr(given, "resume", None) is not None:
        fixed = [name for name in FIXED_ON_RESUMING if getattr(given, name)] + ["nnodes"] * (given.nnodes > 1)
        if script or fixed:
            what = "a script" if script else f"--{fixed[0].replace('_', '-')}"
            command.error(f"--resume goes on with the script and the options that the check began with, not {what}")
        return given
    given.is_module = script[:1] == ["-m"]
    if not script[given.is_module :] or script[given.is_module].startswith("-"):
        command.error("expected a script or `-m MODULE`")
    given.target, *given.arguments = script[given.is_module :]
    return given


def _commands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, more: str = "") -> argparse.ArgumentParser:
        usage = SCRIPT_USAGE if name in TAKE_A_SCRIPT else None
        return commands.add_parser(name, help=summary, description=f"{summary} {more}", usage=usage, allow_abbrev=False)

    check = command(
        "check",
        "Probe a script, try fixes for what is slow, and write a report.",
        "None of your files is changed. Defaults can be set in [tool.advisor] of pyproject.toml.",
    )
    _names(check, "--select", "RULE", "Use only these rules.")
    _names(check, "--ignore", "RULE", "Leave these rules out.")
    fitting = "Make the job fit into this, such as 12GB: the card's memory for a GPU job, otherwise the host's."
    check.add_argument("--memory", metavar="SIZE", help=fitting)
    resuming = "Go on with a check that was stopped or ran out of budget. Give no script. Default: the latest."
    check.add_argument("--resume", nargs="?", const="", metavar="DIR", help=resuming)

    verify = command(
        "verify",
        "Prove that a change, by anyone, keeps the result of the whole job.",
        "It exits with 0 for `same`, 3 for `different` and 4 for `unproved`. None of your files is changed.",
    )
    verify.add_argument("--patch", type=Path, metavar="FILE", help="A unified diff against your files.")
    verify.add_argument("--against", metavar="REVISION", help="Compare your files with this git revision.")
    _names(verify, "--allow", "CLASS", "Also accept random-stream or precision.")
    verify.add_argument("--no-timing", action="store_true", help="Do not measure speed and memory.")

    apply = command("apply", "Write the fixes that a check proved into your files.")
    _names(apply, "--with", "RULE", "Add an opt-in fix.", dest="added")
    _names(apply, "--without", "RULE", "Leave a fix out.", dest="dropped")
    apply.add_argument("--dry-run", action="store_true", help="Show the diff, and write nothing.")
    apply.add_argument("--undo", action="store_true", help="Restore the files as they were.")

    compare = command(
        "compare",
        "Time AFTER against BEFORE. It does not check that they compute the same.",
        'To give a script arguments, quote them with it: "train.py --lr 0.1".',
    )
    compare.add_argument("before", metavar="BEFORE", help="A script, a report's folder or a trace.")
    compare.add_argument("after", metavar="AFTER", help="Another of the same kind.")
    slower = "Exit 1 if AFTER is slower by more than this."
    compare.add_argument("--fail-slower", type=_number(float, 0), metavar="PERCENT", help=slower)

    trace = command("trace", "Report on traces that torch.profiler has already written.", "Give one for each rank.")
    trace.add_argument("traces", nargs="+", type=Path, metavar="TRACE", help=".json, .json.gz or a log folder.")

    render = command("render", "Write a saved run's report.html and report.md again, or print it. Nothing is run.")
    formats = ("html", "markdown", "json", "terminal")
    render.add_argument("--format", choices=formats, help="Print this, and write nothing.")

    command("explain", "Describe a rule, or list them all.").add_argument("rule", nargs="?", metavar="RULE")
    demo = command("demo", "Check a bundled torchvision example, which downloads nothing.")

    for each in (check, verify, trace, demo):
        each.add_argument("--out", type=Path, metavar="DIR", help="Write the report here, and nothing in the project.")
    for each in (check, verify, compare, demo):
        default = "120" if each is not check else "120, or more for a slow or large job, up to ten minutes in all"
        seconds = f"Seconds for trials. Default: {default}."
        each.add_argument("--budget", type=_number(float, 0), metavar="S", help=seconds)
    for each in (check, trace):
        _names(each, "--fail-on", "RULE", "Exit 3 if one of these rules has a finding. Or: any, none.")
    for each in (verify, compare):
        each.add_argument("--json", action="store_true", help="Print the verdict as JSON.")
    for each in (apply, render):
        each.add_argument("folder", nargs="?", type=Path, metavar="DIR", help="A report's folder. Default: the latest.")
    for each in (check, verify, compare):
        _add_run_options(each)
    for each in (check, verify):
        _add_torchrun_options(each)
    return dict(commands.choices)


def _add_run_options(command: argparse.ArgumentParser) -> None:
    waiting = "Seconds that a run may go without a step. Default: 180."
    command.add_argument("--timeout", type=_number(float, 1), metavar="S", help=waiting)
    protection = "How your files are protected. Default: the best available."
    command.add_argument("--isolation", choices=("overlay", "landlock", "mirror"), help=protection)
    _names(command, "--allow-host", "HOST", "Let the script change things on this host, in every run.")


def _add_torchrun_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("as for torchrun")

    def add(name: str, metavar: str, text: str = argparse.SUPPRESS, **details: Any) -> None:
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('-', '_')}"))
        group.add_argument(*spellings, metavar=metavar, help=text, **details)

    add("nproc-per-node", "N", "Start N ranks here.", type=_number(int, 1))
    add("nnodes", "N", "Machines, each of which runs this command.", type=_number(int, 1), default=1)
    add("node-rank", "N", "This machine's number. Node 0 reports.", type=_number(int, 0))
    add("master-addr", "HOST", "Node 0's address.")
    add("master-port", "PORT", "Where node 0 listens.", type=_number(int, 1, 65535), default=29500)
    add("rdzv-endpoint", "HOST[:PORT]", "In place of the three options above.")
    add("rdzv-id", "ID", default="")
    add("rdzv-backend", "NAME")  # like the next, accepted so that a torchrun command works as it is
    group.add_argument("--standalone", action="store_true", help=argparse.SUPPRESS)


def _names(command: argparse.ArgumentParser, flag: str, metavar: str, text: str, **details: Any) -> None:
    """An option that can be repeated, and takes several names with commas between them."""

    def split(value: str) -> list[str]:
        return [name.strip() for name in value.split(",") if name.strip()]

    command.add_argument(flag, action="extend", type=split, metavar=metavar, help=text, **details)


def _number(kind: Callable[[str], float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"it has to be {allowed}, and is {text}")
        return value

    return number
