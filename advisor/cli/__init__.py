"""The `advisor` command."""

from advisor.cli.app import main

__all__ = ["main"]
