"""What a load did, in a few lines."""

from collections import Counter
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


def describe_gaps(gaps: dict[str, list[str]], reasons: dict[str, str]) -> list[str]:
    """Return a few lines for any number of gaps, by kind. `reasons` are those of the mismatched."""
    lines = [f"{len(names)} {kind}: {_grouped(names)}" for kind, names in gaps.items() if names]
    shown = gaps["mismatched"][:_SHOWN]
    return lines + [f"  {shortened(name)}: {shortened(reasons[name])}" for name in shown]


def _grouped(names: list[str]) -> str:
    """Return the names, or their longest prefixes if that is few enough to show."""
    split = [name.split(".") for name in names]
    for depth in range(max(map(len, split)), 0, -1):
        groups = Counter(".".join(p[:depth] + ["*"] * (len(p) > depth)) for p in split)
        if len(groups) <= _SHOWN:
            break
    return some([f"{name} ({n})" if name.endswith("*") else name for name, n in groups.items()])
