"""Rank 0 joins the ranks' reports into the manifest's tables.

Its work grows with what differs between the ranks, and not with the ranks times the tensors.
"""

import json
from collections.abc import Callable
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
            # As JSON, since == takes 1 for 1.0 and 0.0 for -0.0.
            "values": _by_rank([(one["value"], ranks) for one, ranks in held], size, json.dumps),
        }
        for name, held in joined_table(reports, "entries").items()
    }
    held_tensors = joined_table(reports, "tensors").items()
    records = {name: tensors.records(name, held) for name, held in held_tensors}
    files = dict(report["file"] for report in reports)
    grids = {"grids": tensors.grids} if tensors.grids else {}
    return {"files": files, "entries": entries, "tensors": records, **grids}


def _by_rank(held: Held, size: int, key: Callable[[Any], Any] = lambda item: item) -> list[Any]:
    """Return one item if all ranks have equal ones, or else an item or None for each rank."""
    first = key(held[0][0]) if held[1:] else None
    everywhere = sum(len(ranks) for _, ranks in held) == size
    if everywhere and all(key(item) == first for item, _ in held[1:]):
        return [held[0][0]]
    items = {rank: item for item, ranks in held for rank in ranks}
    return [items.get(rank) for rank in range(size)]


class _Tensors:
    def __init__(self, reports: list[Any]) -> None:
        self._reports, self._size = reports, len(reports)
        self._pieces = {claim: one for report in reports for claim, one in report["pieces"].items()}
        self._known: dict[str, tuple[int, Grid]] = {}
        self.grids: list[Any] = []

    def records(self, name: str, held: Held) -> list[Any]:
        if any("grid" in tensor for tensor, _ in held):
            grid = {"grid": self._grid(name, held)}
            return _by_rank([(one["facts"] | grid, ranks) for one, ranks in held], self._size)
        shards = self._shards(name, held)
        pieces: dict[Any, list[Any]] = {}
        records = []
        for tensor, ranks in held:
            mesh, shape = tensor["mesh"], tensor["facts"]["shape"]
            if (key := (mesh or tuple(tensor["claims"]), *shape)) not in pieces:
                pieces[key] = self._whole(name, shape, shards.get(mesh, tensor["claims"]))
            records.append((tensor["facts"] | {"pieces": pieces[key]}, ranks))
        return _by_rank(records, self._size)

    def _shards(self, name: str, held: Held) -> dict[str, list[str]]:
        """Return the claims of a DTensor in each mesh, having checked that replicas are equal."""
        holders: dict[Any, dict[int, str]] = {}
        for tensor, ranks in held:
            for claim in tensor["claims"] if tensor["mesh"] else ():
                part = tensor["mesh"], *self._pieces[claim]["start"]
                holders.setdefault(part, {}).update(dict.fromkeys(ranks, claim))
        shards: dict[str, list[str]] = {}
        for (mesh, *_), claims in holders.items():
            if len(distinct := set(claims.values())) > 1:
                raise ValueError(
                    f"Cannot save '{name}': its replicas differ, with other bits on "
                    f"{name_ranks(odd_ranks(claims))}. Either a device is faulty, or the script "
                    "has changed it on only some ranks. Nothing was deleted."
                )
            shards.setdefault(mesh, []).extend(distinct)
        return shards

    def _whole(self, name: str, shape: list[int], claims: list[str]) -> list[Any]:
        pieces = sorted((self._pieces[claim] for claim in claims), key=lambda one: [*one["start"]])
        if not is_grid([Box(tuple(one["start"]), tuple(one["shape"])) for one in pieces], shape):
            raise _misfit(name)
        return pieces

    def _grid(self, name: str, held: Held) -> int:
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
        fits = grid.sizes == tuple(facts["shape"][dim] for dim in grid.dims)
        if not fits or not set().union(*(ranks for _, ranks in held)) >= grid.cells.keys():
            raise _misfit(name)
        return number


def _misfit(name: str) -> ValueError:
    return ValueError(
        f"Cannot save '{name}': the ranks' shards do not make up one tensor. Some ranks of its "
        "mesh lack it in their state, or have it in another shape."
    )
