"""Refusing to train while a parameter gets gradients and no optimizer holds it."""

from torch import Tensor, nn

from tk_optim import _steps, _torch
from tk_optim._modules import named_parameters
from tk_optim._tensors import fingerprint

_PATIENCE = 2  # Steps in which the script may show that it updates the parameter by hand.
_WALK_EVERY = 100  # Steps between searches of the model for new parameters.


class UntrainedGuard:
    """A step hook that looks for such a parameter: one unfrozen, replaced or added since."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._step = model, 0
        self._trained: set[Tensor] = set()
        self._others: dict[Tensor, str] = {}  # The rest of the model, with their names.
        self._seen: dict[Tensor, list[str]] = {}  # Their fingerprints at steps with a gradient.

    @_torch.never_compiled
    def check(self, *_: object) -> None:
        if self._step % _WALK_EVERY == 0:
            named = named_parameters(self._model).items()
            self._others = {p: name for name, p in named if p not in self._trained}
        self._step += 1
        if self._untrained():
            self._trained.update(*map(_steps.parameters_of, _steps.known_optimizers))
        untrained = self._untrained()
        if not all(_torch.local(p.grad).sum().isfinite() for p in untrained):
            return  # The script may skip its own update.
        self._seen = {p: [*self._seen.get(p, []), fingerprint([p])] for p in untrained}
        if any(seen[0] != seen[-1] for seen in self._seen.values()):
            self._trained.update(untrained)
        elif stuck := [p for p in untrained if len(self._seen[p]) > _PATIENCE]:
            raise RuntimeError(
                f"{self._others[stuck[0]]!r} (of {len(stuck)} such) gets gradients but does not "
                "learn: it was frozen or absent when build_optimizer was called. Build the "
                "optimizer before freezing anything, call add_param_group, or give it an optimizer "
                "of its own, made after this one. If it should not learn yet, call "
                "requires_grad_(False) on it."
            )

    def _untrained(self) -> list[Tensor]:
        learning = (p for p in self._others if p.requires_grad and p.grad is not None)
        return [parameter for parameter in learning if parameter not in self._trained]
