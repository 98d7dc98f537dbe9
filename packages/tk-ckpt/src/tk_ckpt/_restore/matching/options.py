"""Keeping this script's options: all in a fork, and in a resume those that it has changed."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tk_ckpt._base.tree import DICTS, SEQUENCES, Place, children, label, listing, replaced
from tk_ckpt._restore.matching import schedulers
from tk_ckpt._restore.targets import DataTarget, Load, ModuleTarget, Target
from tk_ckpt._state import baseline
from tk_ckpt._state.kinds import optimizers
from tk_ckpt._state.kinds.options import flat

Notes = Callable[[Place], dict[str, Any]]

_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")  # What schedulers keep in a group.
_MOMENTA = ("momentum", "betas", "base_momentum", "max_momentum")  # Cyclic ones set these.
# Set by torch's optimizers and schedulers, or by convention, whatever a constructor takes.
_OPTIONS = frozenset(
    {
        *(*_RATES, *_MOMENTA, "eps", "weight_decay", "dampening", "nesterov", "amsgrad"),
        *("maximize", "foreach", "fused", "capturable", "differentiable", "lr_scale"),
        *("layer_scale", "optimizer", "param_names", "decoupled_weight_decay"),
    }
)


def for_fork(loads: list[Load], note: Notes) -> list[Load]:
    result = []
    for target, saved in loads:
        if not isinstance(target, ModuleTarget | DataTarget):
            saved = _with_own_options(target, saved)
            target = schedulers.for_scheduler(target, saved, note(target.place))
        result.append((target, saved))
    schedulers.join([target for target, _ in result])
    return result


def _with_own_options(target: Target, saved: Any) -> Any:
    """Put the script's options into each optimizer's state dict that `saved` holds."""
    family = optimizers.among([target.obj])
    arguments = {name for one in family for name in optimizers.argument_names(type(one))}
    defaults = {name for one in family for name in getattr(one, "defaults", ())}

    def is_progress(key: Any, live: dict[str, Any]) -> bool:
        """Some optimizers count in their groups: Lookahead its steps, Prodigy its `d` and `k`."""
        if key == "params":
            return True
        # Lookahead's argument `k` is its option `lookahead_k`.
        if key in _OPTIONS or key in arguments or str(key).rpartition("_")[2] in arguments:
            return False
        return key not in live or key in defaults or str(key).endswith(("step", "steps"))

    def merged(saved: Any, live: Any) -> Any:
        if optimizers.is_standard(saved) and optimizers.is_standard(live):
            if len(saved["param_groups"]) != len(live["param_groups"]):
                return saved  # Its own loading reports that.
            pairs = zip(saved["param_groups"], live["param_groups"], strict=True)
            groups = [
                new | {k: v for k, v in old.items() if is_progress(k, new)} for old, new in pairs
            ]
            return replaced(saved, {"param_groups": groups})
        if type(saved) not in DICTS | SEQUENCES:
            return saved
        known = dict(children(live) or ())
        shared = ((key, item) for key, item in children(saved) or () if key in known)
        return replaced(saved, {key: merged(item, known[key]) for key, item in shared})

    if isinstance(target.obj, Optimizer) and "param_groups" not in schedulers.keys_in(saved):
        target.warnings.append(
            f"'{label(target.place)}' has a state dict of its own kind, so the fork takes all "
            "of it from the source. Set any option that should differ after fork()."
        )
    return merged(saved, target.current) if family else saved


def for_resume(loads: list[Load], note: Notes) -> list[Load]:
    """Apply the options that differ from those with which the saved run's script began."""
    edits = {target: _edits(target, note(target.place)) for target, _ in loads}
    if not any(map(any, edits.values())):
        return loads
    told = "; ".join(_in_words(target, edit) for target, edit in edits.items() if any(edit))

    def refusal(why: str) -> ValueError:
        return ValueError(
            f"The script has changed {told} since the checkpoint, and the value for this step "
            f"cannot be worked out, as {why}. To resume, change that back; you may set the "
            "optimizer's options after restore(). Or call fork(checkpoint) in a new folder."
        )

    # A scheduler is stepped from its start again if its curve, or the rate under it, has changed.
    drivers = [t for t, _ in loads if isinstance(t.obj, LRScheduler | ReduceLROnPlateau)]
    moved = {
        id(one)
        for target, groups in edits.items()
        if any(groups if target in drivers else map(_scheduled, groups, _groups(target.current)))
        for one in optimizers.among([target.obj])
    }
    replayed = [target for target in drivers if id(target.obj.optimizer) in moved]
    driven = {id(target.obj.optimizer) for target in replayed}
    result, stepped = [], []
    for target, saved in loads:
        if target in replayed:
            stepped.append(target := schedulers.for_scheduler(target, saved, note(target.place)))
        elif isinstance(target.obj, Optimizer) and optimizers.is_standard(saved):
            is_driven = any(id(one) in driven for one in optimizers.among([target.obj]))
            saved = _with_edits(target, saved, edits[target], is_driven, refusal)
        result.append((target, saved))
    schedulers.join(stepped)
    if doubtful := [label(target.place) for target in stepped if target.warnings]:
        raise refusal(f"the steps of '{doubtful[0]}' cannot be repeated")
    result[0][0].warnings.append(f"The script has changed {told}, and the run goes on with that.")
    return result


def _in_words(target: Target, edits: list[dict[str, tuple[Any, Any]]]) -> str:
    texts = (f"{key} from {old} to {new}" for one in edits for key, (old, new) in one.items())
    return f"{listing(dict.fromkeys(texts))} in '{label(target.place)}'"


def _groups(state: Any) -> list[dict[str, Any]]:
    return state["param_groups"] if optimizers.is_standard(state) else []


def _scheduled(keys: Any, group: dict[str, Any]) -> list[str]:
    """Return those of the keys that a scheduler of this group would set."""
    return [key for key in keys if key in _RATES or (key in _MOMENTA and "max_momentum" in group)]


def _edits(target: Target, note: dict[str, Any]) -> list[dict[str, tuple[Any, Any]]]:
    """Return the old and the new value of each changed option, for each group or the scheduler."""
    facts = baseline.facts(target.obj)
    pairs = [(note.get("settings", {}), facts.get("settings", {}))]
    if facts.get("unused"):  # An optimizer that has stepped does not show how it was built.
        pairs = list(zip(note.get("options", ()), facts["options"], strict=False))
    # Another version of torch may have other keys.
    return [{k: (v, now[k]) for k, v in then.items() if now.get(k, v) != v} for then, now in pairs]


def _with_edits(
    target: Target,
    saved: Any,
    edits: list[Any],
    is_driven: bool,
    refusal: Callable[[str], Exception],
) -> Any:
    groups, live = list(saved["param_groups"]), _groups(target.current)
    if is_driven and len(groups) != len(live):
        raise refusal("groups were added in mid-run")
    for index, (group, now) in enumerate(zip(groups, live, strict=False)):
        own, current = _scheduled(now, now) if is_driven else [], flat(group)
        for key, (old, new) in (edits[index] if index < len(edits) else {}).items():
            if key not in own and key in _RATES and "initial_lr" in group:
                raise refusal("its scheduler is no LRScheduler in state")
            if key not in own and current.get(key, old) not in (old, new):
                raise refusal(f"the run has set {key} to {current[key]} since its start")
            own.append(key)
        groups[index] = group | {key: now[key] for key in own if key in now}
    return saved | {"param_groups": groups}
