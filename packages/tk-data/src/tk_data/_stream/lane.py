"""One lane of a stream: an iterator over epoch after epoch, which can go on from a mark."""

import hashlib
import io
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from tk_data._base.checksums import Sums, add
from tk_data._base.messages import NEW_RUN, error_context
from tk_data._order.hashing import mix, text_key
from tk_data._stream.maker import Maker, UnseededError, is_resumable

_CHUNK = 256
# A state is trusted only if this many samples after it come again. Fewer could match by chance.
_TRIAL = 16
# A large state, such as a shuffle buffer, is taken less often: about this many bytes a sample.
_STATE_BYTES_A_SAMPLE = 4096
# A lane may get only empty shards in an epoch, but not in this many in a row.
_MOST_EMPTY_EPOCHS = 20
# Lanes, or a lane's epochs, that begin with this many equal samples are copies of each other.
OPENING = 16
SAME_EPOCHS = (
    "An epoch of the Stream repeats the one before: the same samples, in the same order. To train "
    "on a new order, let `make(lane, lanes, epoch)` seed its shuffle with `epoch`."
)


class Snapshot(NamedTuple):
    """An iterable's own state, from before its mark, so that the samples between can test it."""

    samples: int
    sums: Sums
    due: int  # The count of samples from which the next snapshot is taken.
    state: bytes  # Pickled. That stays within the job: a loader's state has the objects.


class Mark(NamedTuple):
    """Where a lane stands."""

    taken: int = 0  # Samples over all epochs.
    epoch: int = 0
    samples: int = 0  # Of this epoch.
    sums: Sums = (0, 0)  # Of those.
    stateful: bool = True
    snapshots: tuple[Snapshot, ...] = ()  # The latest that has a full trial, and any newer one.


Marks = dict[int, Mark]  # By lane.


class Lane:
    def __init__(self, maker: Maker, number: int, mark: Mark) -> None:
        self._maker, self._number, self.mark = maker, number, mark
        self._iterator: Iterator[Any] | None = None
        self._taken, self._epoch, self._samples, self._sums = mark[:4]
        self._snapshots = mark.snapshots
        self._openings: dict[int, bytes] = {}  # Of the first two epochs read from their start.

    def take(self, first: int, last: int) -> list[Any]:
        """Return the samples `first:last`, counted over all epochs, and move `mark` after them."""
        while True:
            try:
                if self._iterator is None:
                    self._resume()
                while self._taken < first:
                    self._read(min(_CHUNK, first - self._taken))
                self._take_snapshot()
                samples = self._read(last - first)
            except UnseededError:
                self._iterator = None
                continue
            if len(self._snapshots) > 1 and self._snapshots[-1].samples + _TRIAL <= self._samples:
                self._snapshots = self._snapshots[-1:]
            place = self._epoch, self._samples, self._sums
            self.mark = Mark(last, *place, bool(self._holders), self._snapshots)
            return samples

    def _resume(self) -> None:
        mark = self.mark
        snapshot = next((s for s in mark.snapshots if s.samples + _TRIAL <= mark.samples), None)
        is_loaded = snapshot and self._reaches(mark, snapshot)
        if is_loaded or self._reaches(mark, None):
            if snapshot and not is_loaded:
                self._maker.notices.add(
                    "The Stream's iterable gave other samples after load_state_dict, so its "
                    "state_dict leaves something out, such as a shuffle buffer. The loader has "
                    "replayed the epoch instead, which is slow, but gives the right batches."
                )
        elif (self._samples, self._sums[0]) == (mark.samples, mark.sums[0]):
            self._maker.notices.add(
                "The Stream gives other floating-point values than before the loader's state was "
                "saved, so this run differs from one that was never stopped. Its data or its "
                "processor has changed, or `make` has a generator that it does not seed."
            )
        else:
            raise ValueError(
                f"Lane {self._number} of the Stream gives other samples in epoch {mark.epoch} than "
                "before the loader's state was saved. Its data has changed, or `make` depends on "
                "more than its arguments: the rank, the time, the order of a folder's listing, an "
                f"unseeded generator, or a path that it puts in the samples. {NEW_RUN}"
            )
        self._taken, self._sums, self._snapshots = mark.taken, mark.sums, mark.snapshots

    def _reaches(self, mark: Mark, snapshot: Snapshot | None) -> bool:
        """Read up to `mark`, from a snapshot or the epoch's start. Tell whether it matches."""
        self._open(mark.epoch, snapshot)
        while self._samples < mark.samples:
            if not self._read_in_epoch(min(_CHUNK, mark.samples - self._samples)):
                return False
        return self._sums == mark.sums

    def _open(self, epoch: int, snapshot: Snapshot | None) -> None:
        self._epoch, self._snapshots = epoch, ()
        self._samples, self._sums = snapshot[:2] if snapshot else (0, (0, 0))
        self._digests: list[bytes] = []  # Of the epoch's first samples.
        self._holders: dict[str, Any] = {}
        self._iterator = None  # Closed first, as its threads may use what the next one does.
        states = pickle.loads(snapshot.state) if snapshot else {}
        with error_context(lambda: f"opening {self}"):
            iterable = self._maker.iterable(self._number, epoch)
            self._hold("iterable", iterable, states)
            self._iterator = iter(iterable)
            if self._iterator is not iterable:
                self._hold("iterator", self._iterator, states)

    def _hold(self, name: str, holder: Any, states: dict[str, Any]) -> None:
        if is_resumable(holder):
            self._holders[name] = holder
            if name in states:
                holder.load_state_dict(states[name])

    def _take_snapshot(self) -> None:
        due = self._snapshots[-1].due if self._snapshots else 1
        if self._holders and self._samples >= due:
            with error_context(lambda: f"taking the state_dict of {self}"):
                state = pickle.dumps({name: h.state_dict() for name, h in self._holders.items()})
            # Rounded, since equal states need not pickle to quite the same size.
            gap = max(_TRIAL, 2 ** len(state).bit_length() // _STATE_BYTES_A_SAMPLE)
            new = Snapshot(self._samples, self._sums, self._samples + gap, state)
            self._snapshots = (*self._snapshots[-1:], new)

    def _read(self, count: int) -> list[Any]:
        samples: list[Any] = []
        empty = 0
        while len(samples := samples + self._read_in_epoch(count - len(samples))) < count:
            if (empty := 0 if self._samples else empty + 1) >= _MOST_EMPTY_EPOCHS:
                raise ValueError(
                    f"Lane {self._number} of {self._maker.lanes} of the Stream has no samples in "
                    f"epochs {self._epoch - empty + 1} to {self._epoch}. Every lane needs some: "
                    "use fewer lanes, or split the data by sample and not by file. `make` must "
                    "return a new iterable each time."
                )
            self._open(self._epoch + 1, None)
        self._taken += count
        return samples

    def _read_in_epoch(self, count: int) -> list[Any]:
        """Return the next `count` samples, or fewer at the epoch's end."""
        assert self._iterator is not None
        samples: list[Any] = []
        key = text_key("stream", self._maker.run_seed, self._number, self._epoch)
        with error_context(lambda: f"reading sample {self._samples + len(samples)} of {self}"):
            try:
                for seed in mix(key, np.arange(self._samples, self._samples + count)).tolist():
                    self._maker.seed(seed)
                    samples.append(next(self._iterator))
                    self._sums = add(self._sums, samples[-1])
            except StopIteration:
                self._iterator = iter(())  # Some iterators would start again.
        self._maker.check_draws()
        if self._samples == len(self._digests) < OPENING and len(self._openings) < 2:
            self._note_opening(samples, len(samples) < count)
        self._samples += len(samples)
        return samples

    def _note_opening(self, samples: list[Any], has_ended: bool) -> None:
        digests = self._digests
        digests += map(_digest, samples[: OPENING - len(digests)])
        # Samples that are all alike, such as placeholders, show nothing.
        if (has_ended or len(digests) == OPENING) and len(set(digests)) > 1 and all(digests):
            self._openings[self._epoch] = hashlib.blake2b(b"".join(digests)).digest()
            if not self._epoch:
                self._maker.openings[self._number] = self._openings[0]
            if len(set(self._openings.values())) < len(self._openings):
                self._maker.notices.add(SAME_EPOCHS)

    def __str__(self) -> str:
        return f"lane {self._number} in its epoch {self._epoch}"


class _ValuePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # torch's own pickle holds an address.
            return tuple, ([value.shape, value.double().numpy(force=True)],)
        return NotImplemented


def _digest(sample: Any) -> bytes:
    """Cover the whole of a sample, as the running checksum does not. Return b"" if that fails."""
    try:
        _ValuePickler(file := io.BytesIO()).dump(sample)
    except Exception:
        return b""
    return hashlib.blake2b(file.getvalue()).digest()
