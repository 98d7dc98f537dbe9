"""Fixes that several messages suggest."""

UNFREEZING = (
    "To resume, give it the saved groups before restore() or fork(). A script that unfreezes "
    "layers can build the optimizer with all of them, and then only call requires_grad_()."
)


def without(*names: str) -> str:
    """Say how to leave entries out. `restore(skip=...)` would skip them at every later resume."""
    return f"To let that start afresh, call fork(checkpoint, skip={[*names]!r}) in a new folder."
