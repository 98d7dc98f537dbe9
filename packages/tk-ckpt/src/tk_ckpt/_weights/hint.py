"""Guesses the `rename` that would turn unexpected keys into missing ones."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

_MAX_PREFIX_PARTS = 4
# An ending as common as `weight` says nothing, and pairing all that have it is quadratic.
_MAX_RIVALS = 16


def suggest_rename(
    unexpected: Mapping[str, Any], missing: Mapping[str, Any], loaded: Collection[str]
) -> str | None:
    """Return advice, given the shapes by name of both leftovers and the source's loaded keys."""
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
