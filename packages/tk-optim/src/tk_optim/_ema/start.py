"""Starting an average from weights that the model got after the EMA was made."""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from tk_optim import _steps
from tk_optim._common.wrappers import reshard
from tk_optim._tensors import are_equal, fingerprint


class Start:
    """Has an EMA catch up at the model's first optimizer step, unless training is under way.

    Weights that the script has put in the average must stay. A gradient scaler may skip the first
    steps, so updates can come earlier; but if the model has changed since the first of them, the
    script trains it without an optimizer.
    """

    def __init__(self, ema: Any, model: nn.Module) -> None:
        self._ema, self._model = weakref.proxy(ema), model
        self._watched: nn.Module = ema.module
        self._before, self._since = _fingerprint(self._watched), list[Tensor]()
        _steps.listeners.add(self)
        _steps.listen()

    def before_step(self, optimizer: Optimizer) -> None:
        if not set(self._model.parameters()).isdisjoint(_steps.parameters_of(optimizer)):
            self._catch_up()
            self._ema._start = None

    def before_update(self) -> None:
        if self._watched is not self._model:
            self._since, self._watched = _fingerprint(self._watched), self._model
            self._before += _fingerprint(self._model)

    def before_save(self) -> None:
        if self._watched is not self._model:  # A run that resumes from here would not catch up.
            self._catch_up()

    def _catch_up(self) -> None:
        if are_equal(self._before, self._since + _fingerprint(self._watched)):
            self._ema._restart_if_weights_differ()
            self._before, self._since = _fingerprint(self._watched), []


def _fingerprint(model: nn.Module) -> list[Tensor]:
    reshard(model.modules())
    return fingerprint(model.parameters())
