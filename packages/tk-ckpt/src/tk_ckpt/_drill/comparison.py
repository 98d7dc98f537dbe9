"""Hold a run against the unbroken one: what differs, and what is left out."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from tk_ckpt._drill.outputs import WEIGHT_FILES, Outputs
from tk_ckpt._drill.probe.digests import GENERATOR, NUMBER, SERIES, WEIGHTS, contrast, differing
from tk_ckpt._drill.probe.trace import Record, saves

Part = tuple[str, str]  # An entry, variable or file, and a path or column in it.


class Restart(NamedTuple):
    """One rank's records around one restore."""

    attempt: int
    saved: Record  # Of the call that made the checkpoint.
    restored: Record
    later: list[Record]


class Run(NamedTuple):
    """All attempts in one folder, and what they left there if the last has finished."""

    attempts: list[list[Record]]
    outputs: Outputs | None = None

    @property
    def trace(self) -> list[Record]:
        return [record for attempt in self.attempts for record in attempt]

    def restarts(self) -> Iterator[Restart]:
        last: dict[tuple[str, int, int], Record] = {}
        for number, trace in enumerate(self.attempts):
            for index, record in enumerate(trace):
                if record.call == "restore" and (saved := last.get((*record.stream, record.step))):
                    later = [r for r in trace[index + 1 :] if r.stream == record.stream]
                    yield Restart(number, saved, record, later)
            last |= {(*record.stream, record.step): record for record in saves(trace)}


class Difference(NamedTuple):
    part: Part
    text: str  # A sentence for the report.
    step: int | None = None
    may_vary: bool = False  # It is left out if two unbroken runs differ in it too.
    attempt: int | None = None  # In which it first showed. None for outputs.


def _changes(trace: list[Record]) -> Counter[Part]:
    """Count the other values than its first that each part of an entry or a variable takes."""
    seen = defaultdict(set)
    for record in trace:
        for name, parts in (record.entries | record.variables).items():
            for path, digest in parts.items():
                seen[record.stream, name, path].add(digest)
    counts: Counter[Part] = Counter()
    for (_, name, path), digests in seen.items():
        counts[name, path] += len(digests) - 1
    return +counts


class Reference:
    """The unbroken run. It keeps a list of all that it leaves out of its comparisons."""

    def __init__(self, run: Run, ignored: list[str]) -> None:
        self.run, self._ignored = run, ignored
        self.second = Run([[]])  # Another unbroken run, once there is one.
        self.left_out: dict[str, dict[str, None]] = defaultdict(dict)  # Names, by reason.
        self.changes = _changes(run.trace)
        self._generators = {
            (name, path)
            for name, parts in saves(run.trace)[-1].entries.items()
            for path, digest in parts.items()
            if digest.startswith(GENERATOR)
        }
        self._noise: set[Part] = set()
        # A step can have several records: `maybe_save` in the loop, and `save` after it.
        self._at: dict[tuple[str, int, int], list[Record]] = defaultdict(list)
        for record in saves(run.trace):
            self._at[*record.stream, record.step].append(record)

    def twin(self, record: Record) -> Record:
        """Return the record of the same moment, from the same line if there is one, or `record`."""
        same_step = self._at[*record.stream, record.step]
        twins = [twin for twin in same_step if twin.place == record.place] or same_step
        return min(twins, key=lambda twin: len(list(_entries(record, twin))), default=record)

    def learn_noise(self, second: Run, killed: Run) -> None:
        """From now on, leave out the numbers that differ in a second unbroken run."""
        self.second = second
        # One time among many numbers must not hide the loss of the others.
        lost = {d.part for r in killed.restarts() for d in _entries(r.restored, r.saved)}
        varying = {difference.part for difference in self.compare(second) if difference.may_vary}
        self._noise = varying - {part for part in lost if SERIES in part[1]}

    def compare(self, run: Run) -> list[Difference]:
        """Return the first sign of each difference that counts."""
        first: dict[tuple[Part, bool], Difference] = {}
        for number, trace in enumerate(run.attempts):
            calls = sorted(saves(trace), key=lambda record: record.step)
            found = [d for record in calls for d in _entries(record, self.twin(record))]
            # Once `state` is wrong, so is all that is computed from it.
            if all(one.may_vary or not self._counts(one) for one in [*first.values(), *found]):
                found += self._weights_beside_state(trace)
            for one in found:
                first.setdefault((one.part, one.may_vary), one._replace(attempt=number))
        if run.outputs is not None:
            for one in [*self._ends(run), *_outputs(self.run.outputs or {}, run.outputs)]:
                first.setdefault((one.part, one.may_vary), one)
        return [difference for difference in first.values() if self._counts(difference)]

    def _counts(self, difference: Difference) -> bool:
        label = "".join(difference.part)
        plain = label.replace("`", "/", 2)  # A variable's name stands in backticks.
        if any(fnmatchcase(f"/{plain}/", f"*/{pattern}/*") for pattern in self._ignored):
            reason = "named by --ignore"
        elif difference.part in self._generators and not self.changes[difference.part]:
            reason = "generators that the run never draws from"
        elif difference.may_vary and difference.part in self._noise:
            reason = f"{'numbers' if difference.part[1] else 'files'} that differ with no kill too"
        else:
            return True
        self.left_out[reason][label] = None
        return False

    def _weights_beside_state(self, trace: list[Record]) -> Iterator[Difference]:
        """Such weights, as an EMA's, count if they are wrong even after the script has set them.

        A copy of the model that is filled before each evaluation is stale only until then.
        """

        def wrong(record: Record) -> set[Part]:
            right = self.twin(record).variables
            return {
                (name, path)
                for name, parts in record.variables.items()
                for path in differing(parts, right.get(name, parts))
                if parts.get(path, "").startswith(WEIGHTS)
            }

        for last in {record.stream: record for record in saves(trace)}.values():
            records = [record for record in trace if record.stream == last.stream]
            for part in sorted(wrong(last) & _changes(records).keys()):
                step = next(record.step for record in saves(records) if part in wrong(record))
                yield Difference(part, f"{part[0]}, which is not in `state`, differs.", step)

    def _ends(self, run: Run) -> Iterator[Difference]:
        ours, theirs = ({r.stream: r.step for r in saves(each.trace)} for each in (self.run, run))
        for stream, right in ours.items():
            if (end := theirs.get(stream, right)) != right:
                text = f"It ends at step {end}, and the unbroken run at step {right}."
                yield Difference(("the last step", ""), text, min(end, right))


def _are_numbers(*digests: str | None) -> bool:
    return all(digest and digest.startswith(NUMBER) for digest in digests)


def _entries(record: Record, twin: Record) -> Iterator[Difference]:
    for name, parts in record.entries.items():
        for path in differing(parts, right := twin.entries.get(name, parts)):
            digests = parts.get(path), right.get(path)
            text = f"`{name}`{path and ': '}{path[1:]} {contrast(*digests)}."
            yield Difference((name, path), text, record.step, _are_numbers(*digests))


def _outputs(ours: Outputs, theirs: Outputs) -> Iterator[Difference]:
    for name in ours | theirs:
        right, wrong = ours.get(name), theirs.get(name)
        if right is not None and wrong is not None:
            for key, step, row in differing(right, wrong):
                digests = wrong.get((key, step, row)), right.get((key, step, row))
                where = f" at step {step}" * (step is not None) + f", row {row}," * (row > 1)
                text = f"`{key[1:]}` in {name}{where} {contrast(*digests)}."
                if not key:
                    text = f"{name} has other bytes."
                yield Difference((name, key), text, step, not key or _are_numbers(*digests))
        elif right is not None:
            yield Difference((name, ""), f"{name} is missing.", may_vary=True)
        # Another new file may be one of each start, or belong to a row that was replaced.
        elif wrong is not None and name.endswith(WEIGHT_FILES):
            text = f"{name} is there, and not in the unbroken run."
            yield Difference(("the names of weight files", ""), text, may_vary=True)
