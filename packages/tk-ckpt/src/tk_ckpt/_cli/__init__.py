"""The `tk-ckpt` command."""

from tk_ckpt._cli.commands import _parser, main

__all__ = ["_parser", "main"]
