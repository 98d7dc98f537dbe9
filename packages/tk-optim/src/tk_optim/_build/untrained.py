"""Refusing to train while a parameter gets gradients that no optimizer applies."""

from torch import Tensor, nn
from torch.optim import Optimizer

from tk_optim import _steps, _torch
from tk_optim._modules import named_parameters
from tk_optim._tensors import fingerprint

_PATIENCE = 2  # Steps in which another optimizer may show itself, by stepping.
_WALK_EVERY = 100  # Steps between searches of the model for new parameters.


def guard_untrained(optimizer: Optimizer, model: nn.Module) -> None:
    """Make `step` raise if the model has such a parameter: unfrozen, replaced or added since."""
    _steps.listen()
    _steps.known_optimizers.add(optimizer)
    optimizer.register_step_pre_hook(_Guard(model, optimizer).check)


class _Guard:
    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model = model
        self._trained = set(_steps.parameters_of(optimizer))
        self._others: dict[Tensor, str] = {}
        self._step = self._waited = 0
        self._before: dict[Tensor, str] = {}  # The suspects when they were first seen.

    @_torch.never_compiled
    def check(self, *_: object) -> None:
        if self._step % _WALK_EVERY == 0:
            named = named_parameters(self._model).items()
            self._others = {p: name for name, p in named if p not in self._trained}
        self._step += 1
        if self._untrained():
            self._trained.update(*map(_steps.parameters_of, _steps.known_optimizers))
        untrained = self._untrained()
        suspects = [parameter for parameter in untrained if parameter in self._before]
        if not suspects:
            self._before, self._waited = {p: fingerprint([p]) for p in untrained}, 0
            return
        # After an overflow, a gradient scaler skips the other optimizer's step.
        self._waited += all(_torch.local(p.grad).sum().isfinite() for p in suspects)
        if any(fingerprint([parameter]) != self._before[parameter] for parameter in suspects):
            self._trained.update(suspects)  # The script updates them itself.
        elif self._waited >= _PATIENCE:
            more = f" (and {len(suspects) - 1} more)" * (len(suspects) > 1)
            raise RuntimeError(
                f"{self._others[suspects[0]]!r}{more} gets gradients but does not learn: it was "
                "frozen or absent when build_optimizer was called, and no optimizer has updated it "
                f"in {self._waited} steps. Build the optimizer before freezing anything, or call "
                "add_param_group. If a second optimizer steps it later, build that one with "
                "build_optimizer too. If it should not learn, call requires_grad_(False) on it."
            )

    def _untrained(self) -> list[Tensor]:
        learning = (p for p in self._others if p.requires_grad and p.grad is not None)
        return [parameter for parameter in learning if parameter not in self._trained]
