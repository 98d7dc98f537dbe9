"""Every optimizer that `build_optimizer` offers resumes with the same bits."""

import io
import os

import pytest
import timm.optim
import torch
from torch import nn

from tk_optim import EMA, build_lr_scheduler, build_optimizer

pytestmark = pytest.mark.filterwarnings("ignore:.*(create_graph=True|opt_einsum)")

TORCH_NAMES = [
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
]
# The others need apex or bitsandbytes, and a GPU.
TIMM_NAMES = timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*"])
NAMES = sorted({name.lower() for name in TORCH_NAMES + TIMM_NAMES})
FULL = os.environ.get("TK_FULL_SWEEP") == "1"


@pytest.fixture(autouse=True)
def _no_compiling():
    with torch.compiler.set_stance("force_eager"):  # Kron would compile for a minute.
        yield


def start(config):
    torch.manual_seed(0)
    sparse = config["name"] == "sparseadam"
    model = nn.Sequential(nn.Embedding(6, 4, sparse=sparse))
    if not sparse:
        model.extend([nn.Tanh(), nn.Linear(4, 3, bias=config["name"] != "muon")])
    optimizer = build_optimizer(model, {"lr": 0.01} | config)
    return model, optimizer, build_lr_scheduler(optimizer, {"policy": "Cosine", "steps": 20})


def train(model, optimizer, scheduler, steps):
    inner = getattr(optimizer, "_base_optimizer", optimizer)
    is_second_order = getattr(inner, "is_second_order", False)
    for step in steps:

        @torch.enable_grad()  # Older timm calls it under no_grad.
        def closure(step=step):
            optimizer.zero_grad()
            loss = (model(torch.tensor([step % 6, 2, 3])) - 0.5).square().mean()
            loss.backward(create_graph=is_second_order)
            return loss

        optimizer.step(closure)
        scheduler.step()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_resumes(config, stop=7):
    """No global generator is restored, so the optimizer must not draw from one."""
    unbroken = start(config)
    train(*unbroken, range(stop))
    saved = through_a_file([part.state_dict() for part in unbroken])
    before = unbroken[0][0].weight.clone()
    train(*unbroken, range(stop, 13))
    resumed = start(config)
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    train(*resumed, range(stop, 13))
    assert not torch.equal(resumed[0][0].weight, before)
    torch.testing.assert_close(resumed[0].state_dict(), unbroken[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_every_name_resumes_with_the_same_bits(name):
    assert_resumes({"name": name})


@pytest.mark.sweep
@pytest.mark.parametrize("name", TIMM_NAMES if FULL else ["adahessian", "kron", "nadam", "sgd"])
def test_every_name_resumes_under_lookahead_and_as_a_group(name):
    assert_resumes({"name": f"lookahead_{name}"})
    assert_resumes({"name": "rprop", "groups": [{"match": "0.*", "name": f"lookahead_{name}"}]})
    if name != "muon":  # Older versions of torch lack it.
        assert_resumes({"name": "rprop", "groups": [{"match": "0.*", "name": name}]})


@pytest.mark.parametrize("stop", [0, 1, 3, 7])
@pytest.mark.parametrize(
    "config",
    [
        {"name": "adahessian", "update_each": 3, "n_samples": 2},
        {"name": "kron", "weight_decay": 0.1, "stochastic_weight_decay": True},
        {"name": "lbfgs", "history_size": 2, "max_iter": 2},
    ],
    ids=lambda config: config["name"],
)
def test_options_that_add_state_resume_from_any_step(config, stop):
    assert_resumes(config, stop)


def test_an_adahessian_state_without_its_generator_loads_and_says_so(caplog):
    parts = start({"name": "adahessian"})
    train(*parts, range(2))
    saved = parts[1].state_dict()
    del saved["generator"]  # As release 0.1.0 saved it.
    parts[1].load_state_dict(saved)
    train(*parts, range(2))
    assert "no generator" in caplog.text


def test_lookahead_shows_the_state_that_it_uses():
    model, optimizer, scheduler = start({"name": "lookahead_adamw"})
    train(model, optimizer, scheduler, range(1))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.state[model[0].weight]["step"].fill_(5)
    assert optimizer.state_dict()["state"][0]["step"] == 5


@pytest.mark.parametrize("way", ["add_param_group", "requires_grad"])
@pytest.mark.parametrize("groups", [[], [{"match": "2.bias", "name": "SGD"}]])
def test_gradual_unfreezing_resumes_from_any_step(way, groups):
    def run(stop, saved=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
        model[0].requires_grad_(way == "requires_grad")
        optimizer = build_optimizer(model, {"lr": 0.1, "groups": groups})
        model[0].requires_grad_(False)
        scheduler = build_lr_scheduler(optimizer, {"policy": "Linear", "steps": 6})
        parts = model, optimizer, scheduler, EMA(model, 0.5)

        def unfreeze():
            model[0].requires_grad_(True)
            if way == "add_param_group":
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.05})

        first, states = saved or (0, [])
        if first >= 2:
            unfreeze()
        for part, state in zip(parts, states, strict=False):
            part.load_state_dict(state)
        for step in range(first, stop):
            optimizer.zero_grad()
            model(torch.ones(2)).square().backward()
            optimizer.step()
            scheduler.step()
            parts[3].update()
            if step == 1:
                unfreeze()
        return stop, through_a_file([part.state_dict() for part in parts])

    _, expected = run(5)
    assert not torch.equal(expected[0]["0.weight"], run(2)[1][0]["0.weight"])
    for stop in range(1, 5):
        _, resumed = run(5, run(stop))
        torch.testing.assert_close(resumed[::3], expected[::3], rtol=0, atol=0)
