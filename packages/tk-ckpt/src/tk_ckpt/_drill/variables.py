"""The script's variables that a restart did not bring back, or that differ with no kill."""

from collections.abc import Iterator
from typing import NamedTuple

from tk_ckpt._drill.comparison import Part, Reference, Run, changing, contrast, differing, some
from tk_ckpt._drill.probe.digests import DATA, GENERATOR, NUMBER, WEIGHTS, Parts
from tk_ckpt._drill.probe.trace import Record, saves

# What was seen of a variable or an entry, from the most telling to the least.
_ROLES = (
    "It does not come back as it was saved.",
    "At the save it held what the next step reads.",
    "It moves as the next step begins.",
    "It came back, but other code runs after the restore than after the save.",
    "The next step changes it.",
    "It is set anew after the restore.",
    "",
)
_NOT_LOADED, _IS_READ, _MOVES_FIRST, _IS_MOVED, _MOVES, _IS_SET_ANEW, _RESTS = range(len(_ROLES))


class Finding(NamedTuple):
    order: tuple[int, ...]
    name: str
    text: str


class Restart(NamedTuple):
    """One rank's records around one restore."""

    attempt: int
    saved: Record  # Of the call that made the checkpoint.
    restored: Record
    later: list[Record]


def restarts(run: Run) -> Iterator[Restart]:
    last: dict[tuple[str, int, int], Record] = {}
    for number, trace in enumerate(run.attempts):
        for index, record in enumerate(trace):
            if record.call == "restore" and (saved := last.get((*record.stream, record.step))):
                later = [r for r in trace[index + 1 :] if r.stream == record.stream]
                yield Restart(number, saved, record, later)
        last |= {(*record.stream, record.step): record for record in saves(trace)}


def _all(record: Record) -> dict[str, Parts]:
    return {f"`{name}` in state": p for name, p in record.entries.items()} | record.variables


def _data(*held: Parts) -> set[str]:
    digests = (digest for parts in held for digest in parts.values())
    return {digest[1:] for digest in digests if digest.startswith((DATA, WEIGHTS))}


def _finding(role: int, name: str, paths: list[str], wrong: Parts, right: Parts) -> Finding:
    """Within a role, data and generators sort before objects, and those before bare numbers."""
    how = {path: contrast(wrong.get(path), right.get(path)) for path in paths}
    paths = sorted(paths, key=lambda path: how[path] != "differs")
    words = some((f"{path[1:]} {how[path]}".strip() for path in paths), 2, "; ")
    text = f"{name}{'' if paths == [''] else ':'} {words}. {_ROLES[role]}".strip()
    return Finding((role, how[paths[0]] != "differs", paths == [""]), name, text)


def varying(first: Run, second: Run) -> Iterator[tuple[Record, Record, str, list[str]]]:
    """Yield the twin records of two unbroken runs, with each name and its paths that differ."""
    for stream in dict.fromkeys(record.stream for record in first.trace):
        traces = (
            [record for record in trace if record.stream == stream and record.call != "forward"]
            for trace in (first.attempts[0], second.attempts[0])
        )
        for ours, theirs in zip(*traces, strict=False):
            right = _all(ours)
            for name, parts in _all(theirs).items():
                if paths := differing(parts, right.get(name, parts)):
                    yield ours, theirs, name, paths


def unrepeatable(first: Run, second: Run, step: float) -> Iterator[Finding]:
    """Yield the variables that differ with no kill by that step: generators, then the earliest."""
    moving = changing(first.trace, "variables")
    for ours, theirs, name, paths in varying(first, second):
        parts = theirs.variables.get(name, {})
        generators = {path for path in paths if parts.get(path, "").startswith(GENERATOR)}
        # An unseeded generator matters only if it is used, and torch's makes the first weights.
        idle = {path for path in generators if (name, path) not in moving and path != "/torch"}
        if parts and theirs.step <= step and (paths := [p for p in paths if p not in idle]):
            found = _finding(_RESTS, name, paths, parts, ours.variables[name])
            yield found._replace(order=(generators == idle, found.order[1], theirs.step))


def not_brought_back(
    restart: Restart, reference: Reference, second: Run, noise: set[Part]
) -> Iterator[Finding]:
    """Compare the restart with its save, and then with how the unbroken run went on from there.

    Args:
        second: An unbroken run that recorded the forward pass after that save, or an empty one.
        noise: What differs between unbroken runs, and so cannot have mattered.
    """

    def strays(name: str, ours: dict[str, Parts], theirs: dict[str, Parts]) -> list[str]:
        paths = differing(ours[name], theirs[name]) if name in ours and name in theirs else []
        return [path for path in paths if (name, path) not in noise]

    step, stream = restart.saved.step, restart.saved.stream
    twin = reference.twin(restart.saved) or restart.saved
    following = (r for r in saves(reference.run.trace) if r.stream == stream and r.step > step)
    wrong, right = _next_step(restart, reference, second) or (restart.restored, restart.saved)
    saved, restored, then, should = map(_all, (restart.saved, restart.restored, wrong, right))
    before, after = _all(twin), _all(next(following, twin))
    fed = _data(right.inputs).union(
        *(_data(parts) - _data(before.get(name, {})) for name, parts in right.variables.items())
    )
    for name in saved | should:
        reset, lasting = strays(name, restored, saved), strays(name, then, should)
        is_entry = name not in restart.saved.variables | right.variables
        held = {path: d for path, d in before.get(name, {}).items() if path in (reset or lasting)}
        is_read = not is_entry and _data(held) & fed
        moved = set(reset) & set(strays(name, before, should))
        if reset and is_entry:
            role = _NOT_LOADED if lasting else None
        elif reset and not lasting and (not moved or saved[name] == {"": f"{NUMBER}{step}"}):
            role = None  # The script has set it right, as it does the step that restore() returns.
        elif reset:
            moves = set(reset) & set(strays(name, before, after))
            role = (
                _MOVES_FIRST if moved and right.call == "forward" else _MOVES if moves else _RESTS
            )
            role = _IS_READ if is_read else role
        elif lasting and name not in restored:
            role = _IS_READ if is_read else _IS_SET_ANEW
        else:  # After a whole step, what was right at first is an effect.
            is_early = lasting and right.step == step
            role = (_IS_MOVED if is_entry else _IS_SET_ANEW) if is_early else None
        if role is not None:
            ours, theirs = (restored, saved) if reset else (then, should)
            yield _finding(role, name, reset or lasting, ours[name], theirs[name])

    # No variable names these iterators. Above all they count for data that the loop had not had.
    seen = _data(*twin.variables.values())
    for name, parts in right.iterators.items():
        ahead = {path: digest for path, digest in parts.items() if _data({path: digest}) - seen}
        ours_then = wrong.iterators.get(name, {})
        if paths := [p for p in ahead or parts if ours_then.get(p) != parts[p]]:
            role = _IS_READ if _data(ahead) & fed else _MOVES_FIRST if ahead else _IS_SET_ANEW
            yield _finding(role, name, paths, ours_then, parts)


def _next_step(restart: Restart, reference: Reference, second: Run) -> tuple[Record, Record] | None:
    """Return the restart's first view after its restore, and the unbroken run's of that moment."""
    saved = restart.saved
    if restart.later and restart.later[0].call == "forward":
        for record in second.trace:
            where = record.call, record.stream, record.step, record.place
            if where == ("forward", saved.stream, saved.step, saved.place):
                return restart.later[0], record
    first = next(iter(saves(restart.later)), None)
    twin = first and reference.twin(first)
    return (first, twin) if first and twin else None
