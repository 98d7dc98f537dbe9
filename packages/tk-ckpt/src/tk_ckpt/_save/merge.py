"""Rank 0 joins the ranks' reports into the manifest's tables.

Its work grows with what differs between the ranks, and not with the ranks times the tensors.
"""

import json
from typing import Any

from tk_ckpt._base.tensors import Box
from tk_ckpt._common.attendance import name_ranks
from tk_ckpt._format.shards import Grid
from tk_ckpt._format.tensor_info import is_grid
from tk_ckpt._job.messages import Held, joined_table
from tk_ckpt._save.guard import odd_ranks
from tk_ckpt._save.sharing import split_dims


def merge(reports: list[Any]) -> dict[str, Any]:
    """Return the `files`, `entries`, `tensors` and any `grids` of a manifest."""
    size, tensors = len(reports), _Tensors(reports)
    entries = {
        name: {
            "per_rank": any(entry["per_rank"] for entry, _ in held),
            "values": _values([(entry["value"], ranks) for entry, ranks in held], size),
        }
        for name, held in joined_table(reports, "entries").items()
    }
    tables = {
        "files": dict(report["file"] for report in reports),
        "entries": entries,
        "tensors": {
            name: tensors.records(name, held)
            for name, held in joined_table(reports, "tensors").items()
        },
    }
    return tables | ({"grids": tensors.grids} if tensors.grids else {})


def _by_rank(held: Held, size: int) -> list[Any]:
    items = [None] * size
    for item, ranks in held:
        for rank in ranks:
            items[rank] = item
    return items


def _is_everywhere(held: Held, size: int) -> bool:
    return len(held[0][1]) == size or sum(len(ranks) for _, ranks in held) == size


def _values(held: Held, size: int) -> list[Any]:
    """Keep one value if all are equal as JSON, since == takes 1 for 1.0 and 0.0 for -0.0."""
    first = json.dumps(held[0][0]) if len(held) > 1 else None
    if _is_everywhere(held, size) and all(json.dumps(value) == first for value, _ in held[1:]):
        return [held[0][0]]
    return _by_rank(held, size)


class _Tensors:
    def __init__(self, reports: list[Any]) -> None:
        self._reports, self._size = reports, len(reports)
        self._pieces = {claim: one for report in reports for claim, one in report["pieces"].items()}
        self._known: dict[str, tuple[int, Grid]] = {}
        self.grids: list[Any] = []

    def records(self, name: str, held: Held) -> list[Any]:
        first, everywhere = held[0][0], _is_everywhere(held, self._size)
        if len(held) == 1 and everywhere and "grid" not in first:
            return [self._record(name, first["facts"], first["claims"])]
        if any("grid" in tensor for tensor, _ in held):
            number = self._grid(name, held, everywhere)
            records = [(tensor["facts"] | {"grid": number}, ranks) for tensor, ranks in held]
            return _values(records, self._size)
        # A rank's DTensor consists of the shards of all ranks in its mesh.
        shards: dict[str, set[str]] = {}
        for tensor, _ in held:
            if tensor["mesh"]:
                shards.setdefault(tensor["mesh"], set()).update(tensor["claims"])
        if shards:
            self._check_replicas(name, held)
        joined = {mesh: frozenset(claims) for mesh, claims in shards.items()}
        versions = [
            (tensor["facts"], joined.get(tensor["mesh"]) or frozenset(tensor["claims"]))
            for tensor, _ in held
        ]
        if everywhere and all(version == versions[0] for version in versions):
            return [self._record(name, *versions[0])]
        pairs = zip(versions, held, strict=True)
        return _by_rank(
            [(self._record(name, *one), ranks) for one, (_, ranks) in pairs], self._size
        )

    def _check_replicas(self, name: str, held: Held) -> None:
        """Ranks of a mesh that hold the same part of a DTensor must hold the same bits."""
        parts: dict[Any, list[tuple[str, list[int]]]] = {}
        for tensor, ranks in held:
            for claim in tensor["claims"] if tensor["mesh"] else ():
                part = tensor["mesh"], *self._pieces[claim]["start"]
                parts.setdefault(part, []).append((claim, ranks))
        for holders in parts.values():
            if len({claim for claim, _ in holders}) > 1:
                odd = odd_ranks({rank: claim for claim, ranks in holders for rank in ranks})
                raise ValueError(
                    f"Cannot save '{name}': its replicas differ, with other bits on "
                    f"{name_ranks(odd)}. Either a device is faulty, or the script has changed it "
                    "on only some ranks. Nothing was deleted."
                )

    def _record(self, name: str, facts: dict[str, Any], claims: Any) -> dict[str, Any]:
        pieces = [self._pieces[claim] for claim in claims]
        if len(pieces) == 1:  # One that lies in the tensor and has its shape is all of it.
            whole = list(pieces[0]["shape"]) == facts["shape"]
        else:
            pieces.sort(key=lambda piece: tuple(piece["start"]))
            boxes = [Box(tuple(piece["start"]), tuple(piece["shape"])) for piece in pieces]
            whole = is_grid(boxes, facts["shape"])
        if not whole:
            raise _misfit(name)
        return {**facts, "pieces": pieces}

    def _grid(self, name: str, held: Held, everywhere: bool) -> int:
        """Return the number of a tensor's grid, having checked that its shards fill that."""
        kinds = {(t.get("grid"), t["facts"]["dtype"], *t["facts"]["shape"]) for t, _ in held}
        if len(kinds) > 1:
            raise _misfit(name)
        key, facts = held[0][0]["grid"], held[0][0]["facts"]
        if key not in self._known:
            cells = [report["cells"].get(key) for report in self._reports]
            item = {"dims": split_dims(facts), "cells": cells}
            try:
                self._known[key] = len(self.grids), Grid(item, self._size)
            except ValueError:
                raise _misfit(name) from None
            self.grids.append(item)
        number, grid = self._known[key]
        if grid.sizes != tuple(facts["shape"][dim] for dim in grid.dims) or not (
            everywhere or grid.cells.keys() <= {rank for _, ranks in held for rank in ranks}
        ):
            raise _misfit(name)
        return number


def _misfit(name: str) -> ValueError:
    return ValueError(
        f"Cannot save '{name}': the ranks' shards do not make up one tensor. Some ranks of its "
        "mesh lack it in their state, or have it in another shape."
    )
