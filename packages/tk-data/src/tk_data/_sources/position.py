"""Where a loader stands, and how that is saved."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tk_data._base.arguments import integer

_VERSION = 1


class Position(NamedTuple):
    """Counts are of global batches, so they are the same on all ranks and for any world size."""

    seed: int
    epoch: int = 0
    batch: int = 0  # Handed over in this epoch.
    step: int = 0  # Handed over in all.

    def at(self, batch: int) -> "Position":
        return Position(self.seed, self.epoch, batch, self.step + batch - self.batch)

    def next_epoch(self) -> "Position":
        return Position(self.seed, self.epoch + 1, 0, self.step)


def to_state(position: Position, length: int, batch_size: int) -> dict[str, Any]:
    sizes = {"dataset_length": length, "global_batch_size": batch_size}
    return {"version": _VERSION, **position._asdict(), **sizes}


def from_state(state: Mapping[str, Any], length: int, batch_size: int) -> Position:
    if state.get("version", _VERSION) != _VERSION:
        raise ValueError(
            f"This Loader state has version {state['version']}, but this release of tk-data "
            f"reads version {_VERSION}; use the release that saved it."
        )
    if missing := [name for name in to_state(Position(0), length, batch_size) if name not in state]:
        raise ValueError(f"This is not the state of a Loader: it lacks {missing}.")
    for name, own in (("dataset_length", length), ("global_batch_size", batch_size)):
        if state[name] != own:
            raise ValueError(
                f"The state was saved with a {name.replace('_', ' ')} of {state[name]}, but this "
                f"Loader has {own}; use the same, or leave the loader out of what is restored."
            )
    counts = (integer(name, state[name], 0) for name in ("epoch", "batch", "step"))
    return Position(integer("seed", state["seed"]), *counts)
