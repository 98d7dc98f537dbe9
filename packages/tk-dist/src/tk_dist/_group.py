"""Questions about a process group, and Python objects sent through one."""

import contextlib
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

Group = dist.ProcessGroup | None  # None is the default group.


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
        device = wire_device()
        # Left to itself NCCL guesses a GPU from the rank, which is wrong under cyclic placement.
        dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)


def rank_in(group: Group) -> int:
    return dist.get_rank(group) if has_group() else 0


def size_of(group: Group) -> int:
    return dist.get_world_size(group) if has_group() else 1


def wire_device(group: Group = None, home: torch.device | None = None) -> torch.device:
    """Return where a tensor that lives on `home` (default: the CPU) must be to be sent."""
    home = home or torch.device("cpu")
    if not has_group() or f"{home.type}:" in dist.get_backend_config(group):
        return home
    return torch.device("cuda", torch.cuda.current_device())


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Flatten to bytes, which every back end can send. A contiguous tensor gives a view."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    # One element counts as contiguous with any stride, but `view` insists on 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Record no graph, and make no inference tensors: gloo's threads cannot write to those."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Plain pickling would put the tensor on the sender's GPU in every rank.
        if type(value) is torch.Tensor and value.is_cuda:
            return _to_own_gpu, (value.detach().cpu(),)
        return NotImplemented


def _to_own_gpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cuda()


def _dumps(value: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


@plain_tensors()
def gather_objects(value: Any, group: Group = None) -> list[Any]:
    """Return every rank's value, in rank order."""
    size = size_of(group)
    if size == 1:
        return [value]
    pickles = [b""] * size
    dist.all_gather_object(pickles, _dumps(value), group)
    return [pickle.loads(data) for data in pickles]


@plain_tensors()
def broadcast_object(value: Any, src: int) -> Any:
    if get_world_size() == 1:
        return value
    sending = get_rank() == src
    box = [_dumps(value) if sending else b""]
    dist.broadcast_object_list(box, src)
    return value if sending else pickle.loads(box[0])
