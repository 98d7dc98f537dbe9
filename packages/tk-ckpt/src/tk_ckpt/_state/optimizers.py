"""Optimizers: what `Optimizer.load_state_dict` does not check, and what it does not keep."""

from typing import Any

import torch
from torch.optim import Optimizer

from tk_ckpt import _torch
from tk_ckpt._base.tensors import describe, dim_order
from tk_ckpt._base.tree import Place, children, label
from tk_ckpt._format.tensor_info import Record, is_tensor

# A torch.save file does not describe the parameters, but these states have their shapes.
_ELEMENTWISE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "ax", "prev")


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def describe_parameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [describe(parameter) for parameter in parameters(optimizer)]


def is_standard(saved: Any) -> bool:
    """Tell whether a saved state is laid out as torch's optimizers do it."""
    return (
        isinstance(saved, dict)
        and isinstance(saved.get("state"), dict)
        and isinstance(saved.get("param_groups"), list)
        and all(isinstance(group, dict) and "params" in group for group in saved["param_groups"])
    )


def loads_by_replacing(optimizer: Optimizer) -> bool:
    """Tell whether loading is torch's own, which leaves the old state's tensors untouched."""
    return getattr(
        optimizer.load_state_dict, "__func__", None
    ) is Optimizer.load_state_dict and not _torch.has_load_hooks(optimizer)


def saved_keys(saved: Any) -> list[Any]:
    """Return each parameter's key in `saved["state"]`."""
    return [key for group in saved["param_groups"] for key in group["params"]]


def check_fit(place: Place, optimizer: Optimizer, saved: Any, then: list[Record] | None) -> None:
    """Compare with the parameters as they were `then`, as a fresh optimizer has no state yet."""
    problem = f"The optimizer '{label(place)}' does not fit the checkpoint"
    advice = f"Build the same optimizer, or restore with skip=[{place[0]!r}]."
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != saved_sizes or (then is not None and len(then) != sum(sizes)):
        raise ValueError(
            f"{problem}: its groups have {sizes} parameters, the saved ones {saved_sizes}. {advice}"
        )
    for index, (key, now) in enumerate(zip(saved_keys(saved), parameters(optimizer), strict=True)):
        if then is None:
            states = [saved["state"].get(key, {}).get(name) for name in _ELEMENTWISE]
            shapes = [state.shape for state in states if is_tensor(state) and state.shape]
        else:
            shapes = [then[index].shape]
        for shape in shapes:
            if not torch.nn.parameter.is_lazy(now) and shape != now.shape:
                raise ValueError(
                    f"{problem}: parameter {index} has shape {tuple(now.shape)} but was saved as "
                    f"{tuple(shape)}. {advice}"
                )


def load_state_dict(optimizer: Optimizer, saved: Any, then: list[Record] | None) -> None:
    """Load, and give each state the dtype, device and layout that it had beside its parameter."""
    keys, states = saved_keys(saved), dict(saved["state"])
    if loads_by_replacing(optimizer) and keys == list(range(len(keys))):
        # torch searches these lists once per tensor, which takes quadratic time. A range does not.
        for group in saved["param_groups"]:
            if group["params"]:
                group["params"] = range(group["params"][0], group["params"][-1] + 1)
    optimizer.load_state_dict(saved)
    faithful = type(optimizer).state_dict is Optimizer.state_dict
    for index, (key, now) in enumerate(zip(keys, parameters(optimizer), strict=True)):
        if key in states and now in optimizer.state:
            was = then[index] if then else None
            optimizer.state[now] = _mended(optimizer.state[now], states[key], now, was, faithful)


def _mended(loaded: Any, saved: Any, now: torch.Tensor, was: Record | None, faithful: bool) -> Any:
    if isinstance(saved, str | bytes):  # torch takes these for sequences, and garbles them.
        return saved
    if isinstance(loaded, dict | list | tuple) and (items := children(saved)) is not None:
        mended: Any = list(loaded) if isinstance(loaded, tuple) else loaded
        for key, item in items:
            if key in (loaded if isinstance(loaded, dict) else range(len(loaded))):
                mended[key] = _mended(loaded[key], item, now, was, faithful)
        return tuple(mended) if isinstance(loaded, tuple) else mended
    if not (is_tensor(loaded) and is_tensor(saved) and loaded.shape == saved.shape):
        return loaded
    # torch casts all state to the parameter's dtype and device. An optimizer with a `state_dict`
    # of its own may mean to widen what it stored, but never to lose bits.
    if was and was.dtype == now.dtype:
        lossy = saved.is_floating_point() and saved.itemsize > loaded.itemsize
        if faithful or lossy or not saved.is_floating_point():
            loaded = saved if was.device == now.device.type else saved.to(loaded.device)
    # Fused kernels pair elements by address, so state must follow a parameter's new layout.
    order = dim_order(now)
    relaid = was is None or was.order != order
    if relaid and loaded.shape == now.shape and dim_order(loaded) != order:
        return torch.empty_like(now, dtype=loaded.dtype, device=loaded.device).copy_(loaded)
    return loaded
