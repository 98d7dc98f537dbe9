"""What a restore reads from: one of our checkpoints, or a `torch.save` file."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from tk_ckpt._base.tensors import Box, dim_order, identity
from tk_ckpt._base.tree import Place, below, label, map_leaves
from tk_ckpt._base.url import Address
from tk_ckpt._format.manifest import ABSENT, IMPLICIT, Manifest
from tk_ckpt._format.tensor_info import Record, Stored
from tk_ckpt._format.values import as_saved
from tk_ckpt._restore import fixes
from tk_ckpt._restore.reading.neighbours import SharedReading
from tk_ckpt._weights.download import local_copy
from tk_ckpt._weights.formats.files import read_file
from tk_ckpt._weights.formats.rebuild import Placeholder, describe


class CheckpointSource:
    def __init__(self, manifest: Manifest, reading: SharedReading) -> None:
        self.path, self.step, self.world_size = manifest.folder, manifest.step, manifest.world_size
        self.names, self.version = list(manifest.entries), manifest.version
        self.marked = {name for name, entry in manifest.entries.items() if entry["per_rank"]}
        self.has, self.value, self.varies = manifest.has, manifest.value, manifest.varies
        self.notes = manifest.notes
        self.parameters, self.request = manifest.parameters, reading.request


class TorchFileSource:
    """A dict of entries, taken to be what a single rank saved."""

    world_size, version, marked = 1, 0, frozenset[str]()

    def __init__(self, path: Address) -> None:
        self.path = path
        with local_copy(path) as file:
            self._entries = read_file(file)
        if not isinstance(self._entries, dict):
            raise ValueError(f"{path} holds {describe(self._entries)}, not a dict of entries.")
        self.names = list(self._entries)
        self._tensors: dict[str, torch.Tensor] = {}
        self._ties: dict[Hashable, str] = {}
        step = self._entries.get("step", 0)
        try:
            self.step = int(step)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            self.step = -1
        if self.step < 0 or self.step != step:
            raise ValueError(f"The entry 'step' of {path} is {step!r}, not a count of steps.")

    def value(self, entry: str, rank: int) -> Any:
        return map_leaves(self._stored, self._entries.get(entry, ABSENT), (entry,))

    def has(self, entry: str, rank: int) -> bool:
        return entry in self._entries

    def notes(self, entry: str, rank: int) -> dict[str, dict[str, Any]]:
        return {}

    def varies(self, entry: str) -> bool:
        return False

    def parameters(self, entry: str, rank: int, place: str) -> None:
        return None

    def request(self, stored: Stored, box: Box | None = None) -> torch.Tensor:
        whole = Box.whole(stored.shape)
        part = self._tensors[stored.name][(box or whole).within(whole)]
        return part.clone(memory_format=torch.contiguous_format)  # A view keeps the whole file.

    def _stored(self, place: Place, leaf: Any) -> Any:
        if isinstance(leaf, Placeholder):
            raise ValueError(
                f"'{label(place)}' in {self.path} is a {leaf.name}, which only the file's code "
                f"could rebuild. {fixes.without(place[0])}"
            )
        if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
            return leaf
        name = self._ties.setdefault(identity(leaf), str(len(self._ties)))
        self._tensors[name] = leaf.detach()
        record = Record(leaf.dtype, tuple(leaf.shape), "cpu", dim_order(leaf), None, ())
        return Stored(name, 0, record)


Source = CheckpointSource | TorchFileSource


class Saved:
    """What each rank saved, by place. An entry is decoded once for each rank that is asked for."""

    def __init__(self, source: Source) -> None:
        self._value, self.notes = functools.cache(source.value), functools.cache(source.notes)
        self.varies, self._has = functools.cache(source.varies), source.has

    def value(self, place: Place, rank: int) -> Any:
        entry = self._value(place[0], rank) if self._has(place[0], rank) else ABSENT
        return below(entry, tuple(map(as_saved, place[1:])), ABSENT)

    def note(self, place: Place, rank: int) -> dict[str, Any]:
        own, implicit = (
            self.notes(name, rank).get(label(place), {}) for name in (place[0], IMPLICIT)
        )
        return own | implicit
