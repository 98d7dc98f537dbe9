"""Why a restart went wrong: what it forgot, skipped or did twice, each with its fix."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, pairwise

from tk_ckpt._drill.comparison import Difference, Reference
from tk_ckpt._drill.outputs import METRICS
from tk_ckpt._drill.probe.survey import GLOBAL
from tk_ckpt._drill.probe.trace import Kill, Record, saves

STOPS_EARLY = (
    "The loop was left early, and a restart does not know that. Keep the reason in `state`, set it "
    "before the save, and test it at the top of the loop: `for epoch in loader.epochs(n): "
    'if state["stale"] >= patience: break`.'
)
COUNTS_AFRESH = (
    "The loop does not go on from where it was saved. Start it at the step that restore() returns, "
    "or loop over `loader.epochs(n)` or `loader.steps(n)`."
)
_MOST_GUESSES = 5


def join(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]{3,}", text.lower()))


class Restart:
    """One attempt that resumed from an earlier one.

    Args:
        saved: Rank 0's record of the call from whose checkpoint it resumed.
        suspects: What the script holds beside `state` that would have to be saved.
    """

    def __init__(
        self, reference: Reference, saved: Record, attempt: list[Record], suspects: set[str]
    ) -> None:
        self._reference, self._saved, self._attempt = reference, saved, attempt
        self.suspects = suspects
        self._calls = [r for r in saves(reference.run.trace) if r.stream == saved.stream]
        self._firsts = {record.stream: record for record in reversed(saves(attempt))}
        self._restores = [replace(r, place=saved.place) for r in attempt if r.call == "restore"]

        # What is right at first and wrong later is an effect, and not the cause.
        wrong: dict[str, Record] = {}
        self._doubtful: set[str] = set()
        for restore in self._restores:
            first = self._firsts.get(restore.stream, restore)
            at_restore, at_first = map(reference.outside_strays, (restore, first))
            for name in at_restore:
                if name not in restore.modes or name in at_first:  # The loop may set the modes.
                    wrong.setdefault(name, restore)
            for name in at_first:
                if name not in restore.outside and name not in wrong:
                    wrong[name] = first
                    if reference.strays(first):
                        self._doubtful.add(name)
        self._wrong = {name: record for name, record in wrong.items() if name in suspects}
        self._doubtful |= {name for name in self._wrong if self._is_often_harmless(name)}

    def _is_often_harmless(self, name: str) -> bool:
        """Most variables are, and so are an evaluation's loader and its copy of the model."""
        record = self._wrong[name]
        changes = sum(a.outside.get(name) != b.outside.get(name) for a, b in pairwise(self._calls))
        is_for_evaluation = name in record.weights or name.endswith(" (Loader)")
        return name in record.variables or (is_for_evaluation and changes < len(self._calls) / 2)

    def _strays(self, record: Record, differences: list[Difference]) -> list[str]:
        """Return the entries that are wrong in this record, other than in their times."""
        wrong = {difference.identity for difference in differences}
        return [s.subject for s in self._reference.strays(record) if s.identity in wrong]

    def forgotten(self, differences: list[Difference]) -> Iterator[str]:
        for restore in self._restores:
            for name in self._strays(restore, differences):
                yield (
                    f"{name} does not come back as it was saved. Mend its "
                    "load_state_dict(), and do not name it in `skip`."
                )
        names = [name for name in self._wrong if name not in self._doubtful]
        if common := [name for name in names if name.endswith(GLOBAL)]:
            yield (
                f"The random generators are not restored: {join(common)}. "
                "Add rng=tk_seed.RandomState() to `state`."
            )
        yield from (self._advice(name) for name in names if name not in common)

    def doubts(self, differences: list[Difference]) -> dict[str, str]:
        """Return advice on all else that the restart reset, by name, the likeliest first."""

        def may_be_a_cause(name: str) -> bool:
            # The batch and the loss are wrong if anything is, but a counter may be the reason.
            record = self._wrong[name]
            if record.call == "restore" or not self._reference.strays(record):
                return True
            return record.variables.get(name, "0").isdigit()

        def rank(name: str) -> tuple[bool, bool, bool]:
            record = self._wrong[name]
            # A counter that starts afresh moves what is done every few steps.
            is_counter = rows_have_moved and record.variables.get(name, "").isdigit()
            return not is_counter, name not in record.variables, name in record.weights

        rows_have_moved = any(difference.kind in ("lost", "extra") for difference in differences)
        names = [name for name in self._wrong if name in self._doubtful]
        names = list(filter(may_be_a_cause, names))
        return {name: self._advice(name) for name in sorted(names, key=rank)}

    def _advice(self, name: str) -> str:
        record = self._wrong[name]
        if name in record.modes:
            return (
                f"A restart changes {name}. Set it at the top of every epoch or step, from their "
                "number (`epoch >= 2`, not `epoch == 2`)."
            )
        if name not in record.variables:
            return f"{name} changes during training and is not restored. Add it to `state`."
        now, right = record.variables[name], self._reference.twins(record)[-1].outside[name]
        how = "is reset" if "#" in now + right else f"is {now:.20} and not {right:.20}"
        return (
            f"{name} {how} after a restart. Keep it in `state` and read it from there, or compute "
            "it from the step."
        )

    def misplaced(self, place: str, differences: list[Difference]) -> Iterator[str]:
        """Name the work that this restart skips, or does a second time."""
        saved, first = self._saved, self._firsts.get(self._saved.stream)
        if not first or not (twins := self._reference.twins(first)):
            return
        strays = self._strays(first, differences)
        if self._has_pending_gradients():
            yield (
                f"The call at {place} came between two updates, and no checkpoint holds gradients. "
                "Call it only after optimizer.step()."
            )
            return
        for name, now in first.entries.items():
            # A value that keeps coming back, as an empty meter does, proves nothing.
            values = [value for value, _ in groupby(c.entries.get(name) for c in self._calls)]
            if f"`{name}`" not in strays or values.count(now) > 1:
                continue
            if now == saved.entries.get(name):
                yield (
                    f"`{name}` is changed after the save at {place}, and a restart skips that. "
                    "Move the save after all of the step's or the epoch's work."
                )
            elif self._changed_too_soon(name, first, twins[0]):
                yield (
                    f"`{name}` is changed once more between restore() and the first step. A "
                    "restart repeats the code at an epoch's start, so move that to the epoch's "
                    "end, or before restore()."
                )
        if drawn := [n for n in self._reference.outside_strays(first) if n.endswith(GLOBAL)]:
            yield (
                f"A restart draws other numbers from {join(drawn)}. It repeats the code between "
                f"restore() and the inner loop, and may skip what follows the save at {place}. "
                "Wrap such draws in `with tk_seed.seeded(seed, epoch):`, and seed before restore()."
            )

    def _changed_too_soon(self, name: str, first: Record, twin: Record) -> bool:
        """Tell whether the entry should not have moved yet, or has a value from later on."""
        later = (call for call in self._calls if call.step >= first.step)
        is_early = any(call.entries.get(name) == first.entries[name] for call in later)
        return is_early or twin.entries.get(name) == self._saved.entries.get(name)

    def _has_pending_gradients(self) -> bool:
        """Tell whether a backward pass, and no update, came just before the save."""
        now = self._saved.update
        for before, after in pairwise(self._calls):
            if now and after.update == now != before.update and after.step == self._saved.step:
                return before.update[:1] == now[:1]
        return False

    def hazards(self) -> list[str]:
        return [hazard for record in self._attempt for hazard in record.hazards]


def guesses(restarts: list[Restart], differences: list[Difference]) -> list[str]:
    """Return the restarts' doubts. If the weights are right, prefer the names that differ."""
    doubts: dict[str, str] = {}
    for restart in restarts:
        doubts |= restart.doubts(differences)
    names = list(doubts)
    if all(difference.attempt is None or difference.key for difference in differences):
        mentioned = words(" ".join(d.key or d.subject for d in differences))
        # `stopper.stale` speaks for `stopper.best` too.
        attributes = [words(name) for name in restarts[0].suspects if "." in name]
        mentioned = mentioned.union(*(each for each in attributes if each & mentioned))
        names = [name for name in names if words(name) & mentioned] or names
    return [doubts[name] for name in names[:_MOST_GUESSES]]


def skipped_work(place: str) -> str:
    return (
        f"A restart from the save at {place} skips the work that follows it. Evaluate and log "
        "first, and save last: `run.log(step, scores)`, then `checkpoints.save(step, scores)`."
    )


def lost_work(kills: list[Kill], differences: list[Difference]) -> list[str]:
    """Name the save, if something is missing at the very step of a kill."""
    steps = {difference.step for difference in differences if difference.kind == "lost"}
    # Once the state is wrong, rows may be missing for that reason.
    parted = min((d.step or 0 for d in differences if d.attempt is not None), default=math.inf)
    return [skipped_work(k.place) for k in kills if k.step in steps and k.step <= parted][:1]


def doubled_rows(differences: list[Difference]) -> Iterator[str]:
    for difference in differences:
        name = difference.subject
        if difference.kind != "extra" or name == "the files" or name.startswith(METRICS):
            continue
        if name.endswith("metrics.jsonl"):
            yield (
                f"A restart logs rows to {name} that an unbroken run does not. Put the Run in "
                "`state`, and log before the loop only if restore() returned 0."
            )
        else:
            yield (
                f"A restart appends rows to {name} a second time. Write it with "
                "tk_log.Table(path, header, append=False), and put that in `state`."
            )
