"""Live state as plain data and named tensors. Nothing is copied yet."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tk_ckpt._base.tree import Place, blaming, label, map_leaves
from tk_ckpt._format.values import Encoder
from tk_ckpt._state import modules, optimizers
from tk_ckpt._state.per_rank import PerRank


class Capture(NamedTuple):
    entries: dict[str, Any]  # By name: {"per_rank": bool, "value": {"data": JSON, ...}}.
    tensors: dict[str, torch.Tensor]  # The live tensors that the JSON names.


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_per_rank(value: object) -> bool:
    return isinstance(value, PerRank) or hasattr(value, "reshard_state")


def state_of(obj: Any) -> Any:
    """Return the state of a stateful object or a generator, as it is saved."""
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    return modules.state_dict(obj) if isinstance(obj, torch.nn.Module) else obj.state_dict()


def check_names(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must map names to things, as in dict(model=model), not be a "
            f"{type(state).__name__}."
        )
    for name in state:
        if not isinstance(name, str):
            raise TypeError(f"The names in state must be strings, and {name!r} is not.")


def capture(state: Mapping[str, Any]) -> Capture:
    """Describe each entry of `state`. Raises TypeError, by name, for what cannot be saved."""
    check_names(state)
    encoder = Encoder()
    entries = {name: _capture_entry(name, value, encoder) for name, value in state.items()}
    return Capture(entries, encoder.tensors)


def saved_form(value: Any) -> Any:
    """Return `value` with each object replaced by its state. The tensors are the live ones."""

    def export(_: Place, leaf: Any) -> Any:
        if isinstance(leaf, PerRank):
            return saved_form(leaf.obj)
        return state_of(leaf) if is_stateful(leaf) or isinstance(leaf, torch.Generator) else leaf

    return map_leaves(export, value)


def _capture_entry(name: str, value: Any, encoder: Encoder) -> dict[str, Any]:
    per_rank = False
    parameters = {}

    def export(place: Place, leaf: Any) -> Any:
        nonlocal per_rank
        per_rank = per_rank or is_per_rank(leaf)
        if isinstance(leaf, PerRank):
            return map_leaves(export, leaf.obj, place)
        if not is_stateful(leaf) and not isinstance(leaf, torch.Generator):
            return leaf
        with blaming(place):
            if isinstance(leaf, torch.optim.Optimizer):
                parameters[label(place)] = optimizers.describe_parameters(leaf)
            return state_of(leaf)

    saved = {"data": encoder.encode(map_leaves(export, value, (name,)), (name,))}
    if parameters:
        saved["parameters"] = parameters
    return {"per_rank": per_rank, "value": saved}
