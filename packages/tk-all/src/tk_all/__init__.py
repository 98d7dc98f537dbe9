"""The public names of the six tk packages: `import tk_all as tk`."""

# ruff: noqa: F403

import typing as _typing

from tk_ckpt import *
from tk_data import *
from tk_dist import *
from tk_log import *
from tk_optim import *
from tk_seed import *

# Type checkers follow the stars by themselves, and would take a computed list for an empty one.
if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
