"""Running means that neither wait for the device nor keep graphs alive."""

from __future__ import annotations

import abc
import collections
import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from tk_log._base.collectives import gather
from tk_log._base.values import only_element, require_mapping, scalar
from tk_log._common import logger
from tk_log._common.groups import distributed, place_in, rank_and_size
from tk_log._journal import EVENTS, journals

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

    Number = float | Tensor

Sums = dict[str, list[float]]  # By key: the total of value x n, and the total of n.


class _Meter(abc.ABC):
    """Makes up for a flush that followed the restored save. See `tk_log._journal`."""

    _name, _step = "", -1
    _calls: tuple[str, ...] = ()  # Since the last step or save: "update", or "reset" for a flush.
    _restored_by = ""  # The Checkpointer's event, until the first call or step.
    _at_step: Mapping[str, Any]  # A snapshot.
    _final_state: dict[str, Any] | None = None  # Stands for the state of a finished job.
    _fresh: Any = None  # A copy with only the restart's updates, in case no flush is repeated.

    @abc.abstractmethod
    def _clear(self) -> None: ...

    @abc.abstractmethod
    def _snapshot(self) -> dict[str, Any]:
        """Return the state, with any tensors still unread."""

    @abc.abstractmethod
    def _load(self, state: Mapping[str, Any]) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's sums since the last flush or reset."""
        return self._final_state or dict(_plain(self._snapshot()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace this rank's sums."""
        self._load(state)
        self._restored_by, self._calls, self._fresh = "", (), None
        self._final_state = _plain(self._snapshot()) | _late(state) if _late(state) else None

    def _on_checkpoint(self, name: str, event: str, step: int) -> None:
        if event not in EVENTS:
            return
        if event in ("resume", "fork"):
            self._restored_by = event
        elif step != self._step:
            if self._fresh:
                self._load(self._fresh.state_dict())
            self._catch_up(next_call=None)
        elif event == "finish" and "reset" in self._calls:
            self._final_state = _plain(self._at_step) | {"late_calls": list(self._calls)}
        self._name, self._step, self._calls, self._at_step = name, step, (), self._snapshot()

    def _note(self, call: str) -> None:
        if self._calls[-1:] != (call,):
            self._catch_up(call)
            self._calls = (*self._calls[:2], call)
            for journal in list(journals):
                journal.note_meter(self._name, call, self._step)

    def _catch_up(self, next_call: str | None) -> None:
        """Act before the restart's first call or, if none has come, at its first step."""
        calls = self._final_state["late_calls"] if self._final_state else []
        if self._restored_by == "resume" and not calls:
            pasts = [each.read(0, self._step) for each in journals if each.has_resumed]
            calls = max((p.meters.get(self._name, []) for p in pasts if p), key=len, default=[])
        self._restored_by, self._final_state, self._fresh = "", None, None
        if next_call == "reset" or not calls:  # A flush that is repeated needs the restored sums.
            return
        if "reset" in (calls[:1] if next_call else calls):
            self._clear()
        elif "reset" in calls:
            self._fresh = copy.copy(self)
            self._fresh._clear()
            self._fresh._calls = ("update",)
        elif not next_call and rank_and_size()[0] == 0:
            message = "The meter %r was updated after the save of step %d. Update it before saving."
            logger.warning(message, self._name, self._step)


class Meters(_Meter):
    """Named means over the steps since the last flush, and over all ranks.

    Each key has one float64 sum, added up in the order of the updates. Its bits therefore do not
    depend on when it was read, saved or restored.

    Args:
        group: The ranks that hold different data, such as `mesh["dp"].get_group()`. Only they
            take part in a flush, so tensor-parallel peers count once. The default is all ranks.

    Examples:
        >>> meters = Meters()
        >>> meters.update(loss=1.0, n=3)
        >>> meters.update(loss=5.0, n=1)
        >>> meters.peek("sum"), meters.flush(), meters.flush()
        ({'loss': 8.0}, {'loss': 2.0}, {})
    """

    # A Checkpointer looks for these on the class, to refuse a missing group if its model is split.
    _without_group: tuple[str, ...] = ()
    _in_subgroup = False

    def __init__(self, *, group: ProcessGroup | None = None) -> None:
        self._place = place_in(group)
        self._without_group = ("Meters()",) if group is None else ()
        self._in_subgroup = self._place is not None
        self._group = group if self._place else None
        # A sum moves to a device with the first value that lives there.
        self._sums: dict[str, tuple[Number, Number]] = {}
        self._last_flush: Sums = {}  # For progress to show until the next update.

    def update(
        self, mapping: Mapping[str, Any] | None = None, /, *, n: Any = 1, **values: Any
    ) -> None:
        """Add values, each the mean over `n` samples. It never waits for a GPU.

        The values and `n` are numbers or tensors of one element. With `n=0` the values count for
        nothing, even NaN, which is the mean of an empty batch. Use `mapping` for keys that are
        not Python names, or are `"n"`. A DTensor that is not replicated needs the call on all
        ranks.
        """
        if mapping is not None:
            require_mapping(mapping)
            if twice := values.keys() & mapping.keys():
                raise ValueError(f"{sorted(twice)} are in the mapping and also keywords.")
            values = {**mapping, **values}
        n = _operand("n", n)
        if isinstance(n, float):
            _check_weight(n)
        self._note("update")
        if self._fresh:
            self._fresh.update(values, n=n)
        # Built first and stored after, so that a bad value leaves the other keys as they were.
        self._sums |= {
            key: _add(*self._sums.get(key, (0.0, 0.0)), _operand(key, value), n)
            for key, value in values.items()
        }

    def peek(self, reduce: Literal["mean", "sum"] = "mean") -> dict[str, float]:
        """Return this rank's values as `flush` would, without a reset or a collective call."""
        return _reduced(_plain(self._sums), reduce)

    def flush(self, reduce: Literal["mean", "sum"] = "mean") -> dict[str, float]:
        """Return the means weighted by `n` over all ranks, and start afresh.

        Call this on every rank, also one with no updates; the others block until you do. All get
        the same keys and bits. `"sum"` gives the totals of value times `n`. The mean of a key
        whose `n` add up to 0 is NaN.
        """
        sums = _plain(self._sums)
        if (dist := distributed()) and dist.get_world_size(self._group) > 1:
            # Gathered, not reduced: keys may differ by rank, and a backend picks its own order.
            sums = _merged(gather(sums, "Meters.flush", self._group))
        result = _reduced(sums, reduce)
        self._note("reset")
        self._sums, self._last_flush = {}, sums
        return result

    def reshard_state(
        self, states: Sequence[Mapping[str, Any]], rank: int, world_size: int
    ) -> dict[str, Any]:
        """Give each old rank's sums to exactly one of the new ranks.

        With `group`, a rank is known by its place in that group, and peers count once.
        """
        by_place: dict[int, Sums] = {}
        for index, state in enumerate(states):
            place = state.get("data_parallel", [index])[0]
            by_place[place] = state["sums"] | by_place.get(place, {})  # Stages differ in keys.
        rank, world_size = self._place or (rank, world_size)
        mine = (by_place[place] for place in sorted(by_place)[rank::world_size])
        return {"sums": _merged(mine)} | _late(states[0])

    def _clear(self) -> None:
        self._sums = {}

    def _latest(self) -> dict[str, float]:
        return _reduced(_plain(self._sums) or self._last_flush, "mean")

    def _snapshot(self) -> dict[str, Any]:
        place = {"data_parallel": self._place} if self._place else {}
        return {"sums": dict(self._sums), **place}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._sums = {key: (float(total), float(n)) for key, (total, n) in state["sums"].items()}


class AverageMeter(_Meter):
    """The mean of one value on this rank, over all updates or over the last `window` of them.

    Unlike `Meters`, it reads a tensor at once, and so waits for its device.

    Attributes:
        val: The last value; 0 before the first.

    Examples:
        >>> meter = AverageMeter(window=2)
        >>> for value in (1, 2, 6):
        ...     meter.update(value)
        >>> meter.val, meter.avg, meter.sum, meter.count
        (6.0, 4.0, 8.0, 2)
    """

    def __init__(self, window: int = 0) -> None:
        if not isinstance(window, int) or window < 0:
            raise ValueError(f"window={window!r}; give a number of updates, or 0 for all.")
        self._window = window
        self._clear()

    def reset(self) -> None:
        """Forget all updates."""
        self._note("reset")
        self._clear()

    def _clear(self) -> None:
        self.val = 0.0
        # Pairs of value x n and n: one for each update or, without a window, one for all.
        self._parts = collections.deque[tuple[float, float]](maxlen=self._window or 1)

    def update(self, value: Any, n: Any = 1) -> None:
        """Add a value that is the mean over `n` samples. With `n=0` it counts for nothing."""
        caller = "AverageMeter.update"
        value, n = float(_number("value", value, caller)), _number("n", n, caller)
        _check_weight(n)
        self._note("update")
        if self._fresh:
            self._fresh.update(value, n)
        if n:
            self.val = value
            self._append(value * n, n)

    def _append(self, total: float, n: float) -> None:
        if self._parts and not self._window:
            total, n = self._parts[0][0] + total, self._parts[0][1] + n
        self._parts.append((total, n))

    @property
    def sum(self) -> float:
        """The total of value times `n`, within the window if there is one."""
        return sum((total for total, _ in self._parts), 0.0)

    @property
    def count(self) -> float:
        """The total of `n`, within the window if there is one."""
        return sum(n for _, n in self._parts)

    @property
    def avg(self) -> float:
        """`sum / count`; 0 before the first update."""
        return self.sum / self.count if self._parts else 0.0

    def _snapshot(self) -> dict[str, Any]:
        return {"val": self.val, "parts": tuple(self._parts)}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._clear()
        self.val = state["val"]
        for total, n in state["parts"]:
            self._append(total, n)

    def reshard_state(
        self, states: Sequence[Mapping[str, Any]], rank: int, world_size: int
    ) -> dict[str, Any]:
        """Give each old rank's updates to exactly one of the new ranks."""
        mine = states[rank::world_size]
        # A rank's own come last, so that they are the ones that a window keeps.
        parts = [part for state in reversed(mine) for part in state["parts"]]
        return {"val": mine[0]["val"] if mine else 0.0, "parts": parts} | _late(states[0])


def _late(state: Mapping[str, Any]) -> dict[str, Any]:
    return {"late_calls": state["late_calls"]} if "late_calls" in state else {}


def _plain(value: Any) -> Any:
    """Return nested sums as dicts, lists and numbers. It waits for the GPU."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, int) else float(value)


def _number(key: str, value: Any, caller: str) -> float:
    number = scalar(key, value, caller)
    if number is None or isinstance(number, str):
        raise TypeError(f"{key!r} is {number!r}, but a meter needs a number or a tensor.")
    return number


def _operand(key: str, value: Any) -> Number:
    """Return a value as a float if that takes no waiting, else as a tensor without a graph."""
    if type(value) is float or type(value) is int:
        return float(value)
    # MPS has no float64, so its values are read too.
    if getattr(value, "is_cpu", True) or value.is_mps or value.dtype.is_complex:
        return float(_number(key, value, "Meters.update"))
    return only_element(key, value, "Meters.update").detach()  # type: ignore[no-any-return]


def _add(total: Number, weight: Number, value: Number, n: Number) -> tuple[Number, Number]:
    """Return the sums after one more update.

    Which operation runs depends only on the update, never on where the sums live, for a restore
    brings them back as floats. None is in place, which tensors from inference mode would refuse.
    """
    if not isinstance(n, float):
        n = _beside(n.double(), weight)
        product = (n * _beside(value, n)).masked_fill(n == 0, 0.0)
        return total + _beside(product, total), weight + n
    if n == 0:
        return total, weight
    if isinstance(value, float):
        return total + value * n, weight + n
    if isinstance(total, float):
        total = value.double().new_full((), total)
    return total.add(_beside(value, total), alpha=n), weight + n


def _beside(value: Any, other: Number) -> Any:
    """Bring a tensor to the device of another, for a model that is spread over several GPUs."""
    if isinstance(value, float) or isinstance(other, float) or value.device == other.device:
        return value
    return value.to(other.device, non_blocking=True)


def _merged(parts: Iterable[Sums]) -> Sums:
    merged: Sums = {}
    for part in parts:
        for key, (total, n) in part.items():
            before = merged.get(key, [0.0, 0.0])
            merged[key] = [before[0] + total, before[1] + n]
    return merged


def _reduced(sums: Sums, reduce: str) -> dict[str, float]:
    if reduce not in ("mean", "sum"):
        raise ValueError(f"reduce={reduce!r}; use 'mean' or 'sum'.")
    if reduce == "sum":
        return {key: total for key, (total, _) in sums.items()}
    return {key: total / n if n else math.nan for key, (total, n) in sums.items()}


def _check_weight(n: float) -> None:
    if not 0 <= n < math.inf:
        raise ValueError(f"n={n}, but it counts samples: it must be finite and not negative.")
