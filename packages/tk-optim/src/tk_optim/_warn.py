"""Warnings that all ranks would give alike."""

import logging

import torch.distributed as dist

logger = logging.getLogger("tk.optim")


def warn_on_rank_0(message: str, *arguments: object) -> None:
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0:
        logger.warning(message, *arguments, stacklevel=2)
