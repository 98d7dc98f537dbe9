"""The loader's shuffle, for a stock `DataLoader`."""

from collections.abc import Iterator, Sized

import numpy as np
from torch.utils.data import Sampler

from tk_data._base.arguments import dataset_length, integer, rank_and_world_size
from tk_data._order.hashing import shuffled

_BLOCK = 4096


class DistributedSampler(Sampler[int]):
    """This rank's indices for a stock `DataLoader`, computed as they are needed.

    Rank `r` gets every `world_size`-th index of the epoch's order, from the `r`-th on. With
    neither `round_down` nor `pad`, each index comes exactly once over the ranks.

    Args:
        dataset: Anything with a length.
        world_size: Defaults to the process group's.
        rank: Defaults to the process group's.
        shuffle: Use the order that `Loader` has for this seed and epoch.
        seed: The same on all ranks.
        round_down: Make the shares equal by dropping the end of the order.
        pad: Make the shares equal by repeating the start of the order, unless `round_down` is
            set. Defaults to `shuffle`.

    Examples:
        >>> [list(DistributedSampler(range(5), 2, rank, shuffle=False)) for rank in range(2)]
        [[0, 2, 4], [1, 3]]
    """

    def __init__(
        self,
        dataset: Sized,
        world_size: int | None = None,
        rank: int | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        round_down: bool = False,
        pad: bool | None = None,
    ) -> None:
        dataset_length(dataset)
        self._dataset = dataset
        self._rank, self._world_size = rank_and_world_size(rank, world_size)
        if round_down and len(dataset) < self._world_size:
            raise ValueError(
                f"round_down leaves none of the {len(dataset)} samples for {self._world_size} "
                "ranks; use pad=True instead."
            )
        self._shuffle, self._seed, self._epoch = shuffle, integer("seed", seed), 0
        self._round_down, self._pad = round_down, shuffle if pad is None else pad

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of later iterations. Without this call, every epoch has the same."""
        self._epoch = integer("epoch", epoch, 0)

    def __len__(self) -> int:
        share, rest = divmod(len(self._dataset), self._world_size)
        if self._round_down:
            return share
        return share + (rest > (0 if self._pad else self._rank))

    def __iter__(self) -> Iterator[int]:
        return self._indices(len(self), len(self._dataset), self._epoch)

    def _indices(self, count: int, length: int, epoch: int) -> Iterator[int]:
        for start in range(0, count, _BLOCK):
            turns = np.arange(start, min(start + _BLOCK, count))
            order = (turns * self._world_size + self._rank) % length
            if self._shuffle:
                order = shuffled(order, length, self._seed, epoch)
            yield from order.tolist()
