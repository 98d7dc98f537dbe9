"""Going back to an earlier checkpoint, without a change to the training script."""

from tk_ckpt._base.tree import listing
from tk_ckpt._base.url import Address
from tk_ckpt._read.reader import Reader, with_newest
from tk_ckpt._storage import Location, Store, find_checkpoints, open_store


def rollback(directory: Location, step: int) -> tuple[list[int], Address | None]:
    """Move the checkpoints after `step` aside. Return their steps, and where they went."""
    newest = find_checkpoints(directory)[-1]
    if newest.listed_step is None:
        raise ValueError(f"{newest.path} is one checkpoint. Give the folder that holds them all.")
    store = open_store(newest.path.parent)
    _require_step(store, step)  # Taking the lock writes a file, which bad input should not.
    # If it were corrupt, the job would fall back further than was asked, or not start. This too
    # comes before the lock, which in a bucket stops a live job.
    with_newest(store.folder(step), Reader.verify_rest)
    store.lock(wait=False)
    try:
        _require_step(store, step)
        if store.read_fingerprints():  # The steps from here are meant to change: check none.
            store.write_fingerprints(b"{}")
        later = [other for other in store.steps() if other > step]
        return later, store.supersede(later) if later else None
    finally:
        store.unlock()


def _require_step(store: Store, step: int) -> None:
    if step not in (steps := [folder.listed_step or 0 for folder in store.checkpoints()]):
        nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:10])
        raise FileNotFoundError(
            f"{store.path} has no step {step}, so nothing was moved. The nearest that it has "
            f"are {listing(nearest, 10)}."
        )
