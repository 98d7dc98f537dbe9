"""Atomic, checksummed PyTorch checkpoints, written in the background."""

from tk_ckpt._checkpointer.checkpointer import Checkpointer
from tk_ckpt._read.checkpoint import Checkpoint, list_checkpoints, read_checkpoint
from tk_ckpt._state.per_rank import PerRank
from tk_ckpt._weights.load import load_weights
from tk_ckpt._weights.report import LoadReport

__all__ = [
    "Checkpoint",
    "Checkpointer",
    "LoadReport",
    "PerRank",
    "list_checkpoints",
    "load_weights",
    "read_checkpoint",
]
