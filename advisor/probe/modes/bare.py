"""Runs the script isolated but unobserved, which shows whether a crash was our doing."""

from ..loops import Observer
from ..session import Session


def observe(session: Session) -> Observer:
    return Observer()
