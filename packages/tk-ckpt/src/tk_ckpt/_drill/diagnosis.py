"""The verdict on a script that fails: what differs, and the likely cause."""

from collections import defaultdict
from collections.abc import Iterable

from tk_ckpt._drill.causes import (
    COUNTS_AFRESH,
    STOPS_EARLY,
    Restart,
    doubled_rows,
    guesses,
    join,
    lost_work,
    skipped_work,
    words,
)
from tk_ckpt._drill.clocks import Sources, could_be_a_time
from tk_ckpt._drill.comparison import Difference, Reference, Run
from tk_ckpt._drill.outputs import METRICS
from tk_ckpt._drill.probe.survey import GLOBAL, TORCH_GENERATOR
from tk_ckpt._drill.probe.trace import Kill, Record, saves

_MOST_LINES = 6


def _report(headline: str, run: Run, differences: list[Difference], causes: Iterable[str]) -> str:
    lines = [f"FAILED: {headline}"]
    if parting := _parting(differences):
        attempt, step = parting
        restored = [record.step for record in run.attempts[attempt] if record.call == "restore"]
        after = f", after resuming from step {restored[0]}" if attempt and restored else ""
        first = join(d.subject for d in differences if (d.attempt, d.step) == parting)
        lines.append(f"The runs first part at step {step}{after}: {first}.")
        if (names := join(d.subject for d in differences if d.attempt is not None)) != first:
            lines.append(f"These differ in the end: {names}.")
    # The metrics of a save are usually logged too, and need no second line.
    logged = {d.key for d in differences if not d.subject.startswith(METRICS)}
    told = [d for d in differences if not (d.subject.startswith(METRICS) and d.key in logged)]
    lines += list(dict.fromkeys(d.text for d in told if d.text))[:_MOST_LINES]
    listed = [f"  - {cause}" for cause in dict.fromkeys(causes)]
    return "\n".join([*lines, "Likely cause:", *listed])


def _parting(differences: list[Difference]) -> tuple[int, int] | None:
    """Return the attempt and the step at which the traces first differ, if they do."""
    places = [(d.attempt, d.step or 0) for d in differences if d.attempt is not None]
    return min(places, default=None)


class Diagnosis:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self.sources = Sources(reference.run.trace)
        digests = defaultdict(set)
        differs_from_step = set()
        for record in reference.run.trace:
            for name, digest in record.outside.items():
                digests[record.stream, name].add(digest)
                if record.call != "restore" and digest != str(record.step):
                    differs_from_step.add(name)
        # What never changes needs no saving, and the step comes from restore().
        self._changing = {name for (_, name), seen in digests.items() if len(seen) > 1}
        self._suspects = self._changing & differs_from_step

    def acquit(self, unbroken: list[Record], differences: list[Difference]) -> None:
        """Clear of suspicion what differs even with no kill, such as a meter of step times."""
        mentioned = words(" ".join(difference.key for difference in differences))
        # One set of meters may hold both the step time and a loss that came out wrong.
        mixed = {
            name
            for record in unbroken
            for name, parts in record.object_parts.items()
            if words(" ".join(parts)) & mentioned
        }
        for record in unbroken:
            self._suspects -= set(self._reference.outside_strays(record)) - mixed

    def unseeded(self, unbroken: list[Record]) -> list[str]:
        """Return the generators that are used, and that differ even with no kill."""
        return [
            name
            for record in saves(unbroken)
            for name in self._reference.outside_strays(record)
            if name in record.generators and name in self._changing
        ]

    def unrestored_steering(self, run: Run) -> list[str]:
        """Return schedulers and the like that a restart resets, even if nothing came of it."""
        return [
            name
            for attempt in run.attempts[1:]
            for record in saves(attempt)[:1]
            for name in self._reference.outside_strays(record)
            if name in record.steering
        ]

    def not_repeatable(self, run: Run, differences: list[Difference]) -> str:
        names = self.unseeded(run.attempts[0])
        # torch's generator makes the first weights, even if it is never used again.
        if any(TORCH_GENERATOR in self._reference.outside_strays(r) for r in run.attempts[0]):
            names.insert(0, TORCH_GENERATOR)
        causes = []
        if common := [name for name in names if name.endswith(GLOBAL)]:
            causes.append(
                f"No fixed seed for {join(common)}. Call tk_seed.seed_everything(0, "
                "deterministic=True) before the model is built."
            )
        if private := [name for name in names if not name.endswith(GLOBAL)]:
            causes.append(f"No fixed seed for {join(private)}. Give it one.")
        if not causes and self.sources.unseeded:
            lines = join(self.sources.unseeded)
            causes.append(f"A generator is made without a seed, at {lines}. Give it one.")
        if not causes:
            causes.append(
                "An unseeded generator, a kernel that is not deterministic (call "
                "tk_seed.set_deterministic(True)), the order of a set or of a folder's files "
                "(sort it), or a decision by the clock (decide by the step)."
            )
        if all(map(could_be_a_time, differences)):
            causes.append('If these values are times, put "time" in their names.')
        headline = "the script is not repeatable. Two runs differ even with no kill."
        return _report(headline, run, differences, causes)

    def not_finished(self, run: Run, differences: list[Difference]) -> str:
        """Explain what changed when the finished job ran once more."""
        last = [record for record in saves(self._reference.run.trace) if record.rank == 0][-1]
        restart = Restart(self._reference, last, run.attempts[-1], self._suspects)
        found = [*restart.forgotten(differences), *doubled_rows(differences)] or [
            "The code before or after the loop runs again, and gives another result. Keep what it "
            "needs in `state`, and let it change nothing that the last save holds.",
            *guesses([restart], differences),
        ]
        if any(difference.kind == "longer" for difference in differences):
            found = [STOPS_EARLY]
        return _report("running the finished job once more changes it.", run, differences, found)

    def not_resumable(self, run: Run, kills: list[Kill], differences: list[Difference]) -> str:
        restarts = []
        for number in _guilty(kills, differences):
            kill, before = kills[number], saves(run.attempts[number])
            calls = [record for record in before if record.stream == (kill.folder, 0)]
            alike = [r for r in calls if (r.call, r.step) == (kill.call, kill.step)]
            saved = (alike[: kill.earlier + 1] or calls)[-1]
            attempt = run.attempts[number + 1]
            restart = Restart(self._reference, saved, attempt, self._suspects)
            restarts.append((kill.place, restart))
        kinds = {difference.kind for difference in differences}

        # From the surest kind of evidence to the weakest.
        forgotten = [cause for _, restart in restarts for cause in restart.forgotten(differences)]
        misplaced = lost_work(kills, differences)
        if not forgotten and not misplaced:
            misplaced = [c for place, r in restarts for c in r.misplaced(place, differences)]
        if not forgotten and not misplaced and "longer" not in kinds:
            misplaced = list(doubled_rows(differences))
        others = [cause for _, restart in restarts for cause in restart.hazards()]
        warned = [
            text for record in self._reference.run.trace + run.trace for text in record.warnings
        ]
        others += [f"tk warned: {text}" for text in dict.fromkeys(warned)][:2]
        if not forgotten and not misplaced:
            others += guesses([restart for _, restart in restarts], differences)
        if "longer" in kinds:
            others += [STOPS_EARLY] if forgotten else [STOPS_EARLY, COUNTS_AFRESH]
        elif not forgotten and not misplaced and "lost" in kinds and not _parting(differences):
            others.insert(0, skipped_work(" or ".join(dict.fromkeys(p for p, _ in restarts))))

        headline = "the script forgot some state. It repeats itself, but not after a kill."
        if misplaced and not forgotten:
            headline = "a restart skips or repeats some of the script's work."
        elif "longer" in kinds and not forgotten:
            headline = "a restart trains on past the step at which the script stops."
        found = [*forgotten, *misplaced, *others] or [
            "Something that changes during training is not in `state`: a counter, a position in "
            "the data, or a private generator. Or it is changed between a save and the next step."
        ]
        return _report(headline, run, differences, found)


def _guilty(kills: list[Kill], differences: list[Difference]) -> list[int]:
    """Return the indices of the kills that can have caused the first difference."""
    if parting := _parting(differences):
        return [max(parting[0] - 1, 0)]
    steps = [difference.step for difference in differences if difference.step is not None]
    earlier = [n for n, kill in enumerate(kills) if steps and kill.step <= min(steps)]
    return earlier[-2:] or list(range(len(kills)))
