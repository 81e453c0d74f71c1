"""The options of the commands. Those that `[tool.advisor]` may set default to None, which means "not given"."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer


class Isolation(enum.StrEnum):
    overlay = "overlay"
    landlock = "landlock"
    mirror = "mirror"


class Format(enum.StrEnum):
    html = "html"
    markdown = "markdown"
    json = "json"
    terminal = "terminal"


def _like_torchrun(name: str, **details: Any) -> Any:
    """torchrun takes its options with underscores too."""
    return typer.Option(f"--{name}", f"--{name.replace('-', '_')}", **details)


Command = Annotated[list[str], typer.Argument(metavar="(SCRIPT | -m MODULE) [ARGUMENTS]...", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Write the report here, and nothing in the project.")]
Budget = Annotated[float | None, typer.Option(metavar="S", min=0, help="Seconds to spend on trials. Default: 120.")]
Timeout = Annotated[
    float | None, typer.Option(metavar="S", min=1, help="Seconds that a run may go without a step. Default: 180.")
]
Select = Annotated[list[str] | None, typer.Option(metavar="RULE", help="Use only these rules.")]
Ignore = Annotated[list[str] | None, typer.Option(metavar="RULE", help="Leave these rules out.")]
Tier = Annotated[Isolation | None, typer.Option(help="How your files are protected. Default: the best available.")]
AllowHost = Annotated[
    list[str] | None, typer.Option(metavar="HOST", help="Let the script change things on this host, in every run.")
]
FailOn = Annotated[
    list[str] | None, typer.Option(metavar="RULE", help="Exit 3 if one of these rules has a finding. Or: any, none.")
]
Folder = Annotated[Path | None, typer.Argument(metavar="[DIR]", help="A report's folder. Default: the latest.")]

Ranks = Annotated[
    int | None, _like_torchrun("nproc-per-node", metavar="N", min=1, help="Start N ranks here, as torchrun does.")
]
NodeCount = Annotated[int, typer.Option(metavar="N", min=1, help="Machines, each of which runs this command.")]
NodeRank = Annotated[
    int | None, _like_torchrun("node-rank", metavar="N", min=0, help="This machine's number. Node 0 reports.")
]
MasterAddress = Annotated[str | None, _like_torchrun("master-addr", metavar="HOST", help="Node 0's address.")]
MasterPort = Annotated[
    int, _like_torchrun("master-port", metavar="PORT", min=1, max=65535, help="Where node 0 listens.")
]
Endpoint = Annotated[
    str | None, _like_torchrun("rdzv-endpoint", metavar="HOST[:PORT]", help="In place of the three options above.")
]
JobId = Annotated[str, _like_torchrun("rdzv-id", hidden=True)]
Backend = Annotated[str, _like_torchrun("rdzv-backend", hidden=True)]
Standalone = Annotated[bool, typer.Option("--standalone", hidden=True)]
