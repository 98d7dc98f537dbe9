import contextlib

import numpy as np
import pytest
import torch

from ranks import run_alone
from tk_data import Loader, prefetch, to_device

pytestmark = pytest.mark.gpus(1)


class Pictures:
    """Batches of 4 grow in size, so that the pinned memory has to grow too."""

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.full((100_000 * (1 + index // 32),), float(index)), index, f"name {index}"


SOURCES = {
    "no workers": lambda device: Loader(Pictures(), 4, device=device),
    "workers": lambda device: Loader(Pictures(), 4, num_workers=2, device=device),
    "prefetch moves": lambda device: prefetch(Loader(Pictures(), 4, num_workers=2), device=device),
    "prefetch around": lambda device: prefetch(Loader(Pictures(), 4, num_workers=2, device=device)),
}


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_batches_are_right_while_the_gpu_lags_behind_the_host(source, own_stream):
    results = []
    with torch.cuda.stream(torch.cuda.Stream()) if own_stream else contextlib.nullcontext():
        for x, y, names in SOURCES[source]("cuda"):
            assert (x.is_cuda, y.is_cuda, type(names[0])) == (True, True, str)
            early = x.amin(1)
            torch.cuda._sleep(20_000_000)
            results.append(torch.stack([early, x.amax(1), y.float()]))
    torch.cuda.synchronize()
    assert torch.cat(results, 1).tolist() == [list(range(96))] * 3


def test_pinned_memory_is_reused_across_epochs(monkeypatch, caplog):
    copied, pin_memory = [], torch.Tensor.pin_memory
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda tensor: copied.append(tensor.dtype) or pin_memory(tensor)
    )
    loader = Loader(Pictures(), 4, num_workers=2, device="cuda")
    firsts = torch.cat([x[:, 0] for x, _, _ in loader.steps(60)])
    assert firsts.tolist() == [index % 96 for index in range(240)]
    assert set(copied) == {torch.int64}  # The pictures went from where the workers wrote them.
    assert not caplog.records


def test_copying_ahead_moves_neither_the_position_nor_an_error():
    loader = Loader([1, 2, None], 1, device="cuda")
    batches = iter(loader)
    assert [(next(batches).item(), loader.step) for _ in range(2)] == [(1, 1), (2, 2)]
    with pytest.raises(TypeError, match="NoneType"):
        next(batches)


def test_a_dataset_that_reseeds_torch_leaves_the_gpu_s_stream_alone():
    class Reseeding(Pictures):
        def __getitem__(self, index):
            torch.manual_seed(index)
            return index

    torch.manual_seed(0)
    expected = [torch.rand((), device="cuda").item() for _ in range(4)]
    torch.manual_seed(0)
    assert [torch.rand((), device="cuda").item() for _ in Loader(Reseeding(), 24)] == expected


def test_to_device_goes_to_the_gpu_by_default_and_waits_on_the_way_back():
    moved = to_device({"x": np.arange(5_000_000)})
    assert moved["x"].is_cuda
    torch.cuda._sleep(100_000_000)
    assert to_device([moved["x"] + 1], "cpu")[0][-1] == 5_000_000


def _on_the_second_gpu():
    torch.cuda.set_device(1)
    devices = {x.device.index for make in SOURCES.values() for x, _, _ in make("cuda")}
    return devices, torch._C._cuda_hasPrimaryContext(0)


@pytest.mark.gpus(2)
def test_nothing_lands_on_another_rank_s_gpu():
    assert run_alone(_on_the_second_gpu) == ({1}, False)
