"""Choose the few kills that are most likely to expose a fault.

A restart costs seconds, so not every step can be tried. The unbroken run shows what is special
about each call: the line it came from, what is written or changed before the next call, and what
the script holds beside `state`. The kills are picked greedily, to cover the most of these traits.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from tk_ckpt._drill.attempt import DrillError
from tk_ckpt._drill.comparison import differing
from tk_ckpt._drill.outputs import json_rows
from tk_ckpt._drill.probe.files import stamps
from tk_ckpt._drill.probe.trace import Kill, Moment, Record, saves

EXTRA_KILLS = 2  # Beyond --kills, while traits are left. Each place that saves gets one anyway.
_GOLDEN = (math.sqrt(5) - 1) / 2
# A trait's first word says how much it counts. Any other counts 1.
_PLACE = 10_000
_WEIGHTS = {"place": _PLACE, "moment": 50, "writes": 40, "then": 30, "rewrites": 20}
_WEIGHTS |= {"entry": 5, "writes amid": 3}

Trait = tuple[object, ...]


def main_folder(trace: list[Record]) -> str:
    """Return the folder from which the script resumes, if it has several Checkpointers."""
    restored = {record.folder for record in trace if record.call == "restore"}
    calls = Counter(record.folder for record in saves(trace))
    return max(calls, key=lambda folder: (folder in restored, calls[folder]))


def choose_kills(trace: list[Record], root: Path, count: int) -> list[Kill]:
    """Return at least `count` kills in the run's order, if it has that many steps."""
    trace = [record for record in trace if record.rank == 0]
    calls, folder = saves(trace), main_folder(trace)
    if len({call.step for call in calls if call.folder == folder and call.step > 0}) < 2:
        raise DrillError(
            "No checkpoint can be made before the last step, so nothing can be resumed. "
            "Call `checkpoints.maybe_save(step)` after every step."
        )
    options = dict(_options(trace, root))
    chosen: list[tuple[int, Moment]] = []
    covered: set[Trait] = set()
    while options:
        steps = {calls[index].step for index, _ in chosen} | {0}
        gains = {
            option: sum(_WEIGHTS.get(str(trait[0]), 1) for trait in traits - covered)
            for option, traits in options.items()
        }
        # A restart from one call may skip another of the same step.
        gains = {o: g for o, g in gains.items() if g >= _PLACE or calls[o[0]].step not in steps}
        most = max(gains.values(), default=0)
        enough = count + min(count, EXTRA_KILLS) if most else count
        if not gains or (len(chosen) >= enough and most < _PLACE):
            break
        best = [option for option, gain in gains.items() if gain == most]
        # Evenly spaced kills could all fall on the ends of epochs.
        chosen.append(best[int(len(best) * (-(len(chosen) + 1) * _GOLDEN % 1))])
        covered |= options[chosen[-1]]
        options = {
            option: traits for option, traits in options.items() if option[0] != chosen[-1][0]
        }
    return [_kill(calls, index, moment) for index, moment in sorted(chosen)]


def _kill(calls: list[Record], index: int, moment: Moment) -> Kill:
    call = calls[index]
    alike = [(c.folder, c.call, c.step) for c in calls[: index + 1]]
    # The callers' lines are worth showing only if the innermost one has several.
    line = call.place.partition(",")[0]
    places = {other.place for other in calls if other.place.partition(",")[0] == line}
    place = line if len(places) == 1 else call.place
    return Kill(call.folder, call.call, call.step, alike.count(alike[-1]) - 1, moment, place)


def _options(trace: list[Record], root: Path) -> Iterator[tuple[tuple[int, Moment], set[Trait]]]:
    """Yield each possible kill, as its call's index and its moment, with the traits it covers."""
    calls = saves(trace)
    files = [*(call.files for call in calls), stamps(root)]
    written = [[name for name in b if a.get(name) != b[name]] for a, b in pairwise(files)]
    traits = _traits_of_state(trace, max((i for i, w in enumerate(written) if w), default=-1))
    later_places = {call.place for call in calls if call.step > 0}
    for index, call in enumerate(calls):
        following = calls[index + 1] if index + 1 < len(calls) else None
        if not following and not written[index] and call.call == "save":
            continue  # To kill it here and restart it is to run the finished job once more.
        if call.step == 0 and call.place in later_places:
            continue
        common = traits[index] | {("place", call.place)}

        # Dying early shows whether a restart skips work, and dying late whether it doubles any.
        path = call.place, following and following.place
        early: set[Trait] = {("then", *path)}
        changes = frozenset(trait for trait in traits[index] if trait[0] == "changes")
        for name in written[index]:
            start, stop = files[index].get(name, [0])[0], files[index + 1][name][0]
            for what in _writes(root / name, start, stop, call):
                early |= {("writes", *path, what), ("writes amid", changes, what)}
        # tk-log makes up for rows that are logged right after a save, though not for evaluations.
        kinds = {name.endswith((".tsv", "metrics.jsonl")) for name in written[index]}
        moment: Moment = "at the next forward pass" if kinds == {True} else "at once"
        yield (index, moment), common | early | {("moment", "early")}
        if following:
            late: set[Trait] = {("rewrites", _without_numbers(name)) for name in written[index]}
            yield (index, "during the next write"), common | late | {("moment", "late")}


def _writes(path: Path, start: int, stop: int, call: Record) -> Iterator[Trait]:
    """Yield what was written after the call, and may belong to its step."""
    if path.suffix != ".jsonl" or not path.exists():
        yield (_without_numbers(path.name),)
        return
    with path.open("rb") as file:
        file.seek(start)
        for row in json_rows(file.read(max(stop - start, 0))):
            if not isinstance(step := row.get("step"), int) or step <= call.step:
                yield path.name, *row


def _without_numbers(name: str) -> str:
    return "".join(letter for letter in name if not letter.isdigit())


def _traits_of_state(trace: list[Record], last_write: int) -> dict[int, set[Trait]]:
    calls = saves(trace)
    traits: dict[int, set[Trait]] = defaultdict(set)
    changes = defaultdict(list)  # By part of a variable: the calls that first saw a new value.
    for index, (call, following) in enumerate(pairwise(calls)):
        for name, parts in following.entries.items():
            traits[index].add(("entry", name, parts == call.entries.get(name)))
        for name, parts in following.variables.items():
            for path in differing(parts, call.variables.get(name, {})):
                changes[name, path].append(index + 1)

    # A restart resets what is not in `state`. That shows only if it had left its first value.
    first = next((record.variables for record in trace if record.call == "restore"), {})
    for index, call in enumerate(calls[: last_write + 1]):
        moved = (name for name, now in call.variables.items() if first.get(name, now) != now)
        traits[index].update(("moved", name) for name in moved)

    # Variables that always change together, as the epoch and its scores do, count as one.
    for number, indices in enumerate(dict.fromkeys(map(tuple, changes.values()))):
        changing = {index - 1 for index in indices}
        for index in range(len(calls) - 1):
            traits[index].add(("changes", number, index in changing))
        # A best score or a patience counter heals, unless the kill comes after its last changes.
        if len(indices) < len(calls) / 2:
            traits[indices[-1]].add(("settled", number))
            for index in range(*indices[-2:]) if len(indices) > 1 else ():
                traits[index].add(("settling", number))
    return traits
