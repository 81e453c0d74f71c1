"""Two cards whose work is only time, for what the probe does with CUDA's queues, events and memory figures.

A script calls `start`, then `launch` to queue work and `wait` where it would read a result. Its tensors stay on the
CPU, and torch's own code is not told of the cards. Like a GPU without CUPTI, they add nothing to a profile.
"""

import contextlib
import os
import socket
import sys
import time
from types import SimpleNamespace

import torch

CARD_BYTES = 16 * 10**9
SLEEP_MARGIN = 0.002


class Card:
    def __init__(self):
        self.busy_until, self.bytes, self.waits = 0.0, 0, 0

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, time.perf_counter()) + seconds

    def synchronize(self):
        self.waits += 1
        until(self.busy_until)


class Event:
    def __init__(self, enable_timing):
        self.reached = None

    def record(self, stream):
        self.reached = max(stream.busy_until, time.perf_counter())

    def elapsed_time(self, end):
        if max(self.reached, end.reached) > time.perf_counter():
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end.reached - self.reached)


cards = [Card(), Card()]
used = SimpleNamespace(index=0)


def until(moment):
    time.sleep(max(0.0, moment - time.perf_counter() - SLEEP_MARGIN))
    while time.perf_counter() < moment:
        pass


@contextlib.contextmanager
def on_host(seconds):
    end = time.perf_counter() + seconds
    yield
    until(end)


def launch(seconds):
    cards[used.index].launch(seconds)


def wait():
    cards[used.index].synchronize()


def start(index=0, holds=10**9, exclusive=None):
    """Card 0 stays the current one. `exclusive` is a name that one process at a time can hold."""
    used.index, cards[index].bytes = index, holds
    if exclusive:
        used.claim = socket.socket(socket.AF_UNIX)
        try:
            used.claim.bind(f"\0{exclusive}")
        except OSError:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable") from None
    answers = {
        "is_initialized": lambda _: True,
        "device_count": lambda _: len(cards),
        "current_device": lambda _: 0,
        "is_current_stream_capturing": lambda _: False,
        "current_stream": lambda card: card,
        "synchronize": Card.synchronize,
        "mem_get_info": lambda card: (CARD_BYTES - card.bytes, CARD_BYTES),
        "get_device_properties": _properties,
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), lambda card: card.bytes),
    }
    for name, answer in answers.items():
        _tell_the_probe(torch.cuda, name, lambda device=0, answer=answer: answer(cards[device]))
    _tell_the_probe(torch._C, "_cuda_hasPrimaryContext", lambda device: bool(cards[device].bytes))
    _tell_the_probe(torch.cuda, "Event", Event)
    _tell_the_probe(torch, "zeros", lambda *size, device: torch.zeros(*size))


def _properties(card):
    return SimpleNamespace(name=f"Simulated {cards.index(card)}", major=8, minor=0, total_memory=CARD_BYTES)


def _tell_the_probe(owner, name, answer):
    original = getattr(owner, name, None)

    def either(*args, **kwargs):
        asker = os.path.basename(os.path.dirname(sys._getframe(1).f_code.co_filename))
        return (answer if asker in ("probe", "modes") else original)(*args, **kwargs)

    setattr(owner, name, either)
