"""State on a GPU that a state dict lacks, and forks of it."""

import pytest
import torch
from torch import nn

from ranks import run_ranks
from tk_ckpt import Checkpointer


class Noisy(torch.optim.Optimizer):
    """Moves its generator to the parameters' device at its first step, as Adahessian does."""

    def __init__(self, params):
        super().__init__(params, {})
        self.generator, self.total = torch.Generator(), None

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if self.generator.device.type != parameter.device.type:
                self.generator = torch.Generator(parameter.device).manual_seed(0)
                self.total = torch.zeros((), device=parameter.device)
            self.total += torch.rand((), generator=self.generator, device=parameter.device)
            parameter -= parameter.grad * self.total


def run(directory, make, last, source=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2)).cuda()
    optimizer, rng = make(list(model.parameters())), torch.Generator("cuda").manual_seed(1)
    state = {"model": model, "optimizer": optimizer, "rng": rng}
    with Checkpointer(directory, state) as checkpoints:
        for _ in range(checkpoints.fork(source) if source else checkpoints.restore(), last):
            optimizer.zero_grad()
            model(torch.rand(3, 4, generator=rng, device="cuda")).sin().mean().backward()
            optimizer.step()
        checkpoints.save(last)
    return [parameter.tolist() for parameter in model.parameters()], optimizer


def resumes_exactly(directory, make):
    run(directory / "stopped", make, 2)
    assert run(directory / "stopped", make, 4)[0] == run(directory / "whole", make, 4)[0]


@pytest.mark.gpus(1)
def test_generators_and_attributes_return_to_the_gpu(tmp_path):
    resumes_exactly(tmp_path, Noisy)


@pytest.mark.gpus(1)
def test_a_fork_that_turns_on_fused_kernels_moves_the_step_counts_to_the_gpu(tmp_path):
    run(tmp_path / "source", torch.optim.AdamW, 2)
    _, optimizer = run(
        tmp_path / "fork", lambda p: torch.optim.AdamW(p, fused=True), 3, tmp_path / "source"
    )
    steps = {(one["step"].item(), one["step"].device.type) for one in optimizer.state.values()}
    assert steps == {(3, "cuda")}


class Centered(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(4), persistent=False)
        self.last = None

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.5)
        x, self.last = x - self.mean + (0 if self.last is None else self.last), x
        return nn.functional.dropout(super().forward(x))


class Memory:
    def __init__(self):
        self.rows = []


def run_with_unlisted_state(directory, last):
    torch.manual_seed(0)
    model, memory = Centered().cuda(), Memory()
    optimizer = torch.optim.AdamW(model.parameters())
    with Checkpointer(
        directory, {"model": model, "optimizer": optimizer, "memory": memory}
    ) as saver:
        for step in range(saver.restore() + 1, last + 1):
            memory.rows += torch.rand(100, 4, device="cuda").unbind()
            model(torch.stack(memory.rows[::step])[:100]).sin().mean().backward()
            if step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            saver.maybe_save(step)
    return model.weight.tolist()


@pytest.mark.gpus(1)
def test_unlisted_state_and_a_replay_buffer_return_to_the_gpu(tmp_path):
    for last in (1, 3):
        run_with_unlisted_state(tmp_path / "stopped", last)
    expected = run_with_unlisted_state(tmp_path / "whole", 6)
    assert run_with_unlisted_state(tmp_path / "stopped", 6) == expected


def zero_resumes_exactly(directory):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    resumes_exactly(directory, lambda p: ZeroRedundancyOptimizer(p, torch.optim.AdamW, fused=True))


@pytest.mark.gpus(3)
def test_zero_resumes_exactly_over_nccl(tmp_path):
    run_ranks(zero_resumes_exactly, 3, tmp_path, backend="nccl")
