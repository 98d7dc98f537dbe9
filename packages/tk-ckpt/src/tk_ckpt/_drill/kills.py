"""Choose the few kills that are most likely to expose a fault.

A restart costs seconds, so not every step can be tried. The unbroken run shows each call's traits:
its line, and what changes or is written around it. Kills are picked greedily, to cover the most.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from tk_ckpt._drill.attempt import DrillError
from tk_ckpt._drill.outputs import json_rows
from tk_ckpt._drill.probe.digests import differing
from tk_ckpt._drill.probe.files import stamps
from tk_ckpt._drill.probe.trace import Kill, Moment, Record, saves

_EXTRA_KILLS = 2  # Beyond --kills, while traits are left.
_PLACE = 10_000  # Each line that saves gets a kill, however many that takes.
_GOLDEN = 0.618  # Breaks ties. Evenly spaced kills could all fall on the ends of epochs.

Trait = tuple[Any, ...]  # Its first item is how much it counts.


def choose_kills(trace: list[Record], root: Path, count: int) -> list[Kill]:
    """Return at least `count` kills in the run's order, if it has that many steps."""
    calls = [call for call in saves(trace) if call.rank == 0]
    if len({call.step for call in calls} - {0}) < 2:
        why = "Call `checkpoints.maybe_save(step)` after every step."
        if not trace:
            why = "The script never creates a tk_ckpt.Checkpointer."
        elif not any(Path(record.folder).is_relative_to(root) for record in trace):
            why = f"Its Checkpointer uses {trace[0].folder}; make it use a folder below {{dir}}."
        raise DrillError(f"No checkpoint can be made before the last step. {why}")
    options = dict(_options(calls, root))
    chosen: dict[int, Kill] = {}
    while options:
        # A restart from one call may skip another of the same step.
        steps = {kill.step for kill in chosen.values()}
        gains = {option: sum(trait[0] for trait in traits) for option, traits in options.items()}
        gains = {o: gain - _PLACE / 2 * (calls[o[0]].step in steps) for o, gain in gains.items()}
        most = max(gains.values())
        enough = count + (min(count, _EXTRA_KILLS) if most else 0)
        if most < 0 or (most < _PLACE / 2 and len(chosen) >= enough):
            break
        best = [option for option, gain in gains.items() if gain == most]
        index, moment = best[int(len(best) * (-(len(chosen) + 1) * _GOLDEN % 1))]
        alike = [(call.folder, call.call, call.step) for call in calls[: index + 1]]
        chosen[index] = Kill(*alike[-1], alike.count(alike[-1]) - 1, moment, calls[index].place)
        options = {option: traits - options[index, moment] for option, traits in options.items()}
    return [chosen[index] for index in sorted(chosen)]


def _options(calls: list[Record], root: Path) -> Iterator[tuple[tuple[int, Moment], set[Trait]]]:
    """Yield each possible kill, as its call's index and its moment, with its traits."""
    changes = defaultdict(list)  # By part of a variable: the calls that first saw a new value.
    for index, (before, call) in enumerate(pairwise(calls), 1):
        for name, parts in call.variables.items():
            for path in differing(parts, before.variables.get(name, {})):
                changes[name, path].append(index)
    # A best score that a restart resets heals, unless the kill comes after its last change.
    settled = {indices[-1] for indices in changes.values() if len(indices) < len(calls) / 2}
    later_places = {call.place for call in calls if call.step > 0}
    end = Record("save", "", 0, files=stamps(root))
    for index, (call, following) in enumerate(pairwise([*calls, end])):
        written = [name for name, now in following.files.items() if call.files.get(name) != now]
        if call.step == 0 and call.place in later_places:
            continue
        if following is end and call.call == "save" and not written:
            continue  # To kill it here and restart it is to run the finished job once more.
        traits: set[Trait] = {(_PLACE, call.place)}
        for name, now in following.entries.items():
            traits.add((5, name, now == call.entries.get(name)))
        if index in settled and following is not end:
            traits.add((3, "settled", index))

        # Dying early shows whether a restart skips work, and dying late whether it doubles any.
        path = call.place, following.place
        early: set[Trait] = {(50, "early"), (30, *path)}
        for name in written:
            early |= {(40, *path, what) for what in _written(root, name, call, following)}
        # tk-log makes up for rows that are logged right after a save, though not for evaluations.
        only_rows = written and all(name.endswith((".tsv", "metrics.jsonl")) for name in written)
        yield (index, "at the next forward pass" if only_rows else "at once"), traits | early
        if following is not end:
            late: set[Trait] = {(50, "late"), *((20, Path(name).suffix) for name in written)}
            yield (index, "at the next save"), traits | late


def _written(root: Path, name: str, call: Record, following: Record) -> list[tuple[str, ...]]:
    """Return the kinds of output that came after the call, and may belong to its step."""
    path = root / name
    if path.suffix != ".jsonl" or not path.exists():
        return [(path.suffix,)]
    rows = json_rows(path.read_bytes()[call.files.get(name, [0])[0] : following.files[name][0]])
    return [(name, *row) for row in rows if row.get("step", call.step) == call.step]
