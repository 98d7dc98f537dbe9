"""The global generators of a training run that lists none.

Without a `group=` to say which ranks share a stream, the generators themselves are compared.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tk_ckpt._common.generators import get_state
from tk_ckpt._common.random_state import GlobalGenerators, accelerator
from tk_ckpt._format.manifest import checksum

Places = dict[str, int]  # For each generator: which of the job's distinct streams a rank has.


class Generators(GlobalGenerators):
    def _accelerator_in_use(self) -> str | None:
        """A job on the CPU must not start CUDA, after which its forked children could not."""
        started = getattr(accelerator(), "is_initialized", lambda: True)()
        return super()._accelerator_in_use() if started else None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"streams": self.streams()}

    def streams(self) -> dict[str, str]:
        """Return a name for each generator's stream, which is equal on the ranks that share it."""
        module = accelerator() if self._accelerator_in_use() else None
        numpy = get_state(np.random.get_bit_generator())["state"]  # type: ignore[attr-defined]
        marks = {
            "python": random.getstate(),
            "numpy": numpy,
            # By the seed, since pipeline stages that share one have drawn different amounts.
            "torch": torch.initial_seed(),
            "accelerator": getattr(module, "initial_seed", torch.initial_seed)(),
        }
        return {name: checksum(repr(mark).encode()) for name, mark in marks.items()}


def places(by_rank: Sequence[dict[str, str]]) -> list[Places]:
    """Number the distinct `streams` of each generator, in the order of the ranks."""
    numbers: dict[str, dict[str, int]] = {name: {} for name in by_rank[0]}
    return [
        {name: known.setdefault(streams[name], len(known)) for name, known in numbers.items()}
        for streams in by_rank
    ]


def reshard(own: Places, states: list[Any], rank: int, world_size: int) -> dict[str, Any]:
    """Give this rank the saved streams with its numbers, or new ones that its peers get too."""
    then, result = places([state["streams"] for state in states]), dict(states[0])
    for name, number in own.items():
        placed = [s | {"data_parallel": [old[name]]} for s, old in zip(states, then, strict=True)]
        result[name] = Generators((number, 0)).reshard_state(placed, rank, world_size)[name]
    return result
