"""Workers that start as new interpreters. Each costs seconds, so one run checks many things."""

import multiprocessing

import numpy as np
import psutil
import pytest
import torch
from data_helpers import Large, Noisy

from ranks import run_alone
from tk_data import Loader


def file_behind(address):
    for area in psutil.Process().memory_maps(grouped=False):
        start, stop = (int(edge, 16) for edge in area.addr.split("-"))
        if start <= address < stop:
            return area.path
    return None


class Everything(Noisy):
    def __init__(self, path):
        whole = np.memmap(path, np.float32, "w+", offset=128, shape=(100, 200))
        whole[:] = np.arange(20_000).reshape(100, 200)
        self.length, self.scale = 4, 1
        self.mapped = [whole, whole[50::-2, 3:], np.asarray(whole).T]
        self.held = [torch.arange(50_000), np.arange(50_000), whole[:4].copy()]
        self.held.append(torch.from_numpy(whole)[7:, 1])
        self.own, self.global_draw = np.random.default_rng(), np.random.rand
        self.reads = multiprocessing.Value("i", 0)
        self.shared = torch.zeros(4).share_memory_()

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        self.shared[index] += 1
        arrays = [*self.mapped, *self.held]
        return {
            "noise": super().__getitem__(index),
            "draws": (self.own.random(), self.global_draw()),
            "sums": [(type(a).__name__, float(a[index].sum()) * self.scale) for a in arrays],
            "files": [file_behind(np.asarray(array).ctypes.data) for array in self.mapped],
            "large": Large(4)[index].numpy().tobytes(),
        }


def _rest_without_workers(loader):
    rest = Loader(loader.dataset, 2, shuffle=True, collate_fn=list)
    rest.load_state_dict(loader.state_dict())
    return list(rest)


def _two_epochs(path, method, workers):
    multiprocessing.set_start_method(method)
    dataset = Everything(path)
    loader = Loader(dataset, 2, shuffle=True, seed=0, num_workers=workers, collate_fn=list)
    first = list(loader)
    dataset.scale = 2
    dataset.held[0] += 1
    second = list(loader.steps(3))  # One batch, so only one more interpreter starts.
    second += _rest_without_workers(loader)
    return first + second, dataset.reads.value, dataset.shared.tolist(), dataset.held[0].is_shared()


def test_spawned_workers_see_the_current_dataset_and_map_its_files(tmp_path):
    path = tmp_path.resolve() / "rows.bin"
    spawned = run_alone(_two_epochs, path, "spawn", 2, timeout=280)
    assert spawned == run_alone(_two_epochs, path, "fork", 0)
    batches, reads, shared, moved_to_dev_shm = spawned
    assert batches[0][0]["files"] == [str(path)] * 3
    assert (reads, shared, moved_to_dev_shm) == (8, [2] * 4, False)


def _after_a_lock():
    multiprocessing.RLock()  # As a tqdm bar makes. It fixes Python's default start method.
    return list(Loader(range(2), 2, num_workers=1, collate_fn=lambda samples: samples))


def test_workers_are_forked_whatever_python_s_default_is():
    assert run_alone(_after_a_lock) == [[0, 1]]


def _unpicklable():
    multiprocessing.set_start_method("spawn")
    with pytest.raises(Exception, match="lambda") as caught:
        iter(Loader(range(4), 2, num_workers=2, collate_fn=lambda samples: samples))
    return caught.typename, multiprocessing.active_children()


def test_what_cannot_be_pickled_fails_at_once():
    name, children = run_alone(_unpicklable)
    assert name in ("AttributeError", "PicklingError")
    assert children == []
