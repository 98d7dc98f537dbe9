"""What a rank's state consists of at a save: the parts to write, and its share of the manifest."""

from collections.abc import Mapping
from typing import Any

from tk_ckpt._base.tensors import describe, is_dtensor
from tk_ckpt._format.manifest import checksum
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._job.setting import current_setting
from tk_ckpt._save import sharing
from tk_ckpt._state.capture import Capture


class Description:
    """It refers to the live tensors. Nothing is copied yet."""

    def __init__(self, captured: Capture, ranks: Ranks) -> None:
        parts = sharing.cut(captured.tensors, ranks.size)
        self.parts = dict(zip(sharing.claims(parts, ranks.rank), parts, strict=True))
        self.setting = current_setting({part.data.device for part in parts})
        tensors = _describe_tensors(captured.tensors)
        for claim, part in self.parts.items():
            tensors[part.name]["claims"].append(claim)
        self.report = {
            "entries": captured.entries,
            "tensors": tensors,
            "warnings": captured.warnings,
        }

    def offer(self) -> dict[str, int]:
        """Return the size of each part that this rank could write, by claim."""
        return {claim: part.data.nbytes for claim, part in self.parts.items()}


def _describe_tensors(tensors: Mapping[str, Any]) -> dict[str, Any]:
    meshes: dict[Any, str] = {}
    described: dict[str, Any] = {}
    for name, tensor in tensors.items():
        mesh = tensor.device_mesh if is_dtensor(tensor) else None
        if mesh is not None and mesh not in meshes:
            meshes[mesh] = checksum(str(mesh.mesh.tolist()).encode())
        described[name] = {"facts": describe(tensor), "mesh": meshes.get(mesh), "claims": []}
    return described
