"""Each private torch name that the package uses still exists, and means what it did."""

import torch

from ranks import run_ranks
from tk_seed import _torch


def _names():
    _torch.default_store().add("ranks", 1)
    torch.distributed.barrier()
    return _torch.default_store().add("ranks", 0), _torch.is_in_bad_fork(torch.cuda)


def test_the_names_for_the_store_and_for_forks():
    assert run_ranks(_names, 3) == [(3, False)] * 3


def test_the_name_for_contexts_exists_in_a_cuda_build():
    assert hasattr(torch._C, "_cuda_hasPrimaryContext") == torch.backends.cuda.is_built()
