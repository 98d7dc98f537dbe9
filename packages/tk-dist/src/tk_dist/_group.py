"""A process group's rank and size, and the basic exchanges that the rest is built on."""

import contextlib
import hashlib
import io
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tk_dist._waiting.blocking import Group as Group
from tk_dist._waiting.blocking import wait_for_collective, wait_for_gpu
from tk_dist._waiting.ranks import waiting

_SLOT = 512  # Bytes. Smaller pickles are gathered in one collective, and larger ones in two.
_LENGTH_BYTES = 8
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """Return this process's rank, or 0 without a process group.

    Examples:
        >>> get_rank()
        0
    """
    return rank_in(None)


def get_world_size() -> int:
    """Return the number of ranks, or 1 without a process group.

    Examples:
        >>> get_world_size()
        1
    """
    return size_of(None)


def barrier() -> None:
    """Wait until every rank has called this. Does nothing without a process group."""
    if has_group():
        with waiting("barrier()"):
            barrier_in(None)


def barrier_in(group: Group) -> None:
    device = wire_device(group)
    # Left to itself NCCL guesses a GPU from the rank, which is wrong under cyclic placement.
    device_ids = [device.index] if device.type == "cuda" else None
    wait_for_collective(dist.barrier(group, async_op=True, device_ids=device_ids), group)


def rank_in(group: Group) -> int:
    return dist.get_rank(group) if has_group() else 0


def size_of(group: Group) -> int:
    return dist.get_world_size(group) if has_group() else 1


def wire_device(group: Group = None, home: torch.device | None = None) -> torch.device:
    """Return the device from which the group can send a tensor on `home` (default: the CPU)."""
    home = home or torch.device("cpu")
    if not has_group() or f"{home.type}:" in dist.get_backend_config(group):
        return home
    return torch.device("cuda", torch.cuda.current_device())


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Flatten to bytes, which every back end can send. A contiguous tensor gives a view."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    # One element counts as contiguous with any stride, but `view` insists on 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """View as integers, for which a NaN equals itself."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.itemsize])


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Record no graph, and make no inference tensors: gloo's threads cannot write to those."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Plain pickling would make a CUDA context on the sender's GPU in every rank. Parameters and
        # wrappers such as DTensor pickle the plain tensor inside them, which then comes here.
        wraps = isinstance(value, torch.nn.Parameter) or hasattr(type(value), "__tensor_flatten__")
        if isinstance(value, torch.Tensor) and value.is_cuda and not wraps:
            return _to_own_gpu, (value.detach().to("cpu"),)
        return NotImplemented


def _to_own_gpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cuda")


def dumps(value: object) -> bytes:
    """Pickle `value`, so that its CUDA tensors arrive on the receiver's own GPU."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


def to_wire(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """Return `tensor` on a device from which the group can send it."""
    device = wire_device(group, tensor.device)
    if device != tensor.device:
        wait_for_gpu(group)  # The copy would wait for it too, but deaf to Ctrl-C.
    return tensor.to(device)


def _from_bytes(data: bytes, length: int, group: Group) -> torch.Tensor:
    """Return `data`, cut or padded to `length`, as a tensor that the group can send."""
    padded = bytearray(data[:length].ljust(length))
    return to_wire(torch.frombuffer(padded, dtype=torch.uint8), group)


def gather_rows(own: torch.Tensor, group: Group) -> torch.Tensor:
    """Stack every rank's tensor. All have one shape and dtype, on a device that can send."""
    size = size_of(group)
    if size == 1:
        return own[None]
    rows = own.new_empty(size, *own.shape)
    if own.numel():
        # torch has renamed this, and the old name warns.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        wait_for_collective(gather(as_bytes(rows), as_bytes(own), group, async_op=True), group)
    return rows


def all_reduce_in(group: Group, tensor: torch.Tensor, op: Any) -> None:
    """torch's all-reduce, in place. Only for integers, whose order does not matter."""
    if size_of(group) > 1:
        wait_for_collective(dist.all_reduce(tensor, op, group, async_op=True), group)


def _gather_bytes(data: bytes, length: int, group: Group) -> np.ndarray:
    return gather_rows(_from_bytes(data, length, group), group).cpu().numpy()


def _gather_slots(data: bytes, group: Group) -> np.ndarray:
    return _gather_bytes(len(data).to_bytes(_LENGTH_BYTES) + data[:_SLOT], _SLOT, group)


def all_same(value: object, group: Group, *, call: str = "another call") -> bool:
    """Tell whether `value` has one `repr` on all ranks. `call` is as in `gather_objects`."""
    return gather_counts(0, value, group, call=call) is not None


@plain_tensors()
def gather_counts(count: int, value: object, group: Group, *, call: str) -> list[int] | None:
    """Return every rank's `count`, or None unless `value` has one `repr` on all ranks.

    It takes one collective, and unpickles nothing if the values agree.
    """
    if size_of(group) == 1:
        return [count]
    data = dumps((call, hashlib.sha256(repr(value).encode()).digest()))
    slots = _gather_slots(data.ljust(_SLOT - _LENGTH_BYTES - 8) + np.int64(count).tobytes(), group)
    words = slots.view(np.int64)
    if (words[:, :-1] == words[0, :-1]).all():
        return list(words[:, -1].tolist())
    _unpickle(data, slots, group)  # Raises if the ranks are in different calls.
    return None


@plain_tensors()
def gather_objects(value: Any, group: Group = None, *, call: str = "another call") -> list[Any]:
    """Return every rank's value, in rank order.

    A public function passes its name as `call` in its first exchange. Ranks that are in different
    functions then all raise, and do not take each other's data for their own.
    """
    if size_of(group) == 1:
        return [value]
    data = dumps((call, value))
    return _unpickle(data, _gather_slots(data, group), group)


def _unpickle(data: bytes, slots: np.ndarray, group: Group) -> list[Any]:
    """Finish a gather of which this rank's pickle is `data`, and compare the calls."""
    pickles = slots[:, _LENGTH_BYTES:]
    longest = max(map(int.from_bytes, slots[:, :_LENGTH_BYTES]))
    if longest > _SLOT - _LENGTH_BYTES:
        pickles = _gather_bytes(data, longest, group)
    calls, values = zip(*map(pickle.loads, pickles), strict=True)  # `loads` ignores the padding.
    for rank, theirs in enumerate(calls):
        if theirs != calls[0]:
            raise RuntimeError(
                f"Rank 0 is in {calls[0]}, but rank {rank} is in {theirs}. Every rank must make "
                "the same collective calls in the same order: look for one under `if is_main`."
            )
    return list(values)


def broadcast_bytes(tensor: torch.Tensor, src: int, group: Group = None) -> None:
    """Overwrite a contiguous `tensor` with that of the group's rank `src`."""
    work = dist.broadcast(as_bytes(tensor), group=group, group_src=src, async_op=True)
    wait_for_collective(work, group)


@plain_tensors()
def broadcast_object(value: Any, src: int, *, call: str) -> Any:
    if get_world_size() == 1:
        return value
    sending = get_rank() == src
    data = dumps(value) if sending else b""
    # Gathered, so that every rank waits for all others and those who are late can be named.
    length = gather_objects(len(data), call=call)[src]
    tensor = _from_bytes(data, length, None)
    broadcast_bytes(tensor, src)
    return value if sending else pickle.loads(tensor.cpu().numpy().tobytes())
