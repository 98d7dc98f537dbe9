"""Hold a run against the unbroken one, and list what differs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tk_ckpt._drill.outputs import BYTES, WEIGHT_FILES, Cell, Outputs
from tk_ckpt._drill.probe.digests import DATA, GENERATOR, NUMBER, WEIGHTS, Parts
from tk_ckpt._drill.probe.trace import Record, saves

Part = tuple[str, str]  # An entry, variable or file, and a path or column in it.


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
    part: Part
    text: str  # A sentence for the report.
    step: int | None = None
    attempt: int | None = None  # In which it first showed. None for outputs.
    may_vary: bool = False  # It is left out if two unbroken runs differ in it too.
    is_data: bool = False  # It is in a tensor or an array.


def differing(ours: Parts, theirs: Parts) -> list[str]:
    if ours == theirs:
        return []
    return [path for path in ours | theirs if ours.get(path) != theirs.get(path)]


def contrast(wrong: str | None, right: str | None) -> str:
    """Say how two digests differ, with their values if they are short enough to be known."""
    if wrong is None or right is None:
        return "is missing" if wrong is None else "should not be there"
    wrong, right = wrong.removeprefix(NUMBER), right.removeprefix(NUMBER)
    if any(digest.startswith((DATA, GENERATOR, WEIGHTS)) for digest in (wrong, right)):
        return "differs"
    return f"is {wrong}, not {right}"


def _are_numbers(*digests: str | None) -> bool:
    return all(digest and digest.startswith(NUMBER) for digest in digests)


def changing(trace: list[Record], kind: str) -> set[Part]:
    """Return the parts of the "entries" or "variables" that ever change within a trace."""
    seen = defaultdict(set)
    for record in trace:
        for name, parts in getattr(record, kind).items():
            for path, digest in parts.items():
                seen[record.stream, name, path].add(digest)
    return {(name, path) for (_, name, path), digests in seen.items() if len(digests) > 1}


class Reference:
    """The unbroken run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        # A step can have several records: `maybe_save` in the loop, and `save` after it.
        self._at: dict[tuple[str, int, int], list[Record]] = defaultdict(list)
        for record in saves(run.trace):
            self._at[*record.stream, record.step].append(record)

    def twin(self, record: Record) -> Record | None:
        """Return the record of the same moment: of the same line if there is one."""
        same_step = self._at[*record.stream, record.step]
        twins = [twin for twin in same_step if twin.place == record.place] or same_step
        return min(twins, key=lambda twin: len(_entries(record, twin)), default=None)

    def compare(self, run: Run) -> list[Difference]:
        """Return the first sign of each difference in a run that has finished."""
        found = [*self.compare_traces(run.attempts), *self._compare_ends(run)]
        return found + list(_compare_outputs(self.run.outputs, run.outputs))

    def compare_traces(self, attempts: list[list[Record]]) -> list[Difference]:
        first: dict[tuple[Part, bool], Difference] = {}
        for number, trace in enumerate(attempts):
            found: list[Difference] = []
            for record in sorted(saves(trace), key=lambda record: record.step):
                found += _entries(record, twin) if (twin := self.twin(record)) else []
            # Once `state` is wrong, so is all that is computed from it.
            if not any(difference.is_data for difference in [*first.values(), *found]):
                found += self._weights_beside_state(trace)
            for difference in found:
                difference.attempt = number
                first.setdefault((difference.part, difference.may_vary), difference)
        return list(first.values())

    def _weights_beside_state(self, trace: list[Record]) -> Iterator[Difference]:
        """Such weights, as an EMA's, count if they are wrong even after the script has set them.

        A copy of the model that is filled before each evaluation is stale only until then.
        """

        def wrong(record: Record) -> list[Part]:
            twin = self.twin(record)
            return [
                (name, path)
                for name, parts in record.variables.items()
                for path in differing(parts, twin.variables.get(name, parts) if twin else parts)
                if parts.get(path, "").startswith(WEIGHTS)
            ]

        for last in {record.stream: record for record in saves(trace)}.values():
            records = [record for record in trace if record.stream == last.stream]
            for name, path in (parts := wrong(last)) and set(parts) & changing(
                records, "variables"
            ):
                step = next(r.step for r in saves(records) if (name, path) in wrong(r))
                yield Difference((name, path), f"{name}, which is not in `state`, differs.", step)

    def _compare_ends(self, run: Run) -> Iterator[Difference]:
        ours, theirs = ({r.stream: r.step for r in saves(each.trace)} for each in (self.run, run))
        for stream, right in ours.items():
            if (end := theirs.get(stream, right)) != right:
                text = f"It ends at step {end}, and the unbroken run at step {right}."
                yield Difference(("the last step", ""), text, min(end, right))


def _entries(record: Record, twin: Record) -> list[Difference]:
    found = []
    for name, parts in record.entries.items():
        for path in differing(parts, right := twin.entries.get(name, parts)):
            digests = parts.get(path), right.get(path)
            text = f"`{name}`{path and ': '}{path[1:]} {contrast(*digests)}."
            may_vary, is_data = _are_numbers(*digests), parts.get(path, "").startswith(DATA)
            found.append(Difference((name, path), text, record.step, None, may_vary, is_data))
    return found


def _compare_outputs(ours: Outputs, theirs: Outputs) -> Iterator[Difference]:
    for name in ours | theirs:
        right, wrong = ours.get(name), theirs.get(name)
        if right is not None and wrong is not None:
            for key in right | wrong:
                if right.get(key) != wrong.get(key):
                    yield _compare_cells(name, key, right.get(key, []), wrong.get(key, []))
        elif right is not None:
            yield Difference((name, ""), f"{name} is missing.", may_vary=True)
        # Another new file may be one of each start, or belong to a row that was replaced.
        elif wrong is not None and name.endswith(WEIGHT_FILES):
            text = f"{name} is there, and not in the unbroken run."
            yield Difference(("the names of weight files", ""), text, may_vary=True)


def _compare_cells(name: str, key: str, ours: list[Cell], theirs: list[Cell]) -> Difference:
    part, subject = (name, f"/{key}"), f"`{key}` in {name}"
    if key == BYTES:
        return Difference((name, ""), f"{name} has other bytes.", may_vary=True)
    counts = [Counter(cell.step for cell in cells) for cells in (ours, theirs)]
    lost, extra = counts[0] - counts[1], counts[1] - counts[0]
    if None in lost or None in extra:
        return Difference(part, f"{subject} has {len(theirs)} rows, not {len(ours)}.")
    if lost or extra:
        how = "is missing" if lost else "comes once too often"
        steps = list(lost or extra)
        text = f"{subject} {how} at step{'s' * (len(steps) > 1)} {some(steps)}."
        return Difference(part, text, steps[0])
    rows = [(n, a, b) for n, (a, b) in enumerate(zip(ours, theirs, strict=True), 1) if a != b]
    row, right, wrong = rows[0]
    where = f" at step {right.step}" if right.step is not None else f" in row {row}" * (row > 1)
    text = f"{subject}{where} {contrast(wrong.digest, right.digest)}."
    numbers = all(a.step == b.step and _are_numbers(a.digest, b.digest) for _, a, b in rows)
    return Difference(part, text, right.step, may_vary=numbers)


def some(items: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    words = list(dict.fromkeys(map(str, items)))
    return separator.join(words[:most]) + f" and {len(words) - most} more" * (len(words) > most)
