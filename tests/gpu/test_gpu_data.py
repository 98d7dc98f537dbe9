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


class Boxes:
    def __init__(self, samples):
        self.values = torch.stack([picture for picture, _, _ in samples])

    def to(self, device):
        self.values = self.values.to(device, non_blocking=True)
        return self


def test_an_object_that_copies_itself_without_blocking_gets_its_own_batch():
    loader = Loader(Pictures(), 4, num_workers=1, collate_fn=Boxes, device="cuda")
    firsts = []
    for boxes in loader.steps(8):
        torch.cuda._sleep(20_000_000)
        firsts.append(boxes.values[:, 0].clone())
    assert torch.cat(firsts).tolist() == list(range(32))


@pytest.mark.parametrize("reader", ["prefetch", "loader"])
def test_a_source_may_reuse_its_own_pinned_buffer(reader):
    buffer = torch.empty(100_000, pin_memory=True)
    if reader == "prefetch":
        batches = prefetch(map(buffer.fill_, range(8)), device="cuda")
    else:
        batches = Loader(range(8), 1, collate_fn=lambda s: buffer.fill_(s[0]), device="cuda")
    assert torch.stack([batch.amax() for batch in batches]).tolist() == list(range(8))


def test_a_generator_on_the_gpu_is_seeded_for_each_sample_and_put_back():
    generator = torch.Generator("cuda")

    def draws():
        def collate(samples):
            return torch.rand((), device="cuda", generator=generator).item()

        return list(Loader(range(2), 1, collate_fn=collate).steps(4))

    before, first = generator.get_state(), draws()
    assert torch.equal(generator.get_state(), before)
    generator.manual_seed(5)
    assert (draws(), len(set(first))) == (first, 4)
    forked = Loader(range(2), 1, collate_fn=lambda _: generator is None, num_workers=1)
    assert list(forked) == [False, False]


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
