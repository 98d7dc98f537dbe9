"""An exponential moving average of a model."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tk_optim import _torch
from tk_optim._common.wrappers import Slot, reshard, slots, unwrap, walk
from tk_optim._config import number
from tk_optim._ema import spectral
from tk_optim._ema.buffers import is_copied, read_choices
from tk_optim._ema.model_copy import copy_model
from tk_optim._ema.pairs import Pair, Pairs, Watch, lerp_around_infinities, matching_part
from tk_optim._ema.start import Start
from tk_optim._modules import is_norm, named_parameters
from tk_optim._tensors import mesh_of, widened
from tk_optim._torch import local

# What `_pair_up` derives. It refers to tensors by identity, so a copy must derive its own.
_DERIVED = ("_averaged", "_guarded", "_copied", "_spectral", "_narrowed", "_watch", "_unsaved")


class EMA:
    """An exponential moving average of a model's parameters and buffers.

    The average starts at the weights that training starts with, so they may be loaded after the
    EMA is made. It is kept in float32 at least. The model may be wrapped in DDP or
    `torch.compile`, or sharded by FSDP2. No random number is drawn.

    Float buffers are averaged, unless their names show that they are not statistics: masks,
    queues, codebooks, caches, counters and the state of parametrizations are copied. So are
    integer and non-persistent buffers. Spectral norm's vectors follow the averaged weight.

    Args:
        model: The model in training.
        decay: The share of the old average that an update keeps.
        module: A second model to hold the average, such as one on the CPU. Its values are
            overwritten; its device, dtype and mode stay.
        buffers: Overrides that choice for the float buffers whose names match a glob, as in
            `{"head.prototypes": "copy"}`. The first match wins.

    Attributes:
        module: Holds the average. Unless passed, it is an unwrapped copy in eval mode, of
            float32 at least, on the model's device and sharded as the model is.

    Examples:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> ema = EMA(model, decay=0.75)
        >>> _ = nn.init.ones_(model.weight)
        >>> ema.update()
        >>> ema.module.weight.item()
        0.25
    """

    @torch.no_grad()
    def __init__(
        self,
        model: nn.Module,
        decay: float = 0.9999,
        *,
        module: nn.Module | None = None,
        buffers: Mapping[str, Literal["average", "copy"]] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Pass the model itself, not a {type(model).__name__}.")
        self._model, self._decay = unwrap(model), _read_decay(decay)
        for name, slot in slots(model).items():
            if nn.parameter.is_lazy(slot.tensor):
                raise ValueError(f"{name} is lazy; run a batch through the model before EMA().")
        self._choices = read_choices(buffers or {}, slots(model))
        if module is not None:
            if unwrap(module) is self._model:
                raise ValueError("module= is the model itself; pass a second one, or none.")
            _check_same(_saved(module), _saved(model), "the model", "Pass one with its layers.")
        self._is_own_copy = module is None
        self.module = copy_model(self._model) if module is None else module
        self._wide: dict[str, Tensor] = {}  # float32 averages of `module`'s narrower tensors.
        self._with_infinities = {
            name
            for name, tensor in _saved(model).items()
            if _is_float(tensor) and not tensor.is_meta
            if local(tensor).to(widened(tensor.dtype)).isinf().any()
        }
        self._own_caches: set[str] = set()  # Non-persistent buffers that `module` has replaced.
        self._unsaved: dict[str, Tensor] = {}  # The non-persistent buffers at the last pairing.
        self._pair_up()
        self._move(1)
        self._start: Start | None = Start(self, self._model)

    @torch.no_grad()
    def update(self, decay: float | None = None) -> None:
        """Set `average = decay * average + (1 - decay) * model`. Call it after each update.

        A `decay` given here counts for this call only; with 0 the average starts afresh. It does
        not wait for the device, unless `module` is on another. If the model is sharded, call it on
        every rank.
        """
        weight = 1 - (self._decay if decay is None else _read_decay(decay))
        self._start = None
        self._move(weight)

    def _move(self, weight: float) -> None:
        """Move the average toward the model by this share of their distance."""
        if self._watch.changed():
            self._pair_up()
        self._copied.copy()
        if weight == 1:  # A lerp would keep a NaN.
            self._averaged.copy()
            self._guarded.copy()
        else:
            self._averaged.lerp(_torch.foreach_lerp_, weight)
            self._guarded.lerp(lerp_around_infinities, weight)
        for layer in self._spectral:
            layer.follow(afresh=weight == 1)
        self._narrowed.copy()

    @torch.no_grad()
    def state_dict(self) -> dict[str, Tensor]:
        """Return the average in full precision, under the unwrapped model's own keys.

        As with a module, the tensors are live, not copies. Those of a sharded model are DTensors.
        """
        if self._start:  # A run that resumes from this state would not catch up.
            self._start.catch_up()
        reshard(self.module.modules())
        return {name: average.detach() for name, average in self._averages().items()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the average. If names or shapes differ, raise and change nothing.

        Buffers take their saved shapes, so it may be called before the model has its own state.
        """
        if self._watch.changed():
            self._pair_up()
        targets, ours = slots(self.module), _saved(self.module)
        resized = {
            name: saved
            for name, saved in state_dict.items()
            if name in targets and targets[name].is_buffer and targets[name].is_saved
            if isinstance(saved, Tensor) and (name not in ours or ours[name].shape != saved.shape)
        }
        advice = "Give the model the layers that it had when this was saved, then make the EMA."
        _check_same(ours | resized, state_dict, "the saved state", advice)
        self._start = None
        with torch.inference_mode(False):
            for name, saved in resized.items():
                slot = targets[name]
                near = slot.tensor, *slot.owner.parameters(), *self.module.parameters(), saved
                device = next(tensor.device for tensor in near if tensor is not None)
                slot.registry[slot.key] = saved.detach().to(device, widened(saved.dtype), copy=True)
        averages = self._averages()
        for name, target in _saved(self.module).items():
            local(averages[name]).copy_(matching_part(state_dict[name], averages[name]))
            local(target).copy_(local(averages[name]))

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in (*_DERIVED, "_start")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An EMA that an earlier release pickled lacks some of these.
        vars(self).update({"_choices": {}, "_own_caches": set(), "_unsaved": {}} | state)
        self._start = None
        self._pair_up()

    @torch.no_grad()
    def _restart_if_weights_differ(self) -> None:
        self._pair_up()
        averages = self._averages()
        pairs = ((averages[name], p) for name, p in named_parameters(self._model).items())
        # Only if the weights differ: the first forward pass has already changed the buffers.
        if not all(a.is_meta or torch.equal(local(a), matching_part(p, a)) for a, p in pairs):
            self._move(1)

    def _averages(self) -> dict[str, Tensor]:
        """Return the tensor that holds each saved name's average. Tied names share one."""
        targets = _saved(self.module)
        average_of: dict[Tensor, Tensor] = {}
        for name, target in targets.items():
            if target in average_of:
                continue
            wide = self._wide.get(name)
            if wide is not None and wide.shape == target.shape:
                self._wide[name] = wide.to(target.device)
            elif widened(target.dtype) != target.dtype:
                self._wide[name] = target.detach().to(widened(target.dtype))
            else:
                self._wide.pop(name, None)
            average_of[target] = self._wide.get(name, target)
        return {name: average_of[target] for name, target in targets.items()}

    # The tensors made here outlive the call, so they must not be inference tensors.
    @torch.inference_mode(False)
    @torch.no_grad()
    def _pair_up(self) -> None:
        """Decide how each tensor of `module` follows the model. `update` then only runs kernels."""
        modules = [*self._model.modules(), *self.module.modules()]
        reshard(modules)
        sources = slots(self._model)
        self._follow(sources)
        live, saved = _saved(self._model), _saved(self.module)
        _check_same(saved, live, "the model", "Make the EMA once the model has its final layers.")
        averages = self._averages()
        self._spectral = spectral.layers(self._model, averages)
        iterated = {vector for layer in self._spectral for vector in (layer.u, layer.v)}

        averaged: list[Pair] = []
        guarded: list[Pair] = []  # Averaged at more cost, in a way that keeps infinities.
        copied, narrowed, seen = self._pair_unsaved(sources), [], set()
        for name, target in saved.items():
            average, source, slot = averages[name], live[name], sources[name]
            if target is source or target in seen:
                continue
            seen.add(target)
            if average is not target:
                narrowed.append((target, average))
            if average in iterated:
                continue
            has_infinities = name in self._with_infinities
            if not _is_float(target) or (
                slot.is_buffer and is_copied(name, slot, self._choices, has_infinities)
            ):
                copied.append((average, source))
            elif has_infinities or (slot.is_buffer and not is_norm(slot.owner)):
                guarded.append((average, source))  # A buffer may get its infinities later.
            else:
                averaged.append((average, source))
        self._averaged, self._guarded = Pairs(averaged), Pairs(guarded)
        self._copied, self._narrowed = Pairs(copied), Pairs(narrowed)
        self._watch = Watch(modules)

    def _pair_unsaved(self, sources: dict[str, Slot]) -> list[Pair]:
        """Pair the non-persistent buffers, except for caches that `module` fills for itself.

        A rotary embedding, for one, replaces its buffers when it meets a longer sequence, and
        notes the length in an attribute. The model's buffers would not fit that note.
        """
        before = self._unsaved
        self._unsaved = {
            name: slot.tensor
            for name, slot in slots(self.module).items()
            if not slot.is_saved and slot.tensor is not None
        }
        pairs = {}
        for name, target in self._unsaved.items():
            old = before.get(name, target)
            if old is not target and (old.device, old.dtype) == (target.device, target.dtype):
                self._own_caches.add(name)
            source = sources[name].tensor if name in sources else None
            if source is None or source is target or name in self._own_caches:
                continue
            if target.shape == source.shape and not target.is_inference():
                pairs[target] = source
        return list(pairs.items())

    def _follow(self, sources: dict[str, Slot]) -> None:
        """Follow a model that has moved, or has registered, filled or resized a buffer."""
        owners = dict(walk(self.module))
        for name, slot in sources.items():
            owner = owners.get(name.removesuffix(slot.key))
            is_new = owner is not None and not hasattr(owner, slot.key)
            if is_new and slot.is_buffer and slot.is_saved:
                owners[name.removesuffix(slot.key)].register_buffer(slot.key, None)
        moved: dict[Tensor, Tensor] = {}  # So that tied tensors stay tied.
        for name, slot in slots(self.module).items():
            old, new = slot.tensor, sources[name].tensor if name in sources else None
            if new is None or mesh_of(new) is not None or mesh_of(old) is not None:
                continue
            device = new.device if self._is_own_copy or old is None else old.device
            if slot.is_buffer and slot.is_saved and (old is None or old.shape != new.shape):
                slot.registry[slot.key] = new.to(device, widened(new.dtype), copy=True)
            elif old is not None and old.device != device:
                if old not in moved:
                    value = (new if old.is_meta else old).to(device, old.dtype, copy=True)
                    moved[old] = value if slot.is_buffer else nn.Parameter(value, False)
                slot.registry[slot.key] = moved[old]


def _saved(model: nn.Module) -> dict[str, Tensor]:
    return {k: s.tensor for k, s in slots(model).items() if s.is_saved and s.tensor is not None}


def _check_same(ours: dict[str, Tensor], theirs: Mapping[str, Any], other: str, fix: str) -> None:
    problems = []
    for name in {**ours, **theirs}:
        pair = ours.get(name, "missing"), theirs.get(name, "missing")
        a, b = (list(one.shape) if isinstance(one, Tensor) else str(one)[:40] for one in pair)
        if a != b:
            problems.append(f"{name} is {a} in the EMA, but {b} in {other}")
    if problems:
        raise ValueError(f"{'; '.join(problems[:6])}. {fix}")


def _read_decay(value: float) -> float:
    if not 0 <= (decay := number(value, "decay")) <= 1:
        raise ValueError(f"decay must be between 0 and 1, such as 0.9999, not {value}.")
    return decay


def _is_float(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.layout == torch.strided
