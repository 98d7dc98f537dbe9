"""Warnings that all ranks would give alike."""

from tk_optim._common import logger
from tk_optim._common.groups import distributed


def warn_on_rank_0(message: str, *arguments: object) -> None:
    if not (dist := distributed()) or dist.get_rank() == 0:
        logger.warning(message, *arguments, stacklevel=2)
