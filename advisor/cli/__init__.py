"""The `advisor` command: the one place where errors become messages and exit statuses."""

import importlib
import signal
import sys

from advisor.cli.options import parse

MODULES = {"apply": "applying", "render": "printing", "explain": "printing"}
"""Where a command is, if not in `running`. It is imported once the options are read, so that `--help` is instant."""


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinds, so that runs are ended before we are
    given = parse(sys.argv[1:])
    try:
        module = importlib.import_module(f"advisor.cli.{MODULES.get(given.command, 'running')}")
        sys.exit(getattr(module, given.command)(given))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        sys.exit(1)
    except Exception as error:
        from advisor.model.base import AdvisorError

        if not isinstance(error, AdvisorError):
            raise
        sys.exit(f"advisor: {error}")
