"""Names from a file, made safe and short for a message."""

from collections.abc import Sequence

from tk_ckpt._base.tree import listing


def printable(text: str) -> str:
    """Escape control characters, which could forge log lines or send commands to a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def shortened(text: str) -> str:
    return printable(text if len(text) <= 160 else f"{text[:160]}...")


def some(names: Sequence[str], most: int = 4) -> str:
    """Return the first few of `names`, and how many more there are."""
    return listing([*map(shortened, names[:most]), *names[most:]], most)
