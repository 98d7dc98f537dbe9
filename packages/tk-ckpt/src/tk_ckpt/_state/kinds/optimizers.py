"""Loading an optimizer, with what `Optimizer.load_state_dict` would convert or replace kept."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from tk_ckpt import _torch
from tk_ckpt._base.records import per_class
from tk_ckpt._base.tensors import dim_order
from tk_ckpt._base.tree import children
from tk_ckpt._format.columns import MANY
from tk_ckpt._format.tensor_info import Record, is_tensor


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_standard(saved: Any) -> bool:
    """Tell whether a saved state is laid out as torch's optimizers do it."""
    return (
        isinstance(saved, dict)
        and isinstance(saved.get("state"), dict)
        and isinstance(saved.get("param_groups"), list)
        and all(isinstance(group, dict) and "params" in group for group in saved["param_groups"])
    )


def saved_keys(saved: Any) -> list[Any]:
    """Return each parameter's key in `saved["state"]`."""
    return [key for group in saved["param_groups"] for key in group["params"]]


def overrides(optimizer: Optimizer, method: str) -> bool:
    return getattr(getattr(optimizer, method), "__func__", None) is not getattr(Optimizer, method)


def loads_by_replacing(optimizer: Optimizer) -> bool:
    """Tell whether loading is torch's own, which leaves the old state's tensors untouched."""
    return not overrides(optimizer, "load_state_dict") and not _torch.has_load_hooks(optimizer)


def family(obj: Any) -> dict[str, Any]:
    """Return `obj`, under "", and the optimizers that it wraps, under paths such as "base."."""
    found, queue = {"": obj}, [("", obj)]
    for path, outer in queue:
        for name, value in getattr(outer, "__dict__", {}).items():
            is_short = type(value) in (dict, list, tuple) and len(value) <= MANY
            inside = is_short and name not in _torch.OPTIMIZER_ATTRIBUTES and children(value)
            for key, item in [(None, value), *(inside or ())]:
                if isinstance(item, Optimizer) and all(item is not o for o in found.values()):
                    at = f"{path}{name}." if key is None else f"{path}{name}.{key}."
                    found[at] = item
                    queue.append((at, item))
    return found


def among(objects: Iterable[Any]) -> list[Optimizer]:
    """Return the optimizers that these objects are, or that their state dicts may cover."""
    parts = (
        p for obj in objects if not isinstance(obj, torch.nn.Module) for p in family(obj).values()
    )
    return list({id(part): part for part in parts if isinstance(part, Optimizer)}.values())


def hidden_optimizers(optimizer: Any) -> dict[str, Optimizer]:
    """Return the wrapped optimizers whose state is missing from the state dict, as with SAM."""
    if not isinstance(optimizer, Optimizer) or overrides(optimizer, "state_dict"):
        return {}
    inner = family(optimizer).items()
    return {path[:-1]: other for path, other in inner if other.state is not optimizer.state}


@per_class
def argument_names(cls: type) -> set[str]:
    """Return the names that the constructors of a class and its bases take."""
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    return {
        name
        for constructor in filter(inspect.isfunction, constructors)
        for name in inspect.signature(constructor).parameters
    }


class Containers:
    """The dicts and lists that hold the state and groups of an optimizer and those it wraps.

    torch's loading replaces them, which cuts off a wrapper or a script that refers to them.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._held = [
            (part, part.state, part.param_groups, list(part.param_groups))
            for part in family(optimizer).values()
            if isinstance(vars(part).get("state"), dict) and "param_groups" in vars(part)
        ]
        dicts = [one for _, state, _, groups in self._held for one in (state, *groups)]
        self._contents = [(one, dict(one)) for one in dicts]

    def adopt_loaded(self) -> None:
        """Move what has just been loaded into the old containers."""
        for part, state, group_list, groups in self._held:
            if len(part.param_groups) == len(groups):
                for old, new in zip(
                    [state, *groups], [part.state, *part.param_groups], strict=True
                ):
                    _refill(old, new)
                part.state, part.param_groups = state, group_list

    def roll_back(self) -> None:
        for part, state, group_list, groups in self._held:
            group_list[:] = groups
            part.state, part.param_groups = state, group_list
        for one, contents in self._contents:
            _refill(one, contents)


def _refill(old: dict[Any, Any], new: dict[Any, Any]) -> None:
    if old is not new:
        old.clear()
        old.update(new)


def load_state_dict(optimizer: Optimizer, saved: Any, then: list[Record] | None) -> None:
    """Load, and give each state the dtype, device and layout that it had beside its parameter.

    `then` describes the parameters as they were at the save.
    """
    keys, states = saved_keys(saved), dict(saved["state"])
    if not overrides(optimizer, "load_state_dict"):
        saved = saved | {"state": states | {k: _shielded(states[k]) for k in keys if k in states}}
    if loads_by_replacing(optimizer) and keys == list(range(len(keys))):
        # torch searches these lists once per tensor, which takes quadratic time. A range does not.
        saved["param_groups"] = [
            group | {"params": range(own[0], own[-1] + 1) if (own := group["params"]) else []}
            for group in saved["param_groups"]
        ]
    if len({getattr(p, "device_mesh", None) for p in parameters(optimizer)}) > 1:
        saved = _with_live_kernels(optimizer, saved)
    containers = Containers(optimizer)
    optimizer.load_state_dict(saved)
    containers.adopt_loaded()
    # A wrapper such as Lookahead hands its state to the optimizer inside.
    holder = next((part for part in family(optimizer).values() if part.state), optimizer)
    faithful = not overrides(holder, "state_dict")
    for index, (key, now) in enumerate(zip(keys, parameters(optimizer), strict=True)):
        if key in states and now in holder.state:
            was = then[index] if then else None
            holder.state[now] = _mended(holder.state[now], states[key], now, was, faithful)


def _with_live_kernels(optimizer: Optimizer, saved: Any) -> Any:
    """Keep the live `fused` and `foreach`: the saved kernels may not work across these meshes."""
    groups, states = list(saved["param_groups"]), dict(saved["state"])
    for index, (then, now) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
        groups[index] = then | {key: now[key] for key in ("fused", "foreach") if key in now}
        if then.get("fused") and not now.get("fused") and not then.get("capturable"):
            for key in then["params"]:
                if is_tensor(step := states.get(key, {}).get("step")):
                    states[key] = states[key] | {"step": step.cpu()}  # Avoids a GPU sync.
    return saved | {"param_groups": groups, "state": states}


def _survives_torch(value: Any) -> bool:
    """torch rebuilds each iterable from its items, which garbles text, arrays and named tuples."""
    plain = isinstance(value, torch.Tensor) or type(value) in (dict, list, tuple)
    return plain or not isinstance(value, Iterable)


def _shielded(value: Any) -> Any:
    """Put None in place of what torch would garble. `_mended` puts it back."""
    if type(value) is dict:
        return {key: _shielded(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_shielded, value))
    return value if _survives_torch(value) else None


def _mended(
    loaded: Any, saved: Any, now: torch.Tensor, was: Record | None, faithful: bool, key: Any = None
) -> Any:
    if isinstance(saved, str | bytes) or (loaded is None and not _survives_torch(saved)):
        return saved
    if isinstance(loaded, dict | list | tuple) and (items := children(saved)) is not None:
        mended: Any = list(loaded) if isinstance(loaded, tuple) else loaded
        for key, item in items:
            if key in (loaded if isinstance(loaded, dict) else range(len(loaded))):
                mended[key] = _mended(loaded[key], item, now, was, faithful, key)
        return tuple(mended) if type(loaded) is tuple else loaded
    if not (is_tensor(loaded) and is_tensor(saved) and loaded.shape == saved.shape):
        return loaded
    # torch casts all state but the step to the parameter's dtype and device. An optimizer with a
    # `state_dict` of its own may mean to widen what it stored, but never to lose bits.
    if was and was.dtype == now.dtype and key != "step":
        lossy = saved.is_floating_point() and saved.itemsize > loaded.itemsize
        if faithful or lossy or not saved.is_floating_point():
            loaded = saved if was.device == now.device.type else saved.to(loaded.device)
    if loaded.layout != torch.strided or now.layout != torch.strided:
        return loaded
    # Fused kernels pair elements by address, so state must follow a parameter's new layout.
    order = dim_order(now)
    relaid = was is None or was.order != order
    if relaid and loaded.shape == now.shape and dim_order(loaded) != order:
        return torch.empty_like(now, dtype=loaded.dtype, device=loaded.device).copy_(loaded)
    return loaded
