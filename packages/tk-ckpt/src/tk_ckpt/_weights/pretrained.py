"""transformers' models, which `save_pretrained` writes under other names and in other pieces.

transformers 5 keeps the rules for that, and `from_pretrained` applies them. So does this module.
"""

import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tk_ckpt._base.tensors import Box
from tk_ckpt._base.text import some
from tk_ckpt._common.wrappers import children, original_class
from tk_ckpt._weights.copying import Unread, from_numpy, read, shape_of
from tk_ckpt._weights.model import ModelIndex


def convert(state: dict[str, Any], model: ModelIndex) -> dict[str, Any]:
    """Return `state` under the model's own names, if transformers' rules make more of it fit."""

    def fitting(values: dict[str, Any]) -> int:
        return sum(shape_of(v) == shape_of(model.tensor(k)) for k, v in values.items())

    models = _transformers(model)
    for prefix, module in models.items():
        is_outermost = next(filter(prefix.startswith, models)) == prefix
        if is_outermost and fitting(state) < len(state):
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            names = {k.removeprefix(prefix): k for k in model.slots if k.startswith(prefix)}
            converted = {k: v for k, v in state.items() if not k.startswith(prefix)}
            converted |= {prefix + k: v for k, v in _converted(own, _unwrapped(module), names)}
            state = max(state, converted, key=fitting)
    return state


def never_saved(model: ModelIndex) -> set[str]:
    """Return the names that `save_pretrained` leaves out, since the model computes them."""
    found = _transformers(model).items()
    return {prefix + key for prefix, one in found for key in one._keys_to_ignore_on_save or ()}


def wrong_buffers(model: ModelIndex) -> Iterator[str]:
    """Yield the rotary frequencies, which no file has, that differ from transformers' own."""
    models = _transformers(model)
    for name, slot in model.all_slots.items() if models else ():
        # Dynamic scaling changes `inv_freq`, and leaves this copy of it.
        if name.endswith("original_inv_freq") and not slot.is_saved and not slot.tensor.is_meta:
            fresh = _unwrapped(slot.owner)
            fresh._buffers = {key: b.clone() for key, b in slot.owner.named_buffers(recurse=False)}
            for prefix in [*filter(name.startswith, models)][-1:]:
                if not list(fresh.parameters()):
                    models[prefix]._init_weights(fresh)
            if not torch.allclose(slot.tensor, getattr(fresh, slot.key), rtol=0.01, atol=1e-6):
                yield from (name.replace("original_inv_freq", "inv_freq"), name)


def _transformers(model: ModelIndex) -> dict[str, Any]:
    """Return the submodules that are models of transformers 5, by prefix. Parents come first."""
    if "transformers.core_model_loading" not in sys.modules:
        return {}
    kind = sys.modules["transformers"].PreTrainedModel
    return {prefix: module for prefix, module in model.modules.items() if isinstance(module, kind)}


def _unwrapped(module: nn.Module) -> Any:
    """Return a shallow copy without wrappers, as transformers goes by names and classes."""
    result = object.__new__(original_class(module))
    vars(result).update(vars(module))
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
        if name not in names or name in taken or shape_of(state[key]) is None:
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
            results = run(lambda part: torch.empty(part.shape, dtype=part.dtype, device="meta"))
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
