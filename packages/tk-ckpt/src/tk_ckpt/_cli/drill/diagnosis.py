"""Compare traces, and put what differs into words from which a user can mend the script."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tk_ckpt._probe.survey import GLOBAL, TORCH_GENERATOR
from tk_ckpt._probe.trace import Record, saves


def _differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    return [name for name, digest in ours.items() if theirs.get(name, digest) != digest]


def _results(record: Record) -> dict[str, str]:
    """What a run is judged by: its state, and any weights that it keeps beside it."""
    return {f"`{name}`": digest for name, digest in record.entries.items()} | record.weights


def _join(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


@dataclass
class Parting:
    step: int
    names: list[str]
    records: list[Record]  # Of the ranks that differ there.
    restores: list[Record]  # Empty before the first kill.


class Reference:
    """The trace of an unbroken run, against which others are held."""

    def __init__(self, trace: list[Record]) -> None:
        self._last = {record.stream: record for record in saves(trace)}
        # A step can have several records: `maybe_save` in the loop, and `save` after it.
        self._at: dict[tuple[str, int, int], list[Record]] = defaultdict(list)
        digests = defaultdict(set)
        for record in trace:
            self._at[*record.stream, record.step].append(record)
            for name, digest in record.outside.items():
                digests[record.stream, name].add(digest)
        # What never changes needs no saving.
        self._suspects = {name for (_, name), seen in digests.items() if len(seen) > 1}

    def ending(self, trace: list[Record]) -> list[str]:
        """Return a sentence for each way in which `trace` ends differently."""
        last = {record.stream: record for record in saves(trace)}
        names, lines = [], []
        for stream, ours in self._last.items():
            # A run that is killed in its last write may have nothing left to do.
            theirs = last.get(stream, ours)
            names += _differing(_results(ours), _results(theirs))
            if theirs.step != ours.step:
                lines.append(f"It ends at step {theirs.step}, and the first run at {ours.step}.")
        if names:
            lines.append(f"These differ at the end: {_join(names)}.")
        return list(dict.fromkeys(lines))

    def parting(self, attempts: list[list[Record]]) -> Parting | None:
        """Return the first step at which any of the attempts has other results."""
        for number, trace in enumerate(attempts):
            strays = [record for record in saves(trace) if self._strays(record)]
            if strays:
                step = min(record.step for record in strays)
                strays = [record for record in strays if record.step == step]
                names = [name for record in strays for name in self._strays(record)]
                restores = [record for record in trace if number and record.call == "restore"]
                return Parting(step, names, strays, restores)
        return None

    def _strays(self, record: Record) -> list[str]:
        twins = self._at[*record.stream, record.step]
        options = [_differing(_results(record), _results(twin)) for twin in twins]
        return min(options, key=len, default=[])

    def _outside_strays(self, records: list[Record]) -> list[str]:
        """Return what the records hold beside `state` and is unlike the reference's."""
        return [
            name
            for record in records
            if (twins := self._at[*record.stream, record.step])
            for name, digest in record.outside.items()
            if all(twin.outside.get(name, digest) != digest for twin in twins)
        ]

    def acquit(self, unbroken: list[Record]) -> None:
        """Clear of suspicion what differs even in an equal run, such as a meter of step times."""
        self._suspects -= set(self._outside_strays(unbroken))

    def why_not_repeatable(self, parting: Parting) -> Iterator[str]:
        generators = {name for record in parting.records for name in record.generators}
        unseeded = [
            name
            for name in self._outside_strays(parting.records)
            # torch's makes the first weights, even if it is never used again.
            if name in generators and (name in self._suspects or name == TORCH_GENERATOR)
        ]
        if common := [name for name in unseeded if name.endswith(GLOBAL)]:
            yield (
                f"No fixed seed for {_join(common)}. Call tk_seed.seed_everything(0, "
                "deterministic=True) before the model is built."
            )
        if private := [name for name in unseeded if not name.endswith(GLOBAL)]:
            yield f"No fixed seed for {_join(private)}. Give it one."
        if not unseeded:
            yield (
                "An unseeded generator, a kernel that is not deterministic (call "
                "tk_seed.set_deterministic(True)), the order of a set or of a folder's files, "
                "or a clock time in `state`."
            )

    def what_was_forgotten(self, parting: Parting) -> Iterator[str]:
        # What was right just after the restore, and wrong later, is an effect and not the cause.
        restored = {name for record in parting.restores for name in record.outside}
        restored -= set(self._outside_strays(parting.restores))
        lost = [
            name
            for name in self._outside_strays(parting.records)
            if name in self._suspects and name not in restored
        ]
        causes = []
        if common := [name for name in lost if name.endswith(GLOBAL)]:
            causes.append(
                f"The random generators are not restored: {_join(common)}. "
                "Add rng=tk_seed.RandomState() to `state`."
            )
        causes += [
            f"{name} changes during training and is not restored. Add it to `state`."
            for name in dict.fromkeys(lost)
            if not name.endswith(GLOBAL)
        ]
        causes += [
            f"`{name}` does not come back as it was saved. Mend its load_state_dict(), and do "
            "not name it in `skip`."
            for record in parting.restores
            for name, digest in record.entries.items()
            if (twins := self._at[*record.stream, record.step])
            and all(twin.entries.get(name, digest) != digest for twin in twins)
        ]
        causes += [hazard for record in parting.records for hazard in record.hazards]
        yield from dict.fromkeys(causes) or [
            "Something that changes during training is not in `state`: a counter, a position in "
            "the data, or a private generator. Or the script resets an entry after restore()."
        ]


def explain(reference: Reference, attempts: list[list[Record]], *, repeatable: bool) -> str:
    """Describe how `attempts`, which together are one run, differ from the reference."""
    if repeatable:
        lines = ["FAILED: the script forgot some state. It repeats itself, but not after a kill."]
    else:
        lines = ["FAILED: the script is not repeatable. Two runs differ even with no kill."]
    lines += reference.ending([record for trace in attempts for record in trace])
    parting = reference.parting(attempts)
    if parting is None:
        causes = ["The loop does not go on from the step that restore() returns."]
    else:
        after = f", after resuming from step {parting.restores[0].step}" if parting.restores else ""
        lines.append(f"The runs first part at step {parting.step}{after}: {_join(parting.names)}.")
        why = reference.what_was_forgotten if repeatable else reference.why_not_repeatable
        causes = list(why(parting))
    return "\n".join([*lines, "Likely cause:", *(f"  - {cause}" for cause in causes)])
