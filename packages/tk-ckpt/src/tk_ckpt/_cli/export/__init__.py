"""`tk-ckpt export`: an entry as one safetensors file, or in the Hugging Face layout."""

from tk_ckpt._cli.export.command import add_arguments, run

__all__ = ["add_arguments", "run"]
