"""What a load did, in a few lines, and the `rename` that would have loaded more."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tk_ckpt._base.text import some
from tk_ckpt._common.text import shortened

_SHOWN = 4
_MAX_PREFIX_PARTS = 4
# Keys are paired by their endings. One as common as `weight` would give quadratically many pairs.
_MAX_RIVALS = 16


@dataclass(frozen=True, repr=False)
class LoadReport:
    """The outcome of `load_weights`. Printing it gives a summary of a few lines.

    Names have no wrapper prefixes, and are those after `rename`. Dropped keys are not listed.

    Attributes:
        loaded: The model's entries that now hold the source's values.
        missing: The model's entries that the source lacks. They are unchanged.
        unexpected: The source's entries that the model lacks.
        mismatched: Entries that both have but that do not fit, mostly by shape. They were not
            loaded.
    """

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]
    _source: str = field(default="the source", compare=False)
    _reasons: dict[str, str] = field(default_factory=dict, compare=False)
    _notes: list[str] = field(default_factory=list, compare=False)

    def __repr__(self) -> str:
        total = len(self.loaded) + len(self.missing) + len(self.mismatched)
        head = f"Loaded {len(self.loaded)} of the model's {total} entries from {self._source}."
        return head + self._details()

    def _details(self) -> str:
        lines = [
            f"{len(names)} {title}: {_grouped(names)}"
            for title, names in (("missing", self.missing), ("unexpected", self.unexpected))
            if names
        ]
        if self.mismatched:
            rest = self.mismatched[_SHOWN - 1 :] if len(self.mismatched) > _SHOWN else []
            shown = self.mismatched[: len(self.mismatched) - len(rest)]
            lines.append(f"{len(self.mismatched)} mismatched:")
            lines += [f"  {shortened(n)}: {shortened(self._reasons.get(n, ''))}" for n in shown]
            lines += [f"  and {_grouped(rest)}"] if rest else []
        return "".join(f"\n  {line}" for line in lines + self._notes)


def _grouped(names: list[str]) -> str:
    """Return the names, or their longest prefixes if that is few enough to show."""
    if len(names) <= _SHOWN:
        return some(names)
    split = [name.split(".") for name in names]
    best: Counter[str] = Counter()
    for depth in range(1, max(map(len, split)) + 1):
        groups = Counter(".".join(p[:depth] + ["*"] * (len(p) > depth)) for p in split)
        if best and len(groups) > _SHOWN:
            break
        best = groups
    return some([f"{name} ({n})" if name.endswith("*") else name for name, n in best.items()])


def suggest_rename(
    unexpected: Mapping[str, Any], missing: Mapping[str, Any], loaded: Collection[str]
) -> str | None:
    """Suggest the `rename` that turns most unexpected keys into missing ones.

    Both map names to shapes. `loaded` has the source's keys that need no renaming.
    """
    if not unexpected or not missing:
        return None
    by_ending = defaultdict(list)
    for name, shape in missing.items():
        for prefix, ending in _splits(name):
            by_ending[ending].append((prefix, shape))
    named: Counter[tuple[str, str]] = Counter()
    fitting: Counter[tuple[str, str]] = Counter()
    in_use = {prefix for name in loaded for prefix, _ in _splits(name)}
    for name, shape in unexpected.items():
        for old, ending in _splits(name):
            for new, wanted in () if old in in_use else by_ending[ending][:_MAX_RIVALS]:
                named[old, new] += 1
                fitting[old, new] += shape == wanted
    if not named:
        return None
    old, new = best = max(named, key=lambda p: (fitting[p], named[p], -len(p[0] + p[1])))
    # A few keys that happen to fit are no evidence once most of the model has loaded.
    if old == new or (loaded and fitting[best] < min(len(loaded), len(missing) / 2)):
        return None
    return f"Try rename={{{old!r:.100}: {new!r}}}, which matches {named[best]} more."


def _splits(name: str) -> list[tuple[str, str]]:
    parts = name.split(".", _MAX_PREFIX_PARTS)
    prefixes = ["".join(f"{part}." for part in parts[:count]) for count in range(len(parts))]
    return [(prefix, name[len(prefix) :]) for prefix in prefixes]
