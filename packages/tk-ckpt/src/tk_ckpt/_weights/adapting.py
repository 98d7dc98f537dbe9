"""The `adapt` option: the user's functions that change tensors on their way in."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from tk_ckpt._base.tensors import is_dtensor
from tk_ckpt._base.text import some
from tk_ckpt._weights import copying
from tk_ckpt._weights.model import ModelIndex
from tk_ckpt._weights.names import Parts, is_under, parse_prefix

Adapt = Callable[[torch.Tensor], torch.Tensor]


def parse_adapt(adapt: Mapping[str, Adapt] | None) -> dict[Parts, Adapt]:
    if adapt and not (isinstance(adapt, Mapping) and all(map(callable, adapt.values()))):
        raise TypeError(f"`adapt` takes a mapping from names to functions, not {adapt!r:.200}.")
    return {parse_prefix(name, "adapt"): function for name, function in (adapt or {}).items()}


def apply_adapt(state: dict[str, Any], functions: dict[Parts, Adapt], model: ModelIndex) -> None:
    """Replace the values in `state` that a function is given for."""

    def target(name: str) -> Hashable:
        return copying.tie(model.tensor(name)) if name in model.slots else name

    # By the model's tensor, so that all names of a tied weight get one result.
    chosen: dict[Hashable, tuple[str, Adapt]] = {}
    for prefix in sorted(functions, key=len):  # So the longest prefix wins.
        names = [name for name in state if is_under(name, [prefix], model.names)]
        if not names:
            raise ValueError(
                f"`adapt` names {'.'.join(prefix)!r}, which matches no key of the source after "
                f"`drop` and `rename`. The keys are: {some(list(state), 10)}."
            )
        chosen |= {target(name): (name, functions[prefix]) for name in names}
    results = {key: _call(function, name, state[name]) for key, (name, function) in chosen.items()}
    if results:
        state.update({name: results[target(name)] for name in state if target(name) in results})


def _call(function: Adapt, name: str, value: Any) -> torch.Tensor:
    value = copying.from_numpy(copying.read(value))
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"`adapt` matches {name!r}, which is not a tensor in the source.")
    whole = value.full_tensor() if is_dtensor(value) else value  # type: ignore[attr-defined]
    try:
        # A copy, so that the function may write to it.
        result = function(whole.detach().to("cpu", copy=True))
    except Exception as error:
        error.add_note(f"Raised while adapting {name!r}, of shape {tuple(value.shape)}.")
        raise
    if not isinstance(result, torch.Tensor):
        raise TypeError(f"The `adapt` function for {name!r} returned {result!r:.80}, not a tensor.")
    return result
