"""Four simulated GPUs for torch's CUDA build: `python tests/support/simulated_gpus COMMAND...`.

docs/gpus.md says what they show and what they cannot.
"""

import ctypes
import functools
import os

# The variable names the folder of the compiled library and of NCCL's messages.
ACTIVE = "TK_SIMULATED_GPUS" in os.environ


@functools.cache
def library():
    """Return the preloaded library, whose `simulator_*` functions are in runtime.cpp."""
    loaded = ctypes.CDLL("libcuda.so.1")
    loaded.simulator_before_kernel.argtypes = [ctypes.c_int, ctypes.c_void_p]
    loaded.simulator_sleep.argtypes = [ctypes.c_void_p, ctypes.c_double]
    for name in "host_syncs", "kernels", "pinned_bytes":
        getattr(loaded, f"simulator_{name}").restype = ctypes.c_long
    return loaded
