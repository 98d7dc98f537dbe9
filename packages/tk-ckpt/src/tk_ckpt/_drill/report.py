"""Which differences count, and the verdict in words."""

import math
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

from tk_ckpt._drill import variables
from tk_ckpt._drill.comparison import Difference, Part, Reference, Run, changing, differing, some
from tk_ckpt._drill.probe.digests import GENERATOR, SERIES
from tk_ckpt._drill.probe.trace import saves

_MOST_LINES = 8
_HOW_TO_MEND = (
    "Keep what matters in `state`, and read it from there. A restart skips what follows a save, "
    "and runs all that lies between restore() and the next step."
)
_HOW_TO_REPEAT = (
    "Seed every generator, turn on deterministic kernels, and let nothing depend on the clock or "
    "on the order of a set. --ignore NAME leaves out what is meant to differ."
)


class Report:
    """Holds runs against the unbroken one, and keeps a list of all that it leaves out."""

    def __init__(self, reference: Reference, ignored: list[str]) -> None:
        self._reference, self._ignored = reference, ignored
        self._left_out: dict[str, list[str]] = defaultdict(list)  # By reason.
        self._second = Run([[]])  # The second unbroken run, once there is one.
        self._noise: set[Part] = set()
        trace = reference.run.trace
        self._idle = {
            (name, path)
            for record in saves(trace)[-1:]
            for name, parts in record.entries.items()
            for path, digest in parts.items()
            if digest.startswith(GENERATOR)
        } - changing(trace, "entries")

    def counted(self, differences: list[Difference]) -> list[Difference]:
        return [difference for difference in differences if not self._leaves_out(difference)]

    def _leaves_out(self, difference: Difference) -> bool:
        label = "".join(difference.part)
        plain = label.replace("`", "/", 2)  # A variable's name stands in backticks.
        if any(fnmatchcase(f"/{plain}/", f"*/{pattern}/*") for pattern in self._ignored):
            reason = "named by --ignore"
        elif difference.part in self._idle:
            reason = "generators that the run never draws from"
        elif difference.may_vary and difference.part in self._noise:
            reason = f"{'numbers' if difference.part[1] else 'files'} that differ with no kill too"
        else:
            return False
        self._left_out[reason].append(label)
        return True

    def learn_noise(self, second: Run, killed: Run) -> list[Difference]:
        """Leave out the numbers that differ in a second unbroken run. Return what else does."""
        differences = self.counted(self._reference.compare(second))
        # One time among many numbers must not hide the loss of the others.
        lost = {
            (name, path)
            for restart in variables.restarts(killed)
            for name, parts in restart.restored.entries.items()
            for path in differing(parts, restart.saved.entries.get(name, parts))
            if SERIES in path
        }
        self._second = second
        self._noise = {difference.part for difference in differences if difference.may_vary} - lost
        return [difference for difference in self.counted(differences) if not difference.may_vary]

    def not_repeatable(self, run: Run, differences: list[Difference]) -> str:
        lines = ["FAILED: the script is not repeatable. Two runs differ even with no kill."]
        lines += _differences(differences)
        first = _first(differences).step
        found = variables.unrepeatable(
            self._reference.run, run, math.inf if first is None else first
        )
        lines += _section("These variables differ by then:", list(_ranked(found).values()))
        return self._close([*lines, _HOW_TO_REPEAT], run)

    def failed(self, headline: str, run: Run, differences: list[Difference], since: int) -> str:
        """Report on the restarts from attempt `since` on that came before the first difference."""
        first = _first(differences) if differences else None
        restarts = [restart for restart in variables.restarts(run) if restart.attempt >= since]
        if first and first.attempt is not None:
            restarts = [restart for restart in restarts if restart.attempt <= first.attempt]
        elif first and first.step is not None:
            restarts = [restart for restart in restarts if restart.saved.step <= first.step]
        lines = [f"FAILED: {headline}", *_differences(differences)]
        if restarts:
            earlier = some(r.saved.step for r in restarts if r.attempt < restarts[-1].attempt)
            lines.append(
                f"It had restarted from step {restarts[-1].saved.step} ({restarts[-1].saved.place})"
                + (f", and before that from {earlier}." if earlier else ".")
            )
        found = list(self._not_brought_back(restarts).values())
        title = "Not brought back, those that feed the next step first:"
        lines += _section(title, found) or ["No variable was found that was not brought back."]
        return self._close([*lines, _HOW_TO_MEND], run)

    def passed(self, run: Run) -> str:
        entries = some((name for record in run.trace for name in record.entries), 20)
        lines = [f"PASSED: the killed run ends with the same bits of {entries}."]
        outputs = self._reference.run.outputs
        if same := [name for name in outputs if outputs[name] and name in run.outputs]:
            lines.append(f"Also compared: {some(same, _MOST_LINES)}.")
        lines.append("Running the finished job once more changes nothing.")
        restarts = [restart for restart in variables.restarts(run) if restart.later]
        if names := self._not_brought_back(restarts):
            lines.append(f"Not brought back, with no effect in this short run: {some(names, 20)}.")
        return self._close(lines, run)

    def _not_brought_back(self, restarts: list[variables.Restart]) -> dict[str, str]:
        reference, second = self._reference, self._second
        varying = variables.varying(reference.run, second)
        noise = {(name, path) for _, _, name, paths in varying for path in paths}
        return _ranked(
            finding
            for restart in restarts
            for finding in variables.not_brought_back(restart, reference, second, noise)
        )

    def _close(self, lines: list[str], run: Run) -> str:
        ours, theirs = self._reference.run.outputs, run.outputs
        both = ours | theirs
        left_out = self._left_out | {
            "logs": [name for name, columns in both.items() if columns is None],
            "files that the unbroken run lacks": [n for n in theirs if n not in ours and theirs[n]],
        }
        listed = [f"  {why}: {some(names, 50)}" for why, names in left_out.items() if names]
        always = "  hidden files, files outside {dir}, and the time stamps of tk-log's rows"
        return "\n".join([*lines, "Not compared:", *listed, always])


def _ranked(findings: Iterable[variables.Finding]) -> dict[str, str]:
    """Return the most telling text for each name, in order."""
    texts: dict[str, str] = {}
    for finding in sorted(findings, key=lambda finding: finding.order):
        texts.setdefault(finding.name, finding.text)
    return texts


def _first(differences: list[Difference]) -> Difference:
    return min(
        differences, key=lambda d: (math.inf if d.step is None else d.step, d.attempt is None)
    )


def _differences(differences: list[Difference]) -> list[str]:
    """Describe what differs at the first step, with one line for an entry, and name the rest."""
    if not differences:
        return []
    step = _first(differences).step
    there: dict[object, str] = {}
    for difference in differences:
        if difference.step == step:
            is_output = difference.attempt is None
            there.setdefault(difference.part if is_output else difference.part[0], difference.text)
    title = "At the end:" if step is None else f"The first difference is at step {step}:"
    later = [d.part[0] for d in differences if d.step != step and d.part[0] not in there]
    return _section(title, list(there.values())) + [f"Later also: {some(later)}."] * bool(later)


def _section(title: str, texts: list[str]) -> list[str]:
    shown = [f"  {text}" for text in dict.fromkeys(texts)]
    if len(shown) > _MOST_LINES + 1:
        shown[_MOST_LINES:] = [f"  and {len(shown) - _MOST_LINES} more"]
    return [title, *shown] if shown else []
