"""A run's standard streams: output goes to its scratch, and input is what the user piped to the advisor."""

import contextlib
import os
import struct
import sys
import threading
import time

from ..spec import Spec
from .channel import Channel, Message

END_OF_INPUT = b"\x04"
LARGEST_INPUT_BYTES = 64_000_000
COMPLETE = ".complete"
"""The suffix of a file that appears beside the saved input when no more will come."""


def attach(spec: Spec) -> int | None:
    """Returns the pipe that `feed` has to fill, if there is input."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(os.path.join(spec.folder, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    if spec.stdin:
        output, pipe = os.pipe()
        os.dup2(output, 0)
        os.close(output)
        return pipe
    os.dup2(_empty_terminal(), 0)
    return None


def feed(saved: str, pipe: int, channel: Channel) -> None:
    """Replay the input from its start. More of it may still be arriving."""
    with contextlib.suppress(OSError), open(saved, "rb") as source, open(pipe, "wb") as script:
        while True:
            complete = os.path.exists(saved + COMPLETE)
            if block := source.read(1 << 16):
                script.write(block)
                script.flush()
            elif source.tell() > LARGEST_INPUT_BYTES:
                channel.socket.sendall(Message("too much input").encoded())
                threading.Event().wait()  # the script must not take this for the end
            elif complete:
                return
            else:
                time.sleep(0.1)


def _empty_terminal() -> int:
    """Progress bars run `stty size`. A prompt gets end-of-file instead of waiting for ever."""
    if sys.platform == "win32":
        return os.open(os.devnull, os.O_RDONLY)
    import fcntl
    import termios

    controller, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    os.write(controller, END_OF_INPUT * 8)
    return terminal
