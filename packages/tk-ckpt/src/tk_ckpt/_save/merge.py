"""Rank 0 joins the ranks' reports into the manifest's tables."""

import json
from typing import Any

from tk_ckpt._base.tensors import Box
from tk_ckpt._format.tensor_info import is_grid


def merge(reports: list[Any]) -> dict[str, Any]:
    """Return the `files`, `entries` and `tensors` of a manifest."""
    pieces = {claim: piece for report in reports for claim, piece in report["pieces"].items()}
    entries = {}
    for name, held in _by_name(reports, "entries").items():
        entries[name] = {
            "per_rank": any(entry and entry["per_rank"] for entry in held),
            "values": _once([entry and entry["value"] for entry in held]),
        }
    return {
        "files": dict(report["file"] for report in reports),
        "entries": entries,
        "tensors": {
            name: _records(name, held, pieces)
            for name, held in _by_name(reports, "tensors").items()
        },
    }


def _by_name(reports: list[Any], table: str) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for report in reports for name in report[table])
    return {name: [report[table].get(name) for report in reports] for name in names}


def _once(items: list[Any]) -> list[Any]:
    """Keep one item if all are equal as JSON, since == takes 1 for 1.0 and 0.0 for -0.0."""
    return items[:1] if len(items) == 1 or len(set(map(json.dumps, items))) == 1 else items


def _records(name: str, held: list[Any], pieces: dict[str, Any]) -> list[Any]:
    # A rank's DTensor consists of the shards of all ranks in its mesh.
    shards: dict[str, dict[str, None]] = {}
    for tensor in held:
        if tensor and tensor["mesh"]:
            shards.setdefault(tensor["mesh"], {}).update(dict.fromkeys(tensor["claims"]))
    joined = {mesh: frozenset(claims) for mesh, claims in shards.items()}
    versions = [
        tensor and (tensor["facts"], joined.get(tensor["mesh"]) or frozenset(tensor["claims"]))
        for tensor in held
    ]
    if all(version == versions[0] for version in versions):
        del versions[1:]
    return [
        version and _record(name, version[0], [pieces[c] for c in version[1]])
        for version in versions
    ]


def _record(name: str, facts: dict[str, Any], pieces: list[Any]) -> dict[str, Any]:
    pieces.sort(key=lambda piece: tuple(piece["start"]))
    boxes = [Box(tuple(piece["start"]), tuple(piece["shape"])) for piece in pieces]
    if not is_grid(boxes, facts["shape"]):
        raise ValueError(
            f"Cannot save '{name}': the ranks' shards do not make up one tensor. Either its "
            "replicas differ by rank, or some ranks of its mesh do not have it in their state."
        )
    return {**facts, "pieces": pieces}
