"""A loader's changes in mid-run, through real checkpoints and with a scheduler."""

import itertools

import pytest
import torch

import tk_all as tk


@pytest.mark.parametrize("names", list(itertools.permutations(["data", "loader"])))
def test_a_list_that_is_the_dataset_and_grows_resumes_in_either_order(names, tmp_path):
    def attempt(folder, last_step=None):
        data, seen = list(range(6)), []
        loader = tk.Loader(data, 2, shuffle=True, seed=0, collate_fn=list)
        state = {name: {"data": data, "loader": loader}[name] for name in names}
        with tk.Checkpointer(tmp_path / folder, state) as checkpoints:
            checkpoints.restore()
            for epoch in loader.epochs(3):
                for batch in loader:
                    seen.append(batch)
                    if loader.step == last_step:
                        checkpoints.save(loader.step)
                        return seen
                data.extend([100 + epoch, 200 + epoch])
        return seen

    assert attempt("broken", 5) + attempt("broken", 7) + attempt("broken") == attempt("unbroken")


def test_a_doubled_batch_keeps_the_samples_and_the_schedule_in_their_epochs(tmp_path):
    def attempt(size, last_step=None):
        loader = tk.Loader(range(40), size, shuffle=True, seed=0, collate_fn=list)
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        config = {"policy": "Cosine", "epochs": 3}
        scheduler = tk.build_lr_scheduler(optimizer, config, len(loader))
        state, steps = {"loader": loader, "optimizer": optimizer, "scheduler": scheduler}, []
        with tk.Checkpointer(tmp_path, state) as checkpoints:
            checkpoints.restore()
            for _ in loader.epochs(3):
                for batch in loader:
                    steps.append((batch, optimizer.param_groups[0]["lr"]))
                    optimizer.step()
                    scheduler.step()
                    if loader.step == last_step:
                        checkpoints.save(loader.step)
                        return steps
        return steps

    large = attempt(8)  # Saves nothing.
    attempt(4, last_step=14)  # 56 samples, as in 7 large batches.
    assert attempt(8, last_step=16) + attempt(8) == large[7:]
