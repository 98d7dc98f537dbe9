"""Python's and NumPy's random generators as plain data, and back."""

import random
from typing import Any

import numpy as np
import torch

GENERATORS = (
    *(random.Random, torch.Generator, np.random.Generator, np.random.RandomState),
    *(np.random.BitGenerator, np.random.SeedSequence),
)
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def is_generator(value: object) -> bool:
    return issubclass(type(value), GENERATORS)


def generator_kind(generator: Any) -> str | None:
    """Name the kind of generator, such as "Generator(PCG64)". None if it cannot be rebuilt."""
    if isinstance(generator, torch.Generator):
        return f"torch.Generator({generator.device.type})"
    if isinstance(generator, random.Random):
        return "Random" if type(generator).getstate is random.Random.getstate else None
    if isinstance(generator, np.random.SeedSequence):
        return "SeedSequence"
    if isinstance(generator, np.random.RandomState):
        holder, bits = "RandomState", generator.get_state(legacy=False)["bit_generator"]
    else:
        holder = "Generator" if isinstance(generator, np.random.Generator) else "BitGenerator"
        bits = type(_bit_generator(generator)).__name__
    return f"{holder}({bits})" if bits in _BIT_GENERATORS else None


def get_state(generator: Any) -> Any:
    """Return a generator's state: a tensor for torch's, and else built-in data."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.SeedSequence):
        return _as_lists(generator.state)
    if isinstance(generator, np.random.RandomState):
        return _as_lists(generator.get_state(legacy=False))
    bits = _bit_generator(generator)
    # `spawn()` derives its children from the seed and a count, which `bits.state` lacks.
    seeds = bits.seed_seq if isinstance(bits.seed_seq, np.random.SeedSequence) else None
    return _as_lists(bits.state) | {"seed_seq": seeds and get_state(seeds)}


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.SeedSequence):
        np.random.SeedSequence.__init__(generator, **state)  # Its attributes are read-only.
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        bits = _bit_generator(generator)
        bits.state = state
        if state["seed_seq"] and isinstance(bits.seed_seq, np.random.SeedSequence):
            set_state(bits.seed_seq, state["seed_seq"])


def build_generator(kind: str, state: Any) -> Any:
    """Make one of Python's or NumPy's generators from a state that was read from a file."""
    generator: Any
    if kind == "Random":
        generator = random.Random(0)
    elif kind == "SeedSequence":
        _check_range(state["pool_size"], 1024)
        generator = np.random.SeedSequence(0)
    else:
        holder, _, name = kind.removesuffix(")").partition("(")
        # NumPy indexes its buffers with these, unchecked.
        _check_range(state["state"].get("pos", 0), 624)
        _check_range(state.get("buffer_pos", 0), 4)
        _check_range((state.get("seed_seq") or {}).get("pool_size", 0), 1024)
        generator = _BIT_GENERATORS[name](0)
        if holder != "BitGenerator":
            holders = {"Generator": np.random.Generator, "RandomState": np.random.RandomState}
            generator = holders[holder](generator)
    set_state(generator, state)
    return generator


def _bit_generator(generator: Any) -> Any:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def _check_range(value: int, most: int) -> None:
    if not 0 <= value <= most:
        raise ValueError(f"a generator's state has {value} where 0 to {most} belongs")
