"""Seeds, derived streams and resumable generator state for PyTorch."""

from tk_seed._common.seeds import derive_seed
from tk_seed._deterministic import set_deterministic
from tk_seed._seeding import seed_everything, seed_worker, seeded
from tk_seed._state import RandomState

__all__ = [
    "RandomState",
    "derive_seed",
    "seed_everything",
    "seed_worker",
    "seeded",
    "set_deterministic",
]
