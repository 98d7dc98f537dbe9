"""What a rank's state consists of at a save: the parts to write, and its share of the manifest."""

from collections.abc import Container, Mapping
from typing import Any

from tk_ckpt._base.tensors import describe, is_dtensor
from tk_ckpt._format.manifest import checksum
from tk_ckpt._job.messages import Sections
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._job.setting import current_setting
from tk_ckpt._save import sharing
from tk_ckpt._state.capture import Capture


class Description:
    """What it says of a model is the same on all ranks, and so reaches rank 0 once.

    `offer` has the bytes that only this rank can write, and the size of each other part.
    `report` is for the manifest.
    """

    def __init__(self, captured: Capture, ranks: Ranks) -> None:
        parts = sharing.cut(captured.tensors, ranks.size)
        self._parts = dict(zip(sharing.claims(parts, ranks.rank), parts, strict=True))
        self.setting = current_setting({part.data.device for part in parts})
        tensors = _describe_tensors(captured.tensors, ranks.size)
        offered: dict[str, dict[str, int]] = {}
        cells = {}
        for claim, part in self._parts.items():
            tensor = tensors[part.name]
            if not part.gridded:
                tensor["claims"].append(claim)
            elif (grid := tensor["grid"]) not in cells:
                dims = sharing.split_dims(tensor["facts"])
                cells[grid] = [side[dim] for side in part.box for dim in dims]
            if not part.unique:
                offered.setdefault(part.name, {})[claim] = part.data.nbytes
        self.offer = Sections(load=sum(part.data.nbytes for part in parts if part.unique))
        self.offer.add_table("claims", offered)
        self.report = Sections(cells=cells)
        self.report.add_table("entries", captured.entries)
        self.report.add_table("tensors", tensors)

    def take_parts(self, share: Container[str]) -> dict[str, sharing.Part]:
        """Return what this rank writes, by claim, and let go of the live tensors."""
        parts, self._parts = self._parts, {}
        return {claim: part for claim, part in parts.items() if part.unique or claim in share}


def _describe_tensors(tensors: Mapping[str, Any], world_size: int) -> dict[str, Any]:
    meshes: dict[Any, str] = {}
    described: dict[str, Any] = {}
    for name, tensor in tensors.items():
        item = described[name] = {"facts": describe(tensor), "mesh": None, "claims": []}
        if is_dtensor(tensor):
            if (mesh := tensor.device_mesh) not in meshes:
                meshes[mesh] = checksum(str(mesh.mesh.tolist()).encode())
            item["mesh"] = meshes[mesh]
            if sharing.is_gridded(tensor, world_size):
                # These decide each rank's cell, so the tensors of a model need only a few grids.
                sizes = [tensor.shape[dim] for dim in sharing.split_dims(item["facts"])]
                item["grid"] = checksum(repr((item["mesh"], tensor.placements, sizes)).encode())
    return described
