"""Finds the tensors that a load leaves without values: on the meta device, or after `to_empty`.

torch does not mark the memory that `to_empty` hands out. But its layers initialize their weights
in place, so a layer whose weights were never written has been emptied or copied, and the values
tell which.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tk_ckpt import _torch
from tk_ckpt._base.tensors import is_dtensor, local
from tk_ckpt._base.text import some
from tk_ckpt._weights.copying import tie
from tk_ckpt._weights.formats.mapped import is_plain
from tk_ckpt._weights.model import ModelIndex

_STANDARD_LAYERS = (
    *(nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.RNNBase, _torch.NormBase),
)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SAMPLED_TENSORS, _SAMPLED_VALUES = 64, 4096


class Uninitialized:
    """Made before a load writes to the model, and asked after it."""

    def __init__(self, model: ModelIndex) -> None:
        self._model = model
        # DDP's first broadcast writes to every tensor once.
        self._baseline = int(model.has_ddp)
        self._emptied = self._find_emptied()

    def warnings(self, loaded: Mapping[str, Any], excused: Collection[str]) -> list[str]:
        """Describe what is still without values, given the source's values by loaded name."""
        tensors = dict(self._tensors())
        filled = {id(tensors.get(name)) for name in loaded}
        unloaded = {
            name: tensor
            for name, tensor in (tensors | dict(self._meta_attributes())).items()
            if id(tensor) not in filled and name not in excused
        }
        found = []
        if meta := [name for name, tensor in unloaded.items() if tensor.is_meta]:
            found.append(
                f"Still on the meta device: {some(meta)}. Create them on a real device before "
                "you use the model."
            )
        if garbage := [name for name, t in unloaded.items() if self._is_garbage(name, t)]:
            found.append(
                f"Not loaded, and likely uninitialized memory from to_empty(): {some(garbage)}. "
                "Initialize them in place before the load. If your code sets them in another "
                "way, list their full names in `ignore`."
            )
        if untied := self._untied(loaded, excused):
            found.append(
                f"One tensor in the source, but separate in the model: {some(untied)}. to_empty() "
                "unties weights, so tie them again before the load. If they should be separate, "
                "list their full names in `ignore`."
            )
        return found

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield all parameters and buffers, also those that no state dict has."""
        for prefix, module in self._model.modules.items():
            for slots in (_torch.parameter_slots(module), _torch.buffer_slots(module)):
                for name, tensor in slots.items():
                    if tensor is not None:
                        yield prefix + name, tensor

    def _meta_attributes(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the meta tensors that are plain attributes, which `to_empty` passes over."""
        for prefix, module in self._model.modules.items():
            for name, value in vars(module).items():
                # The older weight_norm and spectral_norm compute `weight` at each call.
                if type(value) is torch.Tensor and value.is_meta and name != "weight":
                    yield prefix + name, value

    def _is_unwritten(self, tensor: torch.Tensor) -> bool:
        if is_lazy(tensor) or self._is_written(tensor):
            return False
        # from_pretrained and nn.Buffer leave marks, which to_empty's new tensors do not have.
        if not {"_is_hf_initialized", "_is_buffer"}.isdisjoint(vars(tensor)):
            return False
        held = local(tensor) if is_dtensor(tensor) else tensor
        return is_plain(held) and not self._is_written(held) and tensor.numel() > 0

    def _is_written(self, tensor: torch.Tensor) -> bool:
        # An inference tensor has no count.
        return not tensor.is_inference() and _torch.write_count(tensor) > self._baseline

    def _find_emptied(self) -> dict[str, torch.Tensor]:
        witnesses = {
            prefix + name: parameter
            for prefix, module in self._model.modules.items()
            if isinstance(module, _STANDARD_LAYERS)
            for name, parameter in _torch.parameter_slots(module).items()
            if parameter is not None
        }
        if witnesses and not any(map(self._is_unwritten, witnesses.values())):
            return {}
        unwritten = {name: t for name, t in self._tensors() if self._is_unwritten(t)}
        if not (_hold_garbage(unwritten) or self._is_no_copy(unwritten, witnesses)):
            return {}
        # Only a part of the model may have been emptied, so the nearest layers decide.
        votes: Counter[str] = Counter()
        for name in witnesses:
            votes.update(dict.fromkeys(_parents(name), 1 if name in unwritten else -1))
        return {
            name: tensor
            for name, tensor in unwritten.items()
            if next((votes[parent] for parent in _parents(name) if parent in votes), 1) > 0
        }

    def _is_no_copy(
        self, unwritten: Mapping[str, torch.Tensor], witnesses: Mapping[str, torch.Tensor]
    ) -> bool:
        """Tell `to_empty` from the other sources of unwritten weights without reading values.

        `deepcopy` and `torch.load` write to the buffers that they make. A later move to another
        device or dtype erases that trace, and FSDP2 and DDP never leave it.
        """
        has_buffer = any(not isinstance(t, nn.Parameter) for t in unwritten.values())
        return (
            has_buffer
            and len(witnesses) > 0
            and not self._model.has_ddp
            and all(name in unwritten and _is_as_built(t) for name, t in witnesses.items())
        )

    def _is_garbage(self, name: str, tensor: torch.Tensor) -> bool:
        if self._emptied.get(name) is tensor:
            # A load hook of the model's own may have initialized it.
            return not self._model.with_own_loader or self._is_unwritten(tensor)
        # In deterministic mode, to_empty fills with NaN, which outlasts any later conversion.
        sample = _sample(tensor)
        return sample.numel() > 1 and bool(sample.isnan().all())

    def _untied(self, loaded: Mapping[str, Any], excused: Collection[str]) -> list[str]:
        groups = defaultdict(list)
        for name, value in loaded.items():
            if name in self._emptied and value is not None and name not in excused:
                groups[tie(value)].append(name)
        return [
            " and ".join(names)
            for names in groups.values()
            if len({id(self._emptied[name]) for name in names}) > 1
        ]


def _parents(name: str) -> list[str]:
    """Return the modules that hold a tensor, the nearest first."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in reversed(range(len(parts)))]


def _is_as_built(tensor: torch.Tensor) -> bool:
    return (
        is_plain(tensor)
        and tensor.is_cpu
        and tensor.dtype is torch.get_default_dtype()
        and not tensor.is_inference()
        and tensor.untyped_storage().resizable()  # A file's mapped memory is not.
    )


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Return the first values of a floating-point tensor, and none of any other."""
    tensor = local(tensor) if is_dtensor(tensor) else tensor
    if not is_plain(tensor) or tensor.dtype not in _FLOATS or not tensor.numel():
        return torch.empty(0, device="cpu")
    values: torch.Tensor = torch.atleast_1d(tensor.detach())
    while values.ndim > 1 and values[0].numel() >= _SAMPLED_VALUES:
        values = values[0]
    rows = _SAMPLED_VALUES // values[0].numel()
    return values[:rows].cpu().flatten().double()


def _hold_garbage(tensors: Mapping[str, torch.Tensor]) -> bool:
    """Tell whether the parameters among `tensors` have values that no weights have."""
    parameters = [(name, t) for name, t in tensors.items() if isinstance(t, nn.Parameter)]
    zeros = weights = 0
    for name, parameter in parameters[:: len(parameters) // _SAMPLED_TENSORS + 1]:
        sizes = _sample(parameter).abs()
        if not ((sizes == 0) | ((sizes > 1e-35) & (sizes < 1e10))).all():
            return True
        if name.endswith("weight") and sizes.numel():
            weights += 1
            zeros += not sizes.any()
    # Fresh memory is zero. So are some real weights, such as LoRA's second matrix.
    return 2 * zeros > weights
