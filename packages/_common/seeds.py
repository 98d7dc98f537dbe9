"""Seeds made from named inputs. Saved runs depend on every byte that is hashed here."""

import hashlib
import operator

import numpy as np
import torch

STOCK_LIMIT = 2**32  # NumPy's global generator and torch's CPU generator take no larger seed.

# In the state of torch's CPU generator, each of the Mersenne Twister's 624 words takes 8 bytes.
_TORCH_WORDS = slice(24, 24 + 624 * 8)


def derive_seed(seed: int, *keys: int | str) -> int:
    """Return a seed below 2**63 that is a hash of `seed` and `keys`.

    It is the same in every process and release. The order and the type of the keys count: `1, 2`
    and `2, 1` are unrelated, and so are `1` and `"1"`. NumPy and torch integers count as ints.

    Raises:
        TypeError: For a key that is neither an integer nor a string.

    Examples:
        >>> derive_seed(0, "dropout", 3)
        8321411383669930883
    """
    digest = hashlib.blake2b(b"".join(map(_encode, (seed, *keys))), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_torch_cpu(generator: torch.Generator, seed: int) -> None:
    """Seed a CPU generator with all bits of `seed`; `manual_seed` keeps the low 32."""
    generator.manual_seed(seed)
    if seed >= STOCK_LIMIT:
        words = hashlib.shake_128(seed.to_bytes(8, "little")).digest(624 * 4)
        state = generator.get_state()
        state.numpy()[_TORCH_WORDS].view(np.uint64)[:] = np.frombuffer(words, "<u4")
        generator.set_state(state)


def _encode(key: int | str) -> bytes:
    if isinstance(key, str):
        # File names that are not valid UTF-8 reach Python with lone surrogates.
        text = key.encode("utf-8", "surrogatepass")
        return b"s%d:%b" % (len(text), text)
    try:
        return b"i%d;" % operator.index(key)
    except TypeError:
        raise TypeError(
            f"A seed is derived from integers and strings, not from the {type(key).__name__} "
            f"{key!r}; convert it with int() or str()."
        ) from None
