"""Arguments of `restore` that would break a later resume, and what to say of them."""

from collections.abc import Mapping
from typing import Any

from tk_ckpt._restore.search import Request, Restored


def hazards(request: Request, restored: Restored | None, state: Mapping[str, Any]) -> list[str]:
    """Return what is wrong with a `restore` in a script that trains on. One that reads is fine."""
    found = []
    if skipped := [name for name in request.skip if name in state]:
        found.append(
            f"restore(skip={skipped!r}) also skips that in this run's own checkpoints, so a run "
            "that is killed and resumed ends differently. To leave entries out only at the start, "
            f"use fork(source, skip={skipped!r}) with a new folder."
        )
    if request.step is not None and restored is not None and restored.later:
        found.append(
            f"restore(step={request.step}) goes back past step {restored.later[-1]}, and will go "
            "back again at every restart, which loses the work done since. Go back once with "
            f"`tk-ckpt rollback {request.store.path} {request.step}`, and call restore() without a "
            "step."
        )
    return found
