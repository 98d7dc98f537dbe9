"""Two small things that most training scripts want."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from tk_log._base.text import columns

if TYPE_CHECKING:
    from torch import nn

_FLAGS = dict.fromkeys(("on", "true", "yes", "1"), True)
_FLAGS |= dict.fromkeys(("off", "false", "no", "0"), False)


def bool_flag(text: str) -> bool:
    """An argparse `type` for on/off, true/false, yes/no and 1/0, in any letter case.

    Examples:
        >>> bool_flag("Off"), bool_flag("1")
        (False, True)
    """
    try:
        return _FLAGS[str(text).strip().lower()]
    except KeyError:
        message = f"{text!r} is not one of on/off, true/false, yes/no, 1/0"
        raise argparse.ArgumentTypeError(message) from None


def parameter_table(model: nn.Module) -> str:
    """Return each parameter's name, shape and size, then the totals. Tied weights count once.

    Examples:
        >>> import torch
        >>> print(parameter_table(torch.nn.Linear(100, 20)))
        name       shape       size
        weight     (20, 100)  2,000
        bias       (20,)         20
        total                 2,020
        trainable             2,020
    """
    from torch.nn.parameter import is_lazy

    rows = [["name", "shape", "size", ""]]
    total = trainable = 0
    for name, parameter in model.named_parameters():
        size = 0 if is_lazy(parameter) else parameter.numel()
        shape = "lazy" if is_lazy(parameter) else str(tuple(parameter.shape))
        total += size
        trainable += size * parameter.requires_grad
        rows.append([name, shape, f"{size:,}", "" if parameter.requires_grad else "frozen"])
    rows += [["total", "", f"{total:,}", ""], ["trainable", "", f"{trainable:,}", ""]]
    return columns(rows, right=[2])
