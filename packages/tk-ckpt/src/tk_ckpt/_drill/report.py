"""The verdict in words."""

import math
from collections.abc import Iterable

from tk_ckpt._base.tree import listing
from tk_ckpt._drill.comparison import Difference, Reference, Restart, Run
from tk_ckpt._drill.variables import Finding, not_brought_back, varying

_MOST_LINES = 8
_HOW_TO_MEND = (
    "Keep what matters in `state`, and read it from there. A restart skips what follows a save, "
    "and runs all that lies between restore() and the next step."
)
_HOW_TO_REPEAT = (
    "Seed every generator, turn on deterministic kernels, and let nothing depend on the clock or "
    "on the order of a set. --ignore NAME leaves out what is meant to differ."
)


def verdict(reference: Reference, killed: Run, rerun: Run, crash: str | None) -> str:
    """Judge the killed run, and `rerun`: the same after one more start, which `crash` may end."""
    after_kills = reference.compare(killed)
    known = {difference.part for difference in after_kills}
    after_rerun = [one for one in reference.compare(rerun) if one.part not in known]
    if unlike := reference.compare(reference.second):
        lines = _not_repeatable(reference, unlike)
    elif after_kills or after_rerun or crash:
        lines = []
        if after_kills:
            lines += ["FAILED: the run is not the same after a kill."]
            lines += _evidence(reference, after_kills, list(killed.restarts()))
        if after_rerun or crash:
            how = f"fails. {crash}" if crash else "changes it."
            lines += [f"FAILED: running the finished job once more {how}"]
            last = [r for r in rerun.restarts() if r.attempt == len(killed.attempts)]
            lines += _evidence(reference, after_rerun, [] if after_kills else last)
        lines.append(_HOW_TO_MEND)
    else:
        lines = _passed(reference, killed)

    ours, theirs = reference.run.outputs or {}, rerun.outputs or {}
    left_out = reference.left_out | {
        "logs": [name for name, columns in (ours | theirs).items() if columns is None],
        "files that the unbroken run lacks": [n for n in theirs if n not in ours and theirs[n]],
    }
    listed = [f"  {why}: {listing(names, 50)}" for why, names in left_out.items() if names]
    always = "  hidden files, files outside {dir}, and the time stamps of tk-log's rows"
    return "\n".join([*lines, "Not compared:", *listed, always])


def _not_repeatable(reference: Reference, differences: list[Difference]) -> list[str]:
    first, _ = min(map(_order, differences))
    found = _ranked(finding for _, step, finding in varying(reference) if step <= first)
    lines = ["FAILED: the script is not repeatable. Two runs differ even with no kill."]
    lines += _differences(differences) + _section("These differ by then:", found.values())
    return [*lines, _HOW_TO_REPEAT]


def _evidence(reference: Reference, found: list[Difference], restarts: list[Restart]) -> list[str]:
    """Describe the first difference, and the restarts that came before it."""
    for first in sorted(found, key=_order)[:1]:
        last = math.inf if first.attempt is None else first.attempt
        restarts = [r for r in restarts if r.attempt <= last and r.saved.step <= _order(first)[0]]
    lines = _differences(found)
    for restart in restarts[-1:]:
        earlier = listing({r.saved.step: None for r in restarts if r.attempt < restart.attempt})
        text = f"It had restarted from step {restart.saved.step} ({restart.saved.place})"
        lines.append(f"{text}, and before that from {earlier}." if earlier else f"{text}.")
    title = "Not brought back, those that feed the next step first:"
    return lines + _section(title, _not_brought_back(reference, restarts).values())


def _passed(reference: Reference, run: Run) -> list[str]:
    entries = {name: None for record in run.trace for name in record.entries}
    lines = [f"PASSED: the killed run ends with the same bits of {listing(entries, 20)}."]
    ours, theirs = reference.run.outputs or {}, run.outputs or {}
    if same := [name for name in ours if ours[name] and name in theirs]:
        lines.append(f"Also compared: {listing(same, _MOST_LINES)}.")
    lines.append("Running the finished job once more changes nothing.")
    if names := _not_brought_back(reference, [r for r in run.restarts() if r.later]):
        lines.append(f"Not brought back, with no effect in this short run: {listing(names, 20)}.")
    return lines


def _not_brought_back(reference: Reference, restarts: list[Restart]) -> dict[str, str]:
    noise = {part for part, _, _ in varying(reference)}  # That cannot have mattered.
    return _ranked(f for restart in restarts for f in not_brought_back(restart, reference, noise))


def _ranked(findings: Iterable[Finding]) -> dict[str, str]:
    """Return the most telling text for each name, in order."""
    texts: dict[str, str] = {}
    for _, name, text in sorted(findings, key=lambda finding: finding[0]):
        texts.setdefault(name, text)
    return texts


def _order(difference: Difference) -> tuple[float, bool]:
    return math.inf if difference.step is None else difference.step, difference.attempt is None


def _differences(differences: list[Difference]) -> list[str]:
    """Describe what differs at the first step, with one line for an entry, and name the rest."""
    differences = sorted(differences, key=_order)
    step = differences[0].step if differences else None
    there: dict[object, str] = {}
    for one in (difference for difference in differences if difference.step == step):
        there.setdefault(one.part if one.attempt is None else one.part[0], one.text)
    title = "At the end:" if step is None else f"The first difference is at step {step}:"
    later = {d.part[0]: None for d in differences if d.step != step and d.part[0] not in there}
    return _section(title, there.values()) + [f"Later also: {listing(later)}."] * bool(later)


def _section(title: str, texts: Iterable[str]) -> list[str]:
    shown = [f"  {text}" for text in dict.fromkeys(texts)]
    if len(shown) > _MOST_LINES + 1:
        shown[_MOST_LINES:] = [f"  and {len(shown) - _MOST_LINES} more"]
    return [title, *shown] if shown else []
