"""A PyTorch data loader that resumes at the exact batch."""

from tk_data._datasets.files.dataset import Files
from tk_data._datasets.mix import Mix
from tk_data._datasets.stream import Stream
from tk_data._datasets.tokens.dataset import Tokens
from tk_data._device.move import to_device
from tk_data._device.prefetch import prefetch
from tk_data._loader import Loader
from tk_data._sampler import DistributedSampler

__all__ = [
    "DistributedSampler",
    "Files",
    "Loader",
    "Mix",
    "Stream",
    "Tokens",
    "prefetch",
    "to_device",
]
