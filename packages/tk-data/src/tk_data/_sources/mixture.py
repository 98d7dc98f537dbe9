"""How far each source of a mix has been drawn, also after its weights or its epochs change."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tk_data._base.arguments import integer
from tk_data._base.messages import Messages, check_unchanged
from tk_data._base.search import Search
from tk_data._order.layout import Layout
from tk_data._order.mixing import Mixed, MixSource, Turns
from tk_data._reading.stored import FileDataset, MixedDataset


class _Phase(NamedTuple):
    """A stretch of a run in which the weights and the length of an epoch stay the same."""

    sources: tuple[MixSource, ...]
    drawn: tuple[int, ...]  # From each source, before turn 0.
    length: int
    unit: int  # An epoch ends at a multiple of this: the batch size with `drop_last`, or else 1.
    # Where the phase began, and the turn at that place.
    epoch: int = 0
    place: int = 0
    turn: int = 0

    def turn_at(self, epoch: int, place: int) -> int:
        if epoch <= self.epoch:
            return self.turn + place - self.place
        first, whole = (n - n % self.unit for n in (max(0, self.length - self.place), self.length))
        return self.turn + first + (epoch - self.epoch - 1) * whole + place

    def order(self, seed: int | None, epoch: int) -> Mixed:
        return Mixed(self.sources, self.drawn, self.turn_at(epoch, 0), self.length, seed)


class Mixture:
    def __init__(self, layout: Layout) -> None:
        self._unit = layout.batch_size if layout.drop_last else 1
        self.phase: _Phase | None = None

    def follow(self, mix: MixedDataset, epoch: int, place: int, is_old_run: bool) -> _Phase:
        """Go on with `mix` from a place of an epoch.

        This is not done at a restore, since the script may give the loader another mix after it.
        """
        new = self._first_phase(mix, is_old_run)
        old = self.phase = self.phase or new
        before, after = ([(_identity(s), s.weight) for s in p.sources] for p in (old, new))
        if before == after and (old.length, old.unit) == (new.length, new.unit):
            return old
        drawn, turn = old.drawn, old.turn_at(epoch, place)
        if before != after:
            counts = Turns([source.weight for source in old.sources]).counts(turn)
            drawn, turn = tuple(map(sum, zip(drawn, counts, strict=True))), 0
        # A source that both mixes have keeps its lanes and its count. Any other starts at 0.
        known = {_identity(s): (s, count) for s, count in zip(old.sources, drawn, strict=True)}
        kept = [(s.weight, *known.get(_identity(s), (s, 0))) for s in new.sources]
        sources = tuple(source._replace(weight=weight) for weight, source, _ in kept)
        drawn = tuple(count for _, _, count in kept)
        self.phase = _Phase(sources, drawn, new.length, new.unit, epoch, place, turn)
        return self.phase

    def save(self, mix: MixedDataset) -> dict[str, Any]:
        phase = self.phase or self._first_phase(mix, False)
        sources = {
            source.name: {"length": source.length, "weight": source.weight, "drawn": drawn}
            | (source.blocks.save() if source.blocks else {})
            for source, drawn in zip(phase.sources, phase.drawn, strict=True)
        }
        return {"sources": sources} | {name: getattr(phase, name) for name in _Phase._fields[2:]}

    def parse(self, mix: MixedDataset, saved: Mapping[str, Any]) -> _Phase:
        """Check what `save` returned against `mix`, and return its phase."""
        names, fix = [s.name for s in mix._sources], "To leave a source out, give it the weight 0."
        check_unchanged("a Mix of {}", sorted(saved["sources"]), names, fix)
        sources = tuple(_as_saved(s, saved["sources"][s.name]) for s in mix._sources)
        drawn = tuple(integer("drawn", saved["sources"][name]["drawn"], 0) for name in names)
        return _Phase(sources, drawn, *(integer(n, saved[n], 0) for n in _Phase._fields[2:]))

    def _first_phase(self, mix: MixedDataset, is_old_run: bool) -> _Phase:
        sources = tuple(
            s._replace(blocks=s.blocks.as_released()) if s.blocks and is_old_run else s
            for s in mix._sources
        )
        return _Phase(sources, (0,) * len(sources), len(mix), self._unit)


def report_wrapped(dataset: Any, messages: Messages) -> None:
    """Log a mix that is read by index, if that leaves some of its samples out for ever."""
    # The search ends at files too, which hold no mix and may be many.
    search = Search(dataset, "dataset", lambda kind: issubclass(kind, MixedDataset | FileDataset))
    for mix, path in (one for one in search.found if isinstance(one.value, MixedDataset)):
        counts = Turns([source.weight for source in mix._sources]).counts(len(mix))
        for source, count in zip(mix._sources, counts, strict=True):
            if source.weight and count < source.length:
                messages.log(
                    f"The Mix `{path}` is read by index, so every epoch has only the first {count} "
                    f"of the {source.length} samples of {source.name!r}. Give the Mix itself to "
                    "the Loader, without weights or batches, and wrap its sources."
                )


def _as_saved(source: MixSource, saved: Mapping[str, Any]) -> MixSource:
    name, blocks = source.name, source.blocks
    check_unchanged(f"{{}} samples in source {name!r}", saved["length"], source.length)
    kinds = ("a Files" if by_blocks else "another kind" for by_blocks in ("lanes" in saved, blocks))
    check_unchanged(f"{{}} as source {name!r}", *kinds)
    return source._replace(weight=float(saved["weight"]), blocks=blocks and blocks.as_saved(saved))


def _identity(source: MixSource) -> tuple[str, int, bytes]:
    return source.name, source.length, source.blocks.counts.tobytes() if source.blocks else b""
