"""From what the user typed to a job, with the errors that need no run to find."""

import ast
import traceback
from collections.abc import Sequence
from pathlib import Path

from advisor.model.base import AdvisorError
from advisor.model.job import Job, Nodes
from advisor.patching.project import LARGEST_FILE_BYTES

RENDEZVOUS_PORT = 29400


def job_for(target: str, arguments: Sequence[str], is_module: bool = False, ranks: int | None = None) -> Job:
    cwd = root = Path.cwd().resolve()
    if not is_module:
        script = _checked_script(Path(target))
        root = cwd if script.is_relative_to(cwd) and cwd.parent != cwd else script.parent
    return Job(target, tuple(arguments), cwd, root, is_module, ranks or 1, as_torchrun=ranks is not None)


def nodes_for(
    count: int, rank: int | None, address: str | None, port: int, endpoint: str | None = None, job_id: str = ""
) -> Nodes | None:
    """From torchrun's options. None for one machine, where the ranks meet on a free port of the loopback."""
    if rank is not None and rank >= count:
        raise AdvisorError(f"--node-rank counts from 0, so it must be less than --nnodes, which is {count}.")
    if count == 1:
        return None
    if endpoint:
        host, _, number = endpoint.partition(":")
        if not host or (number and not (number.isdecimal() and 0 < int(number) < 2**16)):
            raise AdvisorError(f"--rdzv-endpoint takes HOST or HOST:PORT, and got `{endpoint}`.")
        return Nodes(count, rank, host, int(number or RENDEZVOUS_PORT), job_id)
    if not address:
        raise AdvisorError("With --nnodes, give node 0's address as --master-addr or --rdzv-endpoint.")
    return Nodes(count, rank or 0, address, port, job_id)


def _checked_script(path: Path) -> Path:
    try:
        ast.parse(_notebook_code(path) if path.suffix == ".ipynb" else _script_code(path), str(path))
    except OSError as error:
        raise AdvisorError(f"Cannot read {path}: {error.strerror}. Give the path of a Python script.") from error
    except (SyntaxError, ValueError) as error:
        message = "".join(traceback.format_exception_only(error)).rstrip()
        raise AdvisorError(f"{path} has a syntax error:\n\n{message}\n\nFix that, then check again.") from error
    return path.resolve()


def _script_code(path: Path) -> bytes:
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise AdvisorError(f"{path} is larger than {LARGEST_FILE_BYTES // 10**6} MB. Is it a Python script?")
    return path.read_bytes()


def _notebook_code(path: Path) -> bytes:
    from advisor.patching.notebooks import LARGEST_NOTEBOOK_BYTES, as_script

    if path.stat().st_size > LARGEST_NOTEBOOK_BYTES:
        raise AdvisorError(f"{path} is larger than {LARGEST_NOTEBOOK_BYTES // 10**6} MB. Clear its outputs first.")
    return as_script(path.read_bytes())
