"""Names from a file, made safe and short for a message."""

from collections.abc import Sequence

from tk_ckpt._base.tree import listing
from tk_ckpt._common.text import shortened


def some(names: Sequence[str], most: int = 4) -> str:
    """Return the first few of `names`, and how many more there are."""
    return listing([*map(shortened, names[:most]), *names[most:]], most)
