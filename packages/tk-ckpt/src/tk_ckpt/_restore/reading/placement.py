"""Reading each saved tensor as the shard, in the layout and on the device that it is needed."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from tk_ckpt._base.tensors import Box, LocalBoxes, is_dtensor, local_box, with_order
from tk_ckpt._base.tree import Place, label, map_leaves
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._restore.reading.sources import Source
from tk_ckpt._restore.targets import Target

Sharding = tuple[Any, tuple[Any, ...]]  # A device mesh and placements.


@dataclass(eq=False, slots=True)
class _Arrival:
    """A tensor that has been requested. Its `value` is there once the source has been read."""

    data: Any
    stored: Stored
    sharding: Sharding | None
    device: torch.device
    is_generator: bool = False
    finished: bool = False  # Whether `data` is the value by now. Tied tensors ask for it again.

    def value(self) -> Any:
        if not self.finished:
            self.data, self.finished = self._finish(self.data, self.stored), True
        return self.data

    def _finish(self, data: torch.Tensor, stored: Stored) -> Any:
        if self.is_generator:  # It stays a tensor if this process lacks its device.
            has_device = self.device.type == stored.generator
            return torch.Generator(self.device).set_state(data) if has_device else data
        if stored.convert:
            value = stored.convert(data)
            return value.to(self.device) if stored.sparse else value
        tensor = with_order(data, stored.record.order).to(self.device)
        if self.sharding is None:
            return tensor
        whole = with_order(torch.empty(stored.shape, device="meta"), stored.record.order)
        return _as_dtensor(tensor, whole, self.sharding)


def _as_dtensor(shard: torch.Tensor, whole: torch.Tensor, sharding: Sharding) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    tensor: torch.Tensor = DTensor.from_local(
        shard, *sharding, run_check=False, shape=whole.shape, stride=whole.stride()
    )
    # `from_local` moves the shard to the mesh's device, but FSDP2 may keep its state off it.
    return tensor.to(shard.device) if shard.is_cpu and not tensor.is_cpu else tensor


def _saved_device(kind: str) -> torch.device:
    """Return this rank's device of the kind that a tensor was saved from, or else the CPU."""
    backend = getattr(torch, kind, None) if kind in ("cuda", "xpu", "mps") else None
    return torch.device(kind if backend and backend.is_available() else "cpu")


class Placer:
    """Requests the tensors of saved values. Tied ones are read once, and stay tied."""

    def __init__(self, source: Source, targets: list[Target]) -> None:
        self._source = source
        self._arrivals: dict[Hashable, _Arrival] = {}
        self._boxes = LocalBoxes()
        self._saved_device = functools.cache(_saved_device)
        tensors = [tensor for target in targets for tensor in target.tensors.values()]
        self._meshes = {t.device_mesh.ndim: t.device_mesh for t in tensors if is_dtensor(t)}

    def request(self, saved: Any, target: Target | None) -> Any:
        """Request the tensors in `saved`, for `arrived`. Without a target, shards are joined."""

        def request(at: Place, leaf: Any) -> Any:
            if not isinstance(leaf, Stored):
                return leaf
            sharding = device = None
            if target is not None and leaf.generator:
                device = self._saved_device(leaf.generator)
                return _Arrival(self._source.request(leaf), leaf, None, device, is_generator=True)
            if target is not None and leaf.convert is None:
                sharding, device = self._sharding(target, at, leaf), target.device_for(at, leaf)
            elif target is not None and leaf.sparse:
                device = target.device_for(at, leaf)
            device = device or self._saved_device(leaf.record.device)
            key = leaf.rank, leaf.name, leaf.kind, sharding, device
            if key not in self._arrivals:
                box = sharding and self._boxes.get(leaf.name, leaf.shape, *sharding)
                self._arrivals[key] = _Arrival(
                    self._source.request(leaf, box), leaf, sharding, device
                )
            return self._arrivals[key]

        return map_leaves(request, saved)

    def _sharding(self, target: Target, at: Place, stored: Stored) -> Sharding | None:
        model: Any = target.model_for(at, stored)
        if model is not None:
            fits = is_dtensor(model) and model.ndim == len(stored.shape)
            return (model.device_mesh, tuple(model.placements)) if fits else None
        # State that an object makes on first use is sharded as it was, if there is a mesh for it.
        dims = stored.record.sharding
        if dims is None or len(dims) not in self._meshes or target.joins_shards:
            return None
        from torch.distributed.tensor import Replicate, Shard

        placements = tuple(Replicate() if dim is None else Shard(dim) for dim in dims)
        return self._meshes[len(dims)], placements


def arrived(requested: Any) -> Any:
    """Return a requested value, once its source has been read."""
    return map_leaves(lambda _, leaf: leaf.value() if type(leaf) is _Arrival else leaf, requested)


def shard_like(target: Target, value: Any) -> Any:
    """Cut the whole tensors that a reshard function returned, where the target has DTensors."""

    def shard(at: Place, leaf: Any) -> Any:
        model: Any = getattr(target, "models", target.tensors).get(at)
        if not is_dtensor(model) or type(leaf) is not torch.Tensor or leaf.shape != model.shape:
            return leaf
        mesh, placements = model.device_mesh, model.placements
        box = local_box(label(target.place + at), leaf.shape, mesh, placements)
        part = leaf[box.within(Box.whole(leaf.shape))].clone()
        return _as_dtensor(part, leaf, (mesh, placements))

    return map_leaves(shard, value)
