"""transformers' models, which `save_pretrained` writes under other names and in other pieces.

transformers 5 keeps the rules for that, and `from_pretrained` applies them. So does this module.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from tk_ckpt import _torch
from tk_ckpt._base.tensors import Box, is_real
from tk_ckpt._base.text import some
from tk_ckpt._common.wrappers import children, original_class, own_slots
from tk_ckpt._weights.copying import Unread, from_numpy, read, tie
from tk_ckpt._weights.model import ModelIndex


def convert(state: dict[str, Any], model: ModelIndex) -> tuple[dict[str, Any], set[str]]:
    """Return `state` under the model's own names, if transformers' rules make more of it fit.

    Also returns the names that `save_pretrained` leaves out.
    """

    def fitting(values: dict[str, Any]) -> int:
        return sum(_shape(v) == _shape(model.tensor(k)) for k, v in values.items())

    models = _transformers(model)
    for prefix, module in models.items():
        is_outermost = next(filter(prefix.startswith, models)) == prefix
        if is_outermost and fitting(state) < len(state):
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            names = {k.removeprefix(prefix): k for k in model.slots if k.startswith(prefix)}
            converted = {k: v for k, v in state.items() if not k.startswith(prefix)}
            converted |= {prefix + k: v for k, v in _converted(own, _unwrapped(module), names)}
            state = max(state, converted, key=fitting)
    return state, {
        p + key for p, one in models.items() for key in one._keys_to_ignore_on_save or ()
    }


def compute_buffers(model: ModelIndex, settled: Collection[str]) -> list[str]:
    """Fill in the buffers that no file has, as `from_pretrained` does, if they lack their values.

    Returns a notice if that has replaced other values.
    """
    models, replaced = _transformers(model), []
    for prefix, module in model.modules.items() if models else ():
        own = {s.key: s.tensor for s in own_slots(module) if not s.is_saved and is_real(s.tensor)}
        owners = [one for start, one in models.items() if prefix.startswith(start)]
        if not (own and owners) or any(prefix + key in settled for key in own):
            continue
        # Only what comes out the same from two starts is computed, and not kept or drawn.
        first, second = (_initialized(owners[-1], module, own, fill) for fill in (0, 1))
        values = {key: value for key, value in first.items() if torch.equal(value, second[key])}
        # Dynamic scaling changes `inv_freq`, and leaves `original_inv_freq` as it was.
        if all(_is_close(own[k], v) for k, v in values.items() if f"original_{k}" not in own):
            continue
        for key, value in values.items():
            replaced += [] if own[key].is_meta else [prefix + key]
            setattr(module, key, value if own[key].is_meta else value.to(own[key].device))
    notice = f"Set to what their class computes, as needed after to_empty(): {some(replaced)}."
    return [f"{notice} List them in `ignore` to keep your own values."] if replaced else []


def describe_untied(model: ModelIndex, ignored: Collection[str]) -> list[str]:
    """Name the weights that the model's config ties, and that are separate."""
    untied = {
        prefix + name
        for prefix, one in _transformers(model).items()
        for name, other in getattr(one, "all_tied_weights_keys", {}).items()
        if tie(model.tensor(prefix + name)) != tie(model.tensor(prefix + other))
    }.difference(ignored)
    notice = f"Not tied as the config says, as after to_empty(): {some(sorted(untied))}."
    return [f"{notice} Call model.tie_weights()."] if untied else []


def _initialized(owner: Any, module: nn.Module, own: dict[str, Any], fill: int) -> dict[str, Any]:
    """Return what `owner` makes of these buffers of `module`, in a copy that has no weights."""
    fresh = _unwrapped(module)
    for part in fresh.modules():
        for slots in _torch.parameter_slots(part), _torch.buffer_slots(part):
            slots |= {key: _on_meta(value) for key, value in slots.items() if value is not None}
    buffers = _torch.buffer_slots(fresh)
    buffers |= {k: torch.full(v.shape, fill, dtype=v.dtype, device="cpu") for k, v in own.items()}
    # It can fail on a module that the script has resized or replaced, which then stays as it is.
    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
        owner._init_weights(fresh)
    return {key: buffers[key] for key in own}


def _is_close(buffer: torch.Tensor, computed: torch.Tensor) -> bool:
    tolerance = 0.01 * buffer.is_floating_point()  # It may have been in half precision.
    if buffer.is_meta or buffer.shape != computed.shape:  # Some caches grow with their input.
        return not buffer.is_meta
    return torch.allclose(buffer.cpu().to(computed.dtype), computed, tolerance, 1e-6)


def _on_meta(value: Any) -> torch.Tensor:
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def _shape(value: Any) -> Any:
    return None if nn.parameter.is_lazy(value) else getattr(value, "shape", None)


def _transformers(model: ModelIndex) -> dict[str, Any]:
    """Return the submodules that are models of transformers 5, by prefix. Parents come first."""
    if "transformers.core_model_loading" not in sys.modules:
        return {}
    kind = sys.modules["transformers"].PreTrainedModel
    return {prefix: module for prefix, module in model.modules.items() if isinstance(module, kind)}


def _unwrapped(module: nn.Module) -> Any:
    """Return a shallow copy without wrappers, as transformers goes by names and classes."""
    result, fields = object.__new__(original_class(module)), vars(module).items()
    vars(result).update({k: v.copy() if isinstance(v, dict) else v for k, v in fields})
    result._modules = {name: _unwrapped(child) for name, child in children(module).items()}
    return result


def _converted(
    state: dict[str, Any], model: Any, names: dict[str, str]
) -> Iterator[tuple[str, Any]]:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    inputs: dict[str, list[tuple[str, str, Any]]] = {}
    taken, base = set(), model.base_model_prefix
    for key in sorted(state, key=loading.dot_natural_key):  # Experts are stacked in this order.
        name, pattern = loading.rename_source_key(key, renamings, converters, base, names)
        if name not in names or name in taken or _shape(state[key]) is None:
            name, pattern = key, None
        if pattern is None:
            taken.add(name)
            yield name, state[key]
        else:
            inputs.setdefault(name, []).append((key, pattern, from_numpy(state[key])))
    for name, parts in inputs.items():
        run = functools.partial(_run, by_pattern[parts[0][1]], name, parts, model)
        try:
            # On the meta device this gives the shapes. The values are made when they are copied.
            results = run(_on_meta)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(
                f"transformers cannot make {name} of {some([key for key, _, _ in parts])}: "
                f"{error!s:.200}. Build the model from their config, or leave them out with `drop`."
            ) from error
        for key, result in results.items():
            yield key, Unread(result.shape, result.dtype, functools.partial(_fetch, run, key))


def _run(rule: Any, name: str, parts: list[Any], model: Any, load: Any) -> dict[str, Any]:
    converter = copy.deepcopy(rule)
    for key, pattern, value in parts:
        converter.add_tensor(name, key, pattern, load(value))
    results = converter.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def _fetch(run: Any, key: str, box: Box) -> Any:
    whole = run(read)[key]
    return whole[box.within(Box.whole(whole.shape))]
