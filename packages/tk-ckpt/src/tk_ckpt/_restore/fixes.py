"""Fixes that several messages suggest."""

UNFREEZING = (
    "To resume, give it the saved groups before restore() or fork(). A script that unfreezes "
    "layers can build the optimizer with all of them, and then only call requires_grad_()."
)


def without(*names: str) -> str:
    """Say how to leave entries out. `restore(skip=...)` would skip them at every later resume."""
    return (
        f"To go on without the saved {'ones' if len(names) > 1 else 'one'}, call "
        f"fork(checkpoint, skip={list(names)!r}) in a new folder."
    )


def with_new(*names: str) -> str:
    return (
        "If that is new, start a new run from this checkpoint: call "
        f"fork(checkpoint, skip={list(names)!r}) in a new folder."
    )
