"""The `tk-ckpt` command."""

from tk_ckpt._cli.commands import main

__all__ = ["main"]
