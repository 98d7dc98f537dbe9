"""Starting an average from weights that the model got after the EMA was made."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tk_optim import _steps, _torch
from tk_optim._common.wrappers import is_fsdp, reshard
from tk_optim._tensors import fingerprint


class Start:
    """Has an EMA catch up with the model until training begins. The EMA then drops this object.

    The first gradient shows that moment even if a gradient scaler skips the step, or there is no
    optimizer. For parameters that are sharded, or replaced by a load, the first step shows it.
    It also catches up before a forward pass, which moves the model's buffers or uses the average.
    """

    def __init__(self, ema: Any, model: nn.Module) -> None:
        self._ema: Any = weakref.proxy(ema)
        self._model, self._roots = model, (model, ema.module)
        self._average, self._versions = self._fingerprint(), _torch.versions(model)
        _steps.listeners.add(self)
        _steps.listen()
        reference = weakref.ref(self)

        def on_gradient(_: Tensor) -> None:
            if (start := reference()) and remove_hooks():
                start.catch_up()

        hooks = []
        if not any(map(is_fsdp, model.modules())):  # FSDP2 cannot reshard in the middle of a pass.
            trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
            eager = (root for root in self._roots if not isinstance(root, torch.jit.ScriptModule))
            hooks += [each.register_post_accumulate_grad_hook(on_gradient) for each in trained]
            hooks += [root.register_forward_pre_hook(_before_forward) for root in eager]
        remove_hooks = weakref.finalize(self, lambda: [hook.remove() for hook in hooks])

    def before_step(self, optimizer: Optimizer) -> None:
        if not set(self._model.parameters()).isdisjoint(_steps.parameters_of(optimizer)):
            self.catch_up()
            self._ema._start = None

    def catch_up(self) -> None:
        if self._average == self._fingerprint():  # What the script loads into it stays.
            self._ema._restart_if_weights_differ()
            self._average = self._fingerprint()
        self._versions = _torch.versions(self._model)

    def _fingerprint(self) -> str:
        reshard(self._ema.module.modules())
        return fingerprint(self._ema.module.parameters())


def _before_forward(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    # Not a closure, which would keep the model from being pickled.
    if not torch.compiler.is_compiling():
        for start in list(_steps.listeners):
            if module in start._roots and start._versions != _torch.versions(start._model):
                start.catch_up()
