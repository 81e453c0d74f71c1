"""Runs the script isolated but unobserved, which shows whether a crash was our doing."""

from ..hooks.loops import Observer
from ..orders import BareOrders
from ..process.session import Session


def observe(session: Session, orders: BareOrders) -> Observer:
    return Observer()
