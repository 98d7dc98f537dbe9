"""The shared memory in which workers hand over batches."""

import ctypes
import gc
import os
from pathlib import Path

import psutil
import pytest
import torch
from data_helpers import Large, order, worker_pids

from ranks import run_alone
from tk_data import Loader

KEEP = {
    "batch": lambda batch: batch,
    "view": lambda batch: batch[0, 5:9],
    "array": lambda batch: batch.numpy()[:, ::7],
    "dlpack": torch.from_dlpack,
    "saved by autograd": lambda batch: (batch * torch.ones((), requires_grad=True)).grad_fn,
}


@pytest.mark.parametrize("kind", KEEP)
@pytest.mark.parametrize("every", [1, 7])
def test_what_the_caller_keeps_is_never_overwritten(kind, every):
    loader, kept = Loader(Large(20), 1, shuffle=True, seed=0, num_workers=2), []
    for batch in loader.steps(50):
        if loader.step % every == 0:
            kept.append((batch[0, 0].item(), KEEP[kind](batch)))
    del loader, batch
    gc.collect()
    for value, held in kept:
        assert (getattr(held, "_saved_self", held) == value).all()


def test_arrays_from_a_collate_fn_are_never_overwritten():
    loader = Loader(Large(20), 1, num_workers=1, collate_fn=lambda samples: samples[0].numpy()[9:])
    assert [set(array) for array in list(loader)] == [{index} for index in range(20)]


def test_memory_is_reused_within_and_across_epochs():
    loader = Loader(Large(30), 1, num_workers=2)
    assert len({batch.data_ptr() for batch in loader.steps(90)}) <= 8


def test_two_iterations_at_once_do_not_share_memory():
    loader = Loader(Large(12), 1, num_workers=1)
    list(loader)
    ahead, behind = iter(loader), iter(loader)
    next(ahead)
    pairs = [(a.mean().item(), b.mean().item()) for a, b in zip(ahead, behind, strict=False)]
    assert pairs == [(index + 1, index) for index in range(11)]


def test_kept_batches_and_dropped_loaders_leak_no_descriptors():
    gc.collect()
    before = psutil.Process().num_fds()
    loader = Loader(Large(100), 1, num_workers=1)
    kept = list(loader.steps(300))
    assert psutil.Process().num_fds() <= before + 10
    del loader, kept
    assert psutil.Process().num_fds() <= before


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs /dev/shm")
def test_no_batch_touches_dev_shm():
    for collate_fn in (None, lambda samples: torch.utils.data.default_collate(samples)):
        batches = iter(Loader(Large(40), 2, num_workers=2, collate_fn=collate_fn))
        kept = [next(batches) for _ in range(3)]
        pids = [os.getpid(), *worker_pids()]
        assert len(pids) == len(kept) == 3
        paths = [area.path for pid in pids for area in psutil.Process(pid).memory_maps()]
        assert not [path for path in paths if path.startswith("/dev/shm/torch")]
        assert sum("memfd:tk-data" in path for path in paths) == 3
        batches.close()


def _without_memfd():
    ctypes.CDLL.memfd_create = None  # As on macOS.
    return [row[0] for row in order(Loader(Large(9), 2, num_workers=2))]


def test_a_system_without_memfd_uses_temporary_files():
    assert run_alone(_without_memfd) == list(range(9))
