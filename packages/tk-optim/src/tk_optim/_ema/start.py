"""Starting an average from weights that the model got after the EMA was made."""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from tk_optim import _steps
from tk_optim._common.wrappers import reshard
from tk_optim._tensors import fingerprint, mesh_of


class Start:
    """Has an EMA catch up with the model until training begins. The EMA then drops this object.

    The first gradient shows that moment even if a gradient scaler skips the step, or there is no
    optimizer. For parameters that are sharded, or replaced by a load, the first step shows it.
    """

    def __init__(self, ema: Any, model: nn.Module) -> None:
        self._ema, self._model = weakref.proxy(ema), model
        self._average = self._fingerprint()
        _steps.listeners.add(self)
        _steps.listen()
        reference = weakref.ref(self)

        def on_gradient(_: Tensor) -> None:
            if (start := reference()) and remove_hooks():
                start.catch_up()

        # FSDP2 cannot reshard in the middle of a backward pass.
        is_sharded = any(mesh_of(parameter) is not None for parameter in model.parameters())
        trained = [] if is_sharded else [p for p in model.parameters() if p.requires_grad]
        hooks = [parameter.register_post_accumulate_grad_hook(on_gradient) for parameter in trained]
        remove_hooks = weakref.finalize(self, lambda: [hook.remove() for hook in hooks])

    def before_step(self, optimizer: Optimizer) -> None:
        if not set(self._model.parameters()).isdisjoint(_steps.parameters_of(optimizer)):
            self.catch_up()
            self._ema._start = None

    def catch_up(self) -> None:
        if self._average == self._fingerprint():  # What the script loads into it stays.
            self._ema._restart_if_weights_differ()
            self._average = self._fingerprint()

    def _fingerprint(self) -> str:
        reshard(self._ema.module.modules())
        return fingerprint(self._ema.module.parameters())
