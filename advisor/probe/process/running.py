"""Runs the script in this process, or in the ranks that this process starts."""

import os
import socket
import sys
import tempfile
from typing import Any, NoReturn

from ...model.record import as_json
from ..isolation import tiers
from ..spec import Spec
from . import ranks, script
from .children import Children
from .seeds import seed_everything
from .session import Session, protect
from .starting import SLEEPING_THREADS

GATHERS_FACTS = ("scout", "survey", "gate")


def run_isolated(spec: Spec, to_keeper: socket.socket | None = None) -> NoReturn:
    tiers.enter(spec, to_keeper)
    if spec.launches_ranks:
        ranks.launch(spec, run)
    run(spec)


def run(spec: Spec) -> NoReturn:
    for name in spec.hidden_variables:
        os.environ.pop(name, None)
    if spec.shares_cores:
        os.environ.update(SLEEPING_THREADS | os.environ)
    tempfile.tempdir = None
    session = Session(spec, None if spec.rank_function else int(os.environ["RANK"]) if spec.launches_ranks else 0)
    protect(spec)
    seed_everything(spec, session.rank)
    children = Children(spec, session)

    def main() -> None:
        session.entry = script.prepare(spec)
        exec(session.compiler.compile(session.entry), vars(sys.modules["__main__"]))
        if spec.mode == "scout" and children.announced and not as_json(session.loops.observer.result()).get("paths"):
            children.join()  # no work was done here, so it may be yet to begin there

    if not spec.rank_function:
        session.loops.observer = session.new_observer()
        session.compiler.install()
        session.execute(main)

    # It sees the options and files that the ranks are given. Its loops are left alone, since it is not told of them.
    bystander = session.new_observer() if spec.mode in GATHERS_FACTS else session.loops.observer

    def describe() -> dict[str, Any]:
        return {**as_json(bystander.result()), "entry": session.entry}

    children.describe_parent = describe
    session.compiler.install()
    try:
        main()
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            print(script.describe(error), file=sys.stderr, flush=True)
            os._exit(1)
    children.join()
    os._exit(1)  # ranks wait to be ended, so they have died
