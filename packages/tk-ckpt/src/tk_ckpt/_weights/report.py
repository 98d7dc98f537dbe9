"""What a load did, in a few lines, and the `rename` that would have loaded more."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tk_ckpt._base.text import some
from tk_ckpt._common.text import shortened

_SHOWN = 4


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
    _details: list[str] = field(default_factory=list, compare=False)

    def __repr__(self) -> str:
        total = len(self.loaded) + len(self.missing) + len(self.mismatched)
        head = f"Loaded {len(self.loaded)} of the model's {total} entries from {self._source}."
        return "\n  ".join([head, *self._details])


def describe_gaps(missing: list[str], unexpected: list[str], reasons: dict[str, str]) -> list[str]:
    """Return a few lines for any number of gaps. `reasons` has those of the mismatched names."""
    lists = {"missing": missing, "unexpected": unexpected}
    lines = [f"{len(names)} {title}: {_grouped(names)}" for title, names in lists.items() if names]
    if names := list(reasons):
        count = _SHOWN - (len(names) > _SHOWN)
        lines.append(f"{len(names)} mismatched:")
        lines += [f"  {shortened(name)}: {shortened(reasons[name])}" for name in names[:count]]
        lines += [f"  and {_grouped(names[count:])}"] if names[count:] else []
    return lines


def _grouped(names: list[str]) -> str:
    """Return the names, or their longest prefixes if that is few enough to show."""
    split = [name.split(".") for name in names]
    for depth in range(max(map(len, split)), 0, -1):
        groups = Counter(".".join(p[:depth] + ["*"] * (len(p) > depth)) for p in split)
        if len(groups) <= _SHOWN:
            break
    return some([f"{name} ({n})" if name.endswith("*") else name for name, n in groups.items()])


def suggest_rename(unexpected: list[str], missing: list[str]) -> list[str]:
    """Return a line with the `rename` that turns most unexpected keys into missing ones, if any."""
    prefixes = {ending: prefix for name in missing for prefix, ending in _splits(name)}
    splits = (split for name in unexpected for split in _splits(name))
    votes = Counter((old, prefixes[ending]) for old, ending in splits if ending in prefixes)
    return [
        f"Try rename={{{old!r:.100}: {new!r}}}, which matches {count} more."
        for (old, new), count in votes.most_common(1)  # Of equals the first, which is the shortest.
        if 2 * count > min(len(unexpected), len(missing))
    ]


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split a name into a prefix and an ending."""
    for at in [0, *(index + 1 for index, letter in enumerate(name) if letter == ".")]:
        yield name[:at], name[at:]
