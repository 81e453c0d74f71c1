"""Runs some of the script's code again, without the rest of the probe taking it for the script's own work."""

import contextlib
import sys
from collections.abc import Iterator

from .work import Event, Work


@contextlib.contextmanager
def aside(work: Work) -> Iterator[None]:
    """An error ends the block quietly: the code may need something that the script has since closed."""
    tracer, was_muted = sys.gettrace(), work.loops.muted
    sys.settrace(None)
    work.open.append(Event("data", None))  # within a fetch, no work is reported
    work.loops.muted = True
    try:
        with contextlib.suppress(Exception):
            yield
    finally:
        work.open.pop()
        work.loops.muted = was_muted
        sys.settrace(tracer)
