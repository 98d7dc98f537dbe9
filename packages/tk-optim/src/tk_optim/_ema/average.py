"""An exponential moving average of a model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tk_optim import _torch
from tk_optim._config import number
from tk_optim._ema.model_copy import copy_model
from tk_optim._ema.pairs import (
    Pairs,
    Slot,
    Watch,
    check_same_tensors,
    lerp_around_infinities,
    matching_part,
    saved_tensors,
    slots,
)
from tk_optim._modules import check_module, reshard, unwrap
from tk_optim._tensors import local, mesh_of, widened


class EMA:
    """An exponential moving average of a model's parameters and buffers.

    The average starts at the model's present values, and is kept in float32 at least. Float
    buffers are averaged; integer and non-persistent ones are copied. The model may be wrapped in
    DDP or `torch.compile`, or sharded by FSDP2. No random number is drawn.

    Args:
        model: The model in training.
        decay: The share of the old average that an update keeps.
        module: A second model to hold the average, such as one on the CPU. Its values are
            overwritten; its device, dtype and mode stay.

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
        self, model: nn.Module, decay: float = 0.9999, *, module: nn.Module | None = None
    ) -> None:
        check_module(model)
        self._model, self._decay = unwrap(model), _read_decay(decay)
        for name, slot in slots(model).items():
            if nn.parameter.is_lazy(slot.tensor):
                raise ValueError(f"{name} is lazy; run a batch through the model before EMA().")
        if module is not None:
            check_module(module)
            if unwrap(module) is self._model:
                raise ValueError("module= is the model itself; pass a second one, or none.")
            check_same_tensors(
                saved_tensors(slots(module)), saved_tensors(slots(model)), "the model"
            )
        self._is_own_copy = module is None
        self.module = copy_model(self._model) if module is None else module
        self._wide: dict[str, Tensor] = {}  # The averages of those tensors that are too narrow.
        self._with_infinities = {
            name
            for name, tensor in saved_tensors(slots(model)).items()
            if _is_averaged(tensor) and not tensor.is_meta and _has_infinity(tensor)
        }
        self._pair_up()
        self.update(0)

    @torch.no_grad()
    def update(self, decay: float | None = None) -> None:
        """Set `average = decay * average + (1 - decay) * model`. Call it after each update.

        A `decay` given here counts for this call only. With 0 the average starts afresh from
        the model, as it should if weights were loaded after the EMA was made.

        It does not wait for the device, unless `module` is on another. If the model is sharded
        and `module` is not, all ranks must call this.
        """
        weight = 1 - (self._decay if decay is None else _read_decay(decay))
        if self._watch.changed():
            self._pair_up()
        if weight == 1:  # A lerp would keep a NaN.
            self._averaged.apply(_torch.foreach_copy_)
        else:
            self._averaged.apply(_torch.foreach_lerp_, weight)
        self._masks.apply(lerp_around_infinities, weight)
        self._copied.apply(_torch.foreach_copy_)

    @torch.no_grad()
    def state_dict(self) -> dict[str, Tensor]:
        """Return the average in full precision, under the unwrapped model's own keys.

        As with a module, the tensors are live, not copies. Those of a sharded model are DTensors.
        """
        reshard(self.module.modules())
        return {name: average.detach() for name, average in self._averages().items()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the average. If names or shapes differ, raise and change nothing."""
        if self._watch.changed():
            self._pair_up()
        averages = self._averages()
        check_same_tensors(averages, dict(state_dict), "the saved state")
        for name, target in saved_tensors(slots(self.module)).items():
            average = averages[name]
            local(average).copy_(matching_part(state_dict[name], average))
            if average is not target:
                local(target).copy_(local(average))

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_averaged", "_masks", "_copied", "_watch")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._pair_up()

    def _averages(self) -> dict[str, Tensor]:
        """Return the tensor that holds each saved name's average. Tied names share one."""
        targets = saved_tensors(slots(self.module))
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

    # What is made here lasts, and a tensor made in inference mode cannot be updated outside it.
    @torch.inference_mode(False)
    @torch.no_grad()
    def _pair_up(self) -> None:
        reshard([*self._model.modules(), *self.module.modules()])
        sources, targets = slots(self._model), slots(self.module)
        self._follow(sources, targets)
        check_same_tensors(saved_tensors(targets), saved_tensors(sources), "the model")

        averages = self._averages()
        averaged: list[tuple[Tensor, Tensor]] = []
        masks: list[tuple[Tensor, Tensor]] = []
        copied, seen = [], set()
        for name, slot in targets.items():
            target, source = slot.tensor, sources[name].tensor if name in sources else None
            if target is None or source is None or target is source or target in seen:
                continue
            seen.add(target)
            if not slot.is_saved:
                # Otherwise it is a cache, which the module has filled for itself.
                if target.shape == source.shape and not target.is_inference():
                    copied.append((target, source))
            elif not _is_averaged(target):
                copied.append((target, source))
            else:
                average = averages[name]
                (masks if name in self._with_infinities else averaged).append((average, source))
                if average is not target:
                    copied.append((target, average))
        self._averaged, self._masks, self._copied = Pairs(averaged), Pairs(masks), Pairs(copied)
        self._watch = Watch(self._model, self.module)

    def _follow(self, sources: dict[str, Slot], targets: dict[str, Slot]) -> None:
        """Follow a model that has moved, or has filled or resized a buffer."""
        moved: dict[Tensor, Tensor] = {}  # So that tied tensors stay tied.
        for name, slot in targets.items():
            old, new = slot.tensor, sources[name].tensor if name in sources else None
            if new is None or mesh_of(new) is not None or mesh_of(old) is not None:
                continue
            device = new.device if self._is_own_copy or old is None else old.device
            if slot.is_buffer and slot.is_saved and (old is None or old.shape != new.shape):
                slot.put(new.to(device, widened(new.dtype), copy=True))
            elif old is not None and old.device != device:
                if old not in moved:
                    value = (new if old.is_meta else old).to(device, old.dtype, copy=True)
                    moved[old] = value if slot.is_buffer else nn.Parameter(value, False)
                slot.put(moved[old])


def _read_decay(value: float) -> float:
    decay = number(value, "decay")
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be between 0 and 1, such as 0.9999, not {value}.")
    return decay


def _is_averaged(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.layout == torch.strided


def _has_infinity(tensor: Tensor) -> bool:
    return bool(local(tensor).to(widened(tensor.dtype)).isinf().any())
