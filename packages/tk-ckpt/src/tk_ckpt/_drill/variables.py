"""The script's variables that a restart did not bring back, or that differ with no kill."""

from collections.abc import Iterator

from tk_ckpt._drill.comparison import Part, Reference, Restart
from tk_ckpt._drill.probe.digests import GENERATOR, NUMBER, Parts, contrast, data_in, differing
from tk_ckpt._drill.probe.trace import Record, saves

# What was seen of a variable or an entry, from the most telling to the least.
_ROLES = (
    "It does not come back as it was saved.",
    "At the save it held what the next step reads.",
    "The next step changes it.",
    "It came back, but differs by the next forward pass.",
    "It is set anew after the restore.",
    "",
)
_NOT_LOADED, _IS_READ, _MOVES, _IS_MOVED, _IS_SET_ANEW, _RESTS = range(len(_ROLES))

Finding = tuple[tuple[float, ...], str, str]  # Its rank, the variable's name, and a sentence.


def _all(record: Record) -> dict[str, Parts]:
    return {f"`{name}` in state": p for name, p in record.entries.items()} | record.variables


def _sentence(name: str, paths: list[str], wrong: Parts, right: Parts, role: int = _RESTS) -> str:
    words = [f"{path[1:]} {contrast(wrong.get(path), right.get(path))}".strip() for path in paths]
    return f"{name}{'' if paths == [''] else ':'} {'; '.join(words[:2])}. {_ROLES[role]}".strip()


def varying(reference: Reference) -> Iterator[tuple[Part, int, Finding]]:
    """Yield what differs between the unbroken runs, with the step. Generators in use rank first."""
    for record in saves(reference.second.trace):
        right = _all(reference.twin(record))
        for name, parts in _all(record).items():
            for path in differing(parts, right.get(name, parts)):
                kind = parts.get(path, "")[:1]
                # torch's generator has made the first weights, even if it rests from then on.
                is_idle = reference.changes[name, path] == 0 and path != "/torch"
                rank = kind == GENERATOR and is_idle, kind != GENERATOR, kind == NUMBER, record.step
                text = _sentence(name, [path], parts, right[name])
                yield (name, path), record.step, (rank, name, text)


def not_brought_back(restart: Restart, reference: Reference, noise: set[Part]) -> Iterator[Finding]:
    """Compare the restart with its save, and then with how the unbroken run went on from there."""

    def strays(name: str, ours: dict[str, Parts], theirs: dict[str, Parts]) -> list[str]:
        paths = differing(ours[name], theirs[name]) if name in ours and name in theirs else []
        return [path for path in paths if (name, path) not in noise]

    step, stream, twin = restart.saved.step, restart.saved.stream, reference.twin(restart.saved)
    following = (r for r in saves(reference.run.trace) if r.stream == stream and r.step > step)
    wrong, right = _next_view(restart, reference)
    # No variable names the iterators. What they held at the save shows at their next call, and
    # counts unless the loop had had it, as with a progress bar's last batch.
    had = set().union(*map(data_in, twin.variables.values()))
    for name, parts in right.iterators.items():
        noise = noise | {(name, path) for path, digest in parts.items() if digest[1:] in had}
    saved, restored = _all(restart.saved) | right.iterators, _all(restart.restored)
    then, should = _all(wrong) | wrong.iterators, _all(right) | right.iterators
    before, after = _all(twin), _all(next(following, twin))
    # What the next step reads: its inputs, and the data that variables take on before it.
    new = (data_in(now) - data_in(before.get(name, {})) for name, now in right.variables.items())
    fed = data_in(right.arguments).union(*new)
    for name, at_save in (should | saved).items():
        reset, lasting = strays(name, restored, saved), strays(name, then, should)
        moves = set(reset) & set(strays(name, before, after))
        is_entry = name.endswith(" in state")
        if not lasting and (is_entry or not moves or at_save == {"": f"{NUMBER}{step}"}):
            continue  # The script has set it right, as it does the step that restore() returns.
        if not reset and name in restored and right.step > step:
            continue  # After a whole step, what was right at first is an effect.
        paths = reset or lasting
        read = [path for path in paths if data_in({path: saved.get(name, {}).get(path, "")}) & fed]
        if is_entry:
            role = _NOT_LOADED if reset else _IS_MOVED
        elif read and (reset or name not in restored):
            role, paths = _IS_READ, read
        else:
            role = _MOVES if moves else _RESTS if reset else _IS_SET_ANEW
        # A bare number is mostly a total that is only printed. One that the loop sets anew is its
        # counter, which decides things. Otherwise, what changes in the most steps comes first.
        is_number = at_save.get("", "").startswith(NUMBER)
        rank = (
            role,
            is_number != (role == _IS_SET_ANEW),
            -max(reference.changes[name, path] for path in paths),
        )
        ours, theirs = (restored, saved) if reset else (then, should)
        yield rank, name, _sentence(name, paths, ours[name], theirs[name], role)


def _next_view(restart: Restart, reference: Reference) -> tuple[Record, Record]:
    """Return the restart's first view after its restore, and the unbroken run's of that moment."""
    saved = restart.saved
    if restart.later and restart.later[0].call == "forward":
        for record in reference.second.trace:
            where = record.call, record.stream, record.step, record.place
            if where == ("forward", saved.stream, saved.step, saved.place):
                return restart.later[0], record
    for record in saves(restart.later)[:1]:
        if (twin := reference.twin(record)) is not record:
            return record, twin
    return restart.restored, saved
