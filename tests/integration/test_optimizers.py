"""tk's optimizers, scheduler and EMA through a Checkpointer and a Loader."""

import itertools
import os

import pytest
import timm.optim
import torch
from torch import nn

import tk_all as tk
from ranks import run_ranks

MUON = {"name": "Muon" if hasattr(torch.optim, "Muon") else "SGD", "match": "2.*", "lr": 0.02}


def start(optimizer_config, schedule, dtype=torch.float32, steps_per_epoch=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(dtype)
    optimizer = tk.build_optimizer(model, optimizer_config)
    scheduler = tk.build_lr_scheduler(optimizer, schedule, steps_per_epoch)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "ema": tk.EMA(model, 0.5),
    }


def update(state, step):
    model, optimizer = state["model"], state["optimizer"]
    optimizer.zero_grad()
    x = torch.randn(5, 3, generator=torch.Generator().manual_seed(step))
    loss = model(x.to(model[0].weight)).square().mean()
    loss.backward(create_graph=getattr(optimizer, "is_second_order", False))
    optimizer.step()
    state["scheduler"].step()
    state["ema"].update()


def train(folder, state, stop, source=None):
    with tk.Checkpointer(folder, state) as checkpoints:
        for step in range(checkpoints.fork(source) if source else checkpoints.restore(), stop):
            update(state, step)
        checkpoints.save(stop)
    return [state[name].state_dict() for name in ("model", "ema")]


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


# These keep a generator, a list, or state in another dtype than the parameter's.
NAMES = ["adahessian", "kron", "lookahead_nadam", "asgd", "adafactorbv", "nmuon", "novograd"]
if os.environ.get("TK_FULL_SWEEP") == "1":
    NAMES = [
        "asgd",
        "rprop",
        *timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*", "muon"]),
    ]


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*(create_graph=True|opt_einsum)")
@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_bfloat16_model_resumes_with_any_optimizer(tmp_path, name, combined):
    if name in ("kron", "nmuon") and "nmuon" not in timm.optim.list_optimizers():
        pytest.skip("this timm has no Muon, and its Kron takes no bfloat16")
    config = {"name": name, "lr": 0.01, "groups": [MUON] if combined else []}

    def run(folder, stop):
        state = start(config, {"policy": "Cosine", "steps": 14}, torch.bfloat16)
        with torch.compiler.set_stance("force_eager"):  # Kron would compile for a minute.
            return train(tmp_path / folder, state, stop)

    run("killed", 7)
    assert_same(run("killed", 13), run("unbroken", 13))


def test_the_order_of_the_entries_makes_no_difference(tmp_path):
    def state():
        return start({"groups": [MUON]}, {"policy": "Linear", "steps": 6})

    train(tmp_path, state(), 2)
    expected = train(tmp_path / "unbroken", state(), 4)
    for order in itertools.permutations(["optimizer", "scheduler", "ema"]):
        resumed = state()
        with tk.Checkpointer(tmp_path, {name: resumed[name] for name in (*order, "model")}) as ckpt:
            for step in range(ckpt.restore(), 4):
                update(resumed, step)
        assert_same([resumed[name].state_dict() for name in ("model", "ema")], expected)


@pytest.mark.parametrize("config", [{"groups": [MUON]}, {"name": "lookahead_adamw"}])
def test_a_forked_cooldown_is_the_run_that_had_it_from_the_start(tmp_path, config):
    config = config | {"lr": 0.1, "layer_decay": 0.5}
    cooldown = {"policy": "WarmupStableDecay", "steps": 8, "decay_steps": 4, "warmup_steps": 2}
    expected = train(tmp_path / "unbroken", start(config, cooldown), 8)
    train(tmp_path / "main", start(config, {"policy": "Constant", "warmup_steps": 2}), 5)
    for stop in 6, 8:
        forked = train(tmp_path / "fork", start(config, cooldown), stop, tmp_path / "main")
    assert_same(forked, expected)


def test_a_forks_first_update_has_its_own_learning_rate(tmp_path, caplog):
    train(tmp_path / "main", start({"lr": 0.5, "groups": [MUON]}, {"policy": "Constant"}), 3)
    state = start({"lr": 0.02, "groups": [MUON | {"lr": 0.4}]}, {"policy": "Linear", "steps": 4})
    with tk.Checkpointer(tmp_path / "fork", state) as checkpoints:
        checkpoints.fork(tmp_path / "main")
    rates = [group["lr"] for group in state["optimizer"].param_groups]
    assert rates[:2] == pytest.approx([0.005, 0.1])
    assert "replaces the base learning rates" not in caplog.text


@pytest.mark.filterwarnings("ignore:.*batch")
def test_doubling_the_batch_ends_the_schedule_with_the_last_epoch(tmp_path):
    def run(batch_size, stop):
        loader, rates = tk.Loader(range(16), batch_size), []
        state = start({"lr": 1}, {"policy": "Linear", "epochs": 4}, steps_per_epoch=len(loader))
        with tk.Checkpointer(tmp_path, state | {"loader": loader}) as checkpoints:
            checkpoints.restore()
            for _ in loader.epochs(stop):
                for _ in loader:
                    rates += state["scheduler"].get_last_lr()
                    update(state, loader.step)
            checkpoints.save(loader.step)
        return rates

    run(4, 2)
    assert run(8, 3) + run(8, 4) == [0.5, 0.375, 0.25, 0.125]


def student_and_teacher():
    torch.manual_seed(0)
    student = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    ema = tk.EMA(student, 0.5)
    ema.module.train()
    return {"student": student, "ema": ema}


def save_a_teacher(folder):
    state = student_and_teacher()
    state["ema"].module(torch.randn(5, 3) + torch.distributed.get_rank())
    state["ema"].update()
    with tk.Checkpointer(folder, state) as checkpoints:
        checkpoints.save(1)
    return state["ema"].state_dict()


def test_a_teacher_in_train_mode_goes_from_two_ranks_to_one(tmp_path, caplog):
    first, second = run_ranks(save_a_teacher, 2, tmp_path)
    assert not torch.equal(first["1.running_mean"], second["1.running_mean"])
    state = student_and_teacher()
    with tk.Checkpointer(tmp_path, state) as checkpoints:
        assert checkpoints.restore() == 1
    assert_same(state["ema"].state_dict(), first)
    assert "running_mean" in caplog.text
