"""Training on a mix and on a stream is killed, and goes on with other ranks and workers."""

import os
import signal

import numpy as np
import torch
import torch.distributed as dist

import tk_all as tk
from ranks import outcomes, run_ranks

STEPS = 8


class Windows:
    def __init__(self, lane, lanes, epoch):
        self.start, self.count = 100 * lane, 0

    def __iter__(self):
        while self.count < 50:
            self.count += 1
            yield torch.randint(9, (5,)) + self.start + self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def _train(folder, name, workers, kill_at):
    tokens = tk.Tokens(folder / "tokens.npy", 4)
    mix = tk.Mix({"tokens": (tokens, 2), "ones": (torch.ones(7, 5).long(), 1)}, length=72)
    options = {"seed": 0, "micro_batch_size": 4, "num_workers": workers}
    mixed = tk.Loader(mix, 24, shuffle=True, **options)
    streamed = tk.Loader(tk.Stream(Windows, lanes=4), 24, **options)
    torch.manual_seed(0)
    model = torch.nn.Linear(10, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    state = {"model": model, "mixed": mixed, "streamed": streamed}
    with tk.Checkpointer(folder / name, state) as checkpointer:
        checkpointer.restore()
        for first, second in zip(mixed.steps(STEPS), streamed.steps(), strict=False):
            for _, pair in tk.accumulate(model, list(zip(first, second, strict=True))):
                model(torch.cat(pair, 1) / 100).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if mixed.step == kill_at:
                checkpointer.save(mixed.step)
                checkpointer.wait()
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    return model.weight.tolist()


def test_a_killed_run_ends_with_the_same_bits_on_other_ranks_and_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    np.save(tmp_path / "tokens.npy", np.arange(150))
    [whole] = run_ranks(_train, 1, tmp_path, "whole", 0, None)
    killed = outcomes(_train, 3, tmp_path, "killed", 0, 5)
    assert -signal.SIGKILL in [outcome.exit_code for outcome in killed], killed
    assert run_ranks(_train, 2, tmp_path, "killed", 2, None) == [whole, whole]
