"""What a load did, in a few lines."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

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
            lines += [f"  {_printable(n)}: {_printable(self._reasons.get(n, ''))}" for n in shown]
            lines += [f"  and {_grouped(rest)}"] if rest else []
        return "".join(f"\n  {line}" for line in lines + self._notes)


def some(names: Sequence[str], limit: int = _SHOWN) -> str:
    """Return the first few of `names`, and how many more there are."""
    shown = ", ".join(map(_printable, names[:limit]))
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def _printable(text: str) -> str:
    # A file's keys must not forge lines in a log, or send commands to a terminal.
    text = text if len(text) <= 160 else f"{text[:160]}..."
    return text if text.isprintable() else repr(text)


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
