"""Hold a run against the unbroken one, and list what differs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from tk_ckpt._drill.outputs import BEST, Cell, Outputs
from tk_ckpt._drill.probe.digest import TENSORS
from tk_ckpt._drill.probe.files import WEIGHTS
from tk_ckpt._drill.probe.trace import Record, saves


@dataclass
class Run:
    """All attempts in one folder, and what they left there."""

    attempts: list[list[Record]]
    outputs: Outputs = field(default_factory=dict)

    @property
    def trace(self) -> list[Record]:
        return [record for attempt in self.attempts for record in attempt]


@dataclass
class Difference:
    kind: Literal["state", "weights", "longer", "shorter", "lost", "extra", "value"]
    subject: str  # An entry of `state`, an object beside it, or an output.
    key: str = ""  # The part or column, if it holds only numbers, and so might hold times.
    text: str = ""  # A sentence for the report.
    step: int | None = None
    attempt: int | None = None  # In which it first showed. None for outputs.

    @property
    def identity(self) -> tuple[str, str]:
        return self.subject, self.key


def _parts(record: Record) -> dict[tuple[str, str], str]:
    return {
        (name, path): digest
        for name, parts in record.entries.items()
        for path, digest in parts.items()
    }


def _differing_parts(ours: Record, theirs: Record) -> list[Difference]:
    a, b = _parts(ours), _parts(theirs)
    found = []
    for name, path in a | b:
        digests = a.get((name, path), ""), b.get((name, path), "")
        if digests[0] != digests[1] and name not in ours.unsettled:
            has_tensors = any(digest.startswith(TENSORS) for digest in digests)
            found.append(Difference("state", f"`{name}`", "" if has_tensors else name + path))
    return found


class Reference:
    """The unbroken run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._last = {record.stream: record for record in saves(run.trace)}
        # A step can have several records: `maybe_save` in the loop, and `save` after it.
        self._at: dict[tuple[str, int, int], list[Record]] = defaultdict(list)
        for record in run.trace:
            if record.call != "create":
                self._at[*record.stream, record.step].append(record)

    def twins(self, record: Record) -> list[Record]:
        """Return the records of the same moment: of the same line if there are any."""
        same_step = self._at[*record.stream, record.step]
        return [twin for twin in same_step if twin.place == record.place] or same_step

    def strays(self, record: Record) -> list[Difference]:
        """Return the parts of `state` in which the record is unlike its closest twin."""
        options = [_differing_parts(record, twin) for twin in self.twins(record)]
        return min(options, key=len, default=[])

    def outside_strays(self, record: Record) -> list[str]:
        """Return the names of what the record holds beside `state`, and no twin does."""
        twins = [twin.outside for twin in self.twins(record)]
        return [
            name
            for name, digest in record.outside.items()
            if twins and all(twin.get(name, digest) != digest for twin in twins)
        ]

    def compare(self, run: Run) -> list[Difference]:
        """Return the first sign of each difference in a run that has finished."""
        found = [*self.compare_traces(run.attempts), *self._compare_ends(run)]
        return found + list(_compare_outputs(self.run.outputs, run.outputs))

    def compare_traces(self, attempts: list[list[Record]]) -> list[Difference]:
        first: dict[tuple[str, str], Difference] = {}
        for number, trace in enumerate(attempts):
            records = sorted(saves(trace), key=lambda record: record.step)
            found = [(r.step, stray) for r in records for stray in self.strays(r)]
            for step, difference in [*found, *self._stray_weights(trace)]:
                difference.step, difference.attempt = step, number
                first.setdefault(difference.identity, difference)
        return list(first.values())

    def _stray_weights(self, trace: list[Record]) -> Iterator[tuple[int, Difference]]:
        """Weights beside `state` count if they are wrong even after the script has set them.

        A copy of the model that is filled before each evaluation is stale only until then.
        """
        for stream, last in {record.stream: record for record in saves(trace)}.items():
            records = [record for record in trace if record.stream == stream]
            for name in self.outside_strays(last):
                if len({record.weights[name] for record in records if name in record.weights}) > 1:
                    step = next(r.step for r in saves(records) if name in self.outside_strays(r))
                    yield step, Difference("weights", name)

    def _compare_ends(self, run: Run) -> Iterator[Difference]:
        ends = {record.stream: record.step for record in saves(run.trace)}
        for stream, ours in self._last.items():
            if (end := ends.get(stream, ours.step)) != ours.step:
                text = f"It ends at step {end}, and the unbroken run at step {ours.step}."
                yield Difference("longer" if end > ours.step else "shorter", "the end", text=text)
                return


def _compare_outputs(ours: Outputs, theirs: Outputs) -> Iterator[Difference]:
    for name in ours | theirs:
        if name not in theirs:
            yield Difference("lost", "the files", "file names", f"{name} is missing.")
        elif name not in ours:
            # Other files may be one for each start, or belong to rows that were replaced.
            if name.endswith(WEIGHTS):
                text = f"{name} is there, and not in the unbroken run."
                yield Difference("extra", "the files", "file names", text)
        else:
            for key in ours[name] | theirs[name]:
                a, b = ours[name].get(key, []), theirs[name].get(key, [])
                if a != b:
                    yield _compare_cells(name, key, a, b)


def _compare_cells(name: str, key: str, ours: list[Cell], theirs: list[Cell]) -> Difference:
    if name.startswith(BEST):
        a, b = (_steps(cell.step for cell in cells) for cells in (ours, theirs))
        how = "has other weights" if a == b else f"is {b}, and should be {a}"
        return Difference("value", name, text=f"{name.capitalize()} {how}.")
    if not key:
        return Difference("value", name, text=f"{name} holds other values.")
    counts = [Counter(cell.step for cell in cells) for cells in (ours, theirs)]
    lost, extra = counts[0] - counts[1], counts[1] - counts[0]
    subject = f"`{key}` in {name}"
    if None in lost or None in extra:
        text = f"{name} has {len(theirs)} rows, and should have {len(ours)}."
        return Difference("lost" if lost else "extra", name, key, text)
    if lost:
        text = f"{subject} is missing at {_steps(lost)}."
        return Difference("lost", name, key, text, next(iter(lost)))
    if extra:
        text = f"{subject} comes once too often at {_steps(extra)}."
        return Difference("extra", name, key, text, next(iter(extra)))
    row, (good, bad) = next(
        (n, pair) for n, pair in enumerate(zip(ours, theirs, strict=True), 1) if pair[0] != pair[1]
    )
    where = f"in row {row}" if good.step is None else f"at step {good.step}"
    text = f"{subject} is {bad.text:.40} {where}, and should be {good.text:.40}."
    return Difference("value", name, key, text, good.step)


def _steps(steps: Iterable[int | None]) -> str:
    words = [str(step) for step in steps]
    if not words:
        return "missing"
    return f"step{'s' * (len(words) > 1)} {', '.join(words[:5])}{', ...' * (len(words) > 5)}"
