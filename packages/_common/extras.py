"""Optional dependencies, which are imported where they are used."""

import importlib
from typing import Any

from . import PACKAGE


def require(module: str, extra: str, purpose: str, distribution: str = "") -> Any:
    """Import a module, or say what to install: `distribution`, if its name is not the module's."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs `pip install {distribution or module.partition('.')[0]}`, or "
            f"{PACKAGE}'s extra `{extra}`.",
            name=error.name,
        ) from error
