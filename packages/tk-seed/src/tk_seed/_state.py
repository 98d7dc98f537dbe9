"""`RandomState`."""

import torch.distributed as dist

from tk_seed import _seeding
from tk_seed._common.groups import place_in
from tk_seed._common.random_state import GlobalGenerators


class RandomState(GlobalGenerators):
    """The generators of Python, NumPy, torch and the GPUs in use, as one stateful object.

    It holds nothing itself: `state_dict` reads the generators as they are at that moment.
    The state differs by rank. No context is opened on any device.

    Args:
        group: The ranks that hold different data, as given to `seed_everything`. After a restore
            on another mesh, tensor- and pipeline-parallel peers then still share their streams.

    Examples:
        >>> import torch
        >>> state = RandomState().state_dict()
        >>> first = torch.rand(3)
        >>> RandomState().load_state_dict(state)
        >>> torch.equal(first, torch.rand(3))
        True
    """

    _has_group = False

    def __init__(self, *, group: "dist.ProcessGroup | None" = None) -> None:
        super().__init__(place_in(group))
        self._has_group = group is not None

    @property
    def _in_subgroup(self) -> bool:
        return self._place is not None

    @property
    def _without_group(self) -> list[str]:
        """A Checkpointer refuses these calls if its model is split over ranks."""
        calls = ["seed_everything(per_rank=True)"] if _seeding.without_group else []
        return calls if self._has_group else [*calls, "RandomState()"]
