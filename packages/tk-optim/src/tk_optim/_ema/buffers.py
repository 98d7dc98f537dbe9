"""Which float buffers are averaged, and which are copied.

The average of two running means is a running mean. The average of two masks, unit vectors or
queues of samples is none of these things, so such buffers are copied. torch does not record what
a buffer is, so we go by where it lives and what it is called, and `buffers=` overrides us. We
cannot go by its values: a resumed run might see others, and decide otherwise.
"""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from tk_optim._common.wrappers import Slot

# Words in a buffer's own name. A plural counts too.
_COPIED_NAMES = {
    *("mask", "queue", "bank", "memory", "ptr", "pointer", "codebook"),
    *("cache", "cached", "cos", "sin", "freq", "rope", "rotary"),
    *("step", "count", "counter", "iter", "epoch", "index", "idx", "initialized", "initted"),
    *("u", "v", "sv"),  # Singular vectors and values, as spectral norms call them.
}
# Words in the class name of the module that holds it.
_COPIED_OWNERS = {
    *("codebook", "quantize", "quantizer", "quantization", "observer"),
    *("queue", "bank", "rotary", "rope", "spectral"),
}


def read_choices(buffers: Any, found: Mapping[str, Slot]) -> dict[str, str]:
    """Check the argument `buffers`."""
    if not isinstance(buffers, Mapping):
        raise TypeError(f"buffers must be a mapping, such as {{'*.a': 'copy'}}, not {buffers!r}.")
    names = [name for name, slot in found.items() if slot.is_buffer and slot.is_saved]
    for glob, choice in buffers.items():
        if choice not in ("average", "copy"):
            raise ValueError(f"buffers[{glob!r}] must be 'average' or 'copy', not {choice!r}.")
        if not any(fnmatchcase(name, str(glob)) for name in names):
            raise ValueError(f"The glob {glob!r} matches no persistent buffer, as in {names[:5]}.")
    return {str(glob): choice for glob, choice in buffers.items()}


def is_copied(name: str, slot: Slot, choices: Mapping[str, str], has_infinities: bool) -> bool:
    """Return whether a persistent float buffer takes the model's value instead of an average."""
    for glob, choice in choices.items():
        if fnmatchcase(name, glob):
            return choice == "copy"
    if ".parametrizations." in f".{name}":
        # `original` is the tensor that is parametrized. The rest is a parametrization's own
        # state, such as the base point of `orthogonal`.
        return not slot.key.startswith("original")
    if slot.key.startswith("running_"):
        return False
    if any(_words(kind.__name__) & _COPIED_OWNERS for kind in type(slot.owner).__mro__):
        return True
    # An additive mask keeps its infinities when averaged, and its finite part is a bias.
    return bool(_words(slot.key) & _COPIED_NAMES) and not has_infinities


def _words(name: str) -> set[str]:
    words = {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}
    return words | {word.removesuffix("s") for word in words}
