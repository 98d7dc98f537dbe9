"""The `tk-log` command."""

from tk_log._cli.commands import main

__all__ = ["main"]
