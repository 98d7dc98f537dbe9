"""A loader's position, and what a source yields."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tk_data._base.messages import Messages


class Position(NamedTuple):
    """Where a loader stands. It counts global batches, so it is the same on all ranks."""

    seed: int
    epoch: int = 0
    batch: int = 0  # Delivered or skipped in this epoch.
    step: int = 0  # Delivered over all epochs.
    skipped_at: int = -1  # The last step at which batches were skipped.
    first_step: int = 0  # The step at which this epoch began.
    left_at: int = 0  # The batch at which the loop before was left, if it did not finish.
    detail: Any = None  # Whatever else the source needs to go on from here.

    def next_epoch(self) -> "Position":
        return self._replace(
            epoch=self.epoch + 1, batch=0, first_step=self.step, left_at=0, detail=None
        )


# Lists a batch's indices. It is seldom called, so the work is put off until then.
Identify = Callable[[], list[Any]] | None
# Each of this rank's batches, with the position after it. The last is `NO_BATCH`, with the position
# where reading ended: in the next epoch if this one is used up.
Items = Iterator[tuple[Any, tuple[Position, Identify]]]
NO_BATCH: Any = object()
State = Mapping[str, Any]


def report_changes(messages: Messages, saved: State, now: State, place: str) -> None:
    """Log the arguments that differ from a state's. `place` says where reading goes on."""

    def describe(name: str, value: Any) -> str:
        if name in ("weights", "batches"):
            return f"{name}=..." if value else f"{name}=None"
        return f"{name}={value or None}" if name == "micro_batch_size" else f"{name}={value}"

    if not (changed := [name for name in now if saved[name] != now[name]]):
        return
    before, after = (", ".join(describe(n, one[n]) for n in changed) for one in (saved, now))
    effect = f"It goes on {place}, with other batches than the run that saved it would have had."
    if "global_batch_size" in changed:
        effect += " `step` still counts batches, so check lengths and intervals that are in steps."
    if saved["batch"] and {"shuffle", "weights", "batches"}.intersection(changed):
        effect += f" The rest of epoch {saved['epoch']} will repeat and miss samples."
    messages.log(
        f"The loader's state was saved with {before}, and is loaded with "
        f"{'other weights' if before == after else after}. {effect}"
    )
