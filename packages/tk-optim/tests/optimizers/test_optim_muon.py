"""Muon for the matrices and AdamW for the rest, against the two plain torch optimizers."""

import copy
import pickle

import pytest
import timm.optim
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from ranks import run_ranks
from tk_optim import build_lr_scheduler, build_optimizer, clip_grads

needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")

CONFIG = {
    "lr": 0.01,
    "weight_decay": 0.05,
    "eps": 1e-3,
    "betas": (0.8, 0.9),
    "groups": [{"match": "[123].*", "name": "muon", "lr": 0.02, "momentum": "0.9"}],
}


def network():
    torch.manual_seed(0)
    layers = nn.Linear(3, 6), nn.Linear(6, 5), nn.LayerNorm(5), nn.Linear(5, 7), nn.Linear(7, 1)
    return nn.Sequential(*layers)


def plain_pair(model):
    matrices = [model[1].weight, model[3].weight]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    return [
        torch.optim.Muon(matrices, lr=0.02, weight_decay=0.05, momentum=0.9),
        torch.optim.AdamW(rest, 0.01, (0.8, 0.9), eps=1e-3, weight_decay=0.05, fused=True),
    ]


def loss(model, step):
    x = torch.randn(4, 3, generator=torch.Generator().manual_seed(step))
    return (model(x) - x[:, :1]).square().mean()


def train(model, optimizers, steps, schedulers=()):
    for step in steps:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss(model, step).backward()
        clip_grads(model, 0.5)
        for part in *optimizers, *schedulers:
            part.step()


def assert_same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def peaks(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


SCHEDULERS = {
    "tk": lambda o: build_lr_scheduler(o, {"policy": "Cosine", "steps": 8, "warmup_steps": 2}),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 8),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, peaks(o), total_steps=8),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 1e-3, peaks(o), step_size_up=2),
}


@needs_muon
@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
def test_the_updates_are_those_of_the_two_plain_optimizers_across_a_resume(schedule):
    def start():
        model = network()
        optimizer = build_optimizer(model, CONFIG)
        return model, optimizer, schedule(optimizer)

    plain = network()
    pair = plain_pair(plain)
    train(plain, pair, range(6), [schedule(optimizer) for optimizer in pair])
    killed, resumed = start(), start()
    train(killed[0], killed[1:2], range(3), killed[2:])
    for old, new in zip(killed, resumed, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    train(resumed[0], resumed[1:2], range(3, 6), resumed[2:])
    assert_same(resumed[0], plain)


@needs_muon
def test_the_state_is_laid_out_as_torchs_own():
    model = network()
    optimizer = build_optimizer(model, CONFIG | {"no_decay": True, "layer_decay": 0.5})
    train(model, [optimizer], range(1))
    ours, standard = optimizer.state_dict(), torch.optim.Optimizer.state_dict(optimizer)
    assert ours["param_groups"] == standard["param_groups"]
    torch.testing.assert_close(ours["state"], standard["state"], rtol=0, atol=0)
    assert list(optimizer.state[model[1].weight]) == ["momentum_buffer"]
    muon = [group for group in optimizer.param_groups if group["optimizer"] == "Muon"]
    assert [(group["lr"], group["weight_decay"]) for group in muon] == [(0.005, 0.05), (0.01, 0.05)]


@needs_muon
@pytest.mark.parametrize("unscale", [False, True])
def test_a_gradient_scaler_unscales_and_skips_for_both(unscale):
    model, plain = network(), network()
    optimizer, scaler = build_optimizer(model, CONFIG), torch.amp.GradScaler("cpu")
    pair = plain_pair(plain)
    for step, overflowing in enumerate([model[0].bias, None, model[1].weight, None]):
        optimizer.zero_grad()
        scaler.scale(loss(model, step)).backward()
        if overflowing is not None:
            overflowing.grad[0] = torch.inf
        else:
            plain.zero_grad()
            loss(plain, step).backward()
            for part in pair:
                part.step()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert_same(model, plain)


def sgd_and_adamw(model):
    return build_optimizer(model, {"lr": 0.1, "groups": [{"match": "1.*", "name": "SGD"}]})


def test_each_hook_and_the_closure_run_once():
    model, calls = network(), []
    optimizer = sgd_and_adamw(model)
    for stage in "step", "state_dict", "load_state_dict":
        for when in f"{stage}_pre", f"{stage}_post":
            getattr(optimizer, f"register_{when}_hook")(lambda *_, when=when: calls.append(when))

    def closure():
        calls.append("closure")
        loss(model, 0).backward()
        return 7

    with register_optimizer_step_post_hook(lambda *_: calls.append("global")), torch.no_grad():
        assert optimizer.step(closure) == 7
    optimizer.load_state_dict(optimizer.state_dict())
    assert " ".join(calls) == (
        "step_pre closure step_post global state_dict_pre state_dict_post "
        "load_state_dict_pre load_state_dict_post"
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike(clone):
    model = network()
    optimizer = sgd_and_adamw(model)
    train(model, [optimizer], range(2))
    other_model, other = clone((model, optimizer))
    train(model, [optimizer], range(2, 4))
    train(other_model, [other], range(2, 4))
    assert_same(model, other_model)


def test_an_added_group_goes_to_the_optimizer_that_it_names():
    model = network()
    optimizer = sgd_and_adamw(model)
    optimizer.state_dict()
    first, second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizer.add_param_group({"params": first})
    optimizer.add_param_group({"params": second, "optimizer": "sgd"})
    first.grad, second.grad = torch.full((2, 1), 4.0)
    optimizer.step()
    assert [first.item(), second.item()] == pytest.approx([-0.1, -0.4])
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": model[1].weight})
    with pytest.raises(ValueError, match=r"'Lion'.*\['AdamW', 'SGD'\]"):
        optimizer.add_param_group({"params": [torch.zeros(1)], "optimizer": "Lion"})


def test_the_state_of_other_optimizers_is_refused():
    other = build_optimizer(network(), {"groups": [{"match": "1.*", "name": "RMSprop"}]})
    with pytest.raises(ValueError, match=r"\('RMSprop', 2\).*\('SGD', 2\)"):
        sgd_and_adamw(network()).load_state_dict(other.state_dict())


def test_naming_the_main_optimizer_in_a_group_changes_nothing():
    config = {"eps": 0.5, "groups": [{"match": "1.*", "lr": 1}]}
    named = {"eps": 0.5, "groups": [{"match": "1.*", "lr": 1, "name": "adamw"}]}
    assert type(build_optimizer(network(), named)) is torch.optim.AdamW
    states = [build_optimizer(network(), each).state_dict() for each in (config, named)]
    assert states[0] == states[1]


@needs_muon
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"groups": [{"match": "2.*", "name": "Muon"}]}, r"'2\.\*'.*no 2-D parameter"),
        ({"groups": [{"match": "*", "name": "Muon", "betas": "0, 1"}]}, r"'betas'.* of Muon"),
        ({"groups": [{"match": "*", "name": "Moun"}]}, "Unknown optimizer 'Moun'"),
        ({"groups": [{"name": "head"}]}, "needs 'match'"),
        ({"groups": [{"match": "1.*", "name": "LBFGS"}]}, "LBFGS.*alone"),
        ({"name": "Muon"}, r"0.bias has shape \[6\].*give Muon a group"),
    ],
)
def test_a_wrong_group_is_refused_by_name(config, message):
    with pytest.raises(ValueError, match=message):
        build_optimizer(network(), config)


def test_a_torch_without_muon_says_so(monkeypatch, caplog):
    monkeypatch.delattr(torch.optim, "Muon", raising=False)
    with pytest.raises(ValueError, match="Muon needs torch 2.9"):
        build_optimizer(network(), CONFIG)
    if "muon" in timm.optim.list_optimizers():
        assert type(build_optimizer(network(), {"name": "Muon"})) is timm.optim.Muon
        assert "Muon needs torch 2.9" in caplog.text


def with_experts():
    torch.manual_seed(0)
    block = nn.ModuleDict({"router": nn.Linear(6, 4), "conv": nn.Conv1d(2, 2, 2)})
    block["experts"] = nn.ParameterDict({"up": torch.randn(4, 9, 6), "down": torch.randn(4, 6, 9)})
    block.token = nn.Parameter(torch.zeros(1, 1, 6))
    return nn.ModuleList([block])


def optimizers_by_name(model, groups):
    optimizer = build_optimizer(model, {"groups": groups})
    kinds = {p: group["optimizer"] for group in optimizer.param_groups for p in group["params"]}
    return {name: kinds[p] for name, p in model.named_parameters()}


@needs_muon
def test_a_wide_glob_leaves_stacked_experts_to_adamw_as_stored_runs_need_and_says_so(caplog):
    kinds = optimizers_by_name(with_experts(), [{"match": "0.*", "name": "Muon"}])
    assert [name for name, kind in kinds.items() if kind == "Muon"] == ["0.router.weight"]
    [notice] = caplog.messages
    assert "['*.experts.down', '*.experts.up']" in notice
    caplog.clear()
    groups = [{"match": "0.*", "name": "Muon"}, {"match": "*.experts.*"}]
    assert optimizers_by_name(with_experts(), groups) == kinds
    assert not caplog.messages


def train_experts(dim=None):
    model, plain = with_experts(), with_experts()
    matrices = [nn.Parameter(m.clone()) for stack in plain[0].experts.values() for m in stack.data]
    if dim is not None:
        mesh = init_device_mesh("cpu", (3,))  # Four experts leave the last rank none.
        fully_shard(model[0].experts, mesh=mesh, shard_placement_fn=lambda _: Shard(dim))
    groups = [{"match": ["0.*", "*.experts.*"], "name": "Muon", "lr": 0.1}]
    ours, theirs = build_optimizer(model, {"groups": groups}), torch.optim.Muon(matrices, lr=0.1)
    stacks = list(model[0].experts.values())
    for _ in range(3):
        grads = [torch.randn(stack.shape) for stack in stacks]
        for stack, grad in zip(stacks, grads, strict=True):
            stack.grad = grad if dim is None else distribute_tensor(grad, mesh, stack.placements)
        for matrix, grad in zip(matrices, [*grads[0], *grads[1]], strict=True):
            matrix.grad = grad
        ours.step()
        ours.load_state_dict(ours.state_dict())
        theirs.step()
    found = [m for stack in stacks for m in (stack if dim is None else stack.full_tensor())]
    torch.testing.assert_close(found, matrices, rtol=0, atol=0)


@needs_muon
def test_a_glob_for_the_experts_gives_each_the_update_of_torchs_muon(caplog):
    train_experts()
    assert not caplog.messages


def train_sharded_experts():
    train_experts(0)
    train_experts(1)


@needs_muon
def test_sharded_experts_get_the_same_updates():
    run_ranks(train_sharded_experts, 3)


def step_on_given_gradients(model, optimizers, steps):
    """A backward pass under FSDP2 would round unlike one without it."""
    for step in steps:
        torch.manual_seed(step)
        for p in model.parameters():
            grad, mesh = torch.randn(p.shape), getattr(p, "device_mesh", None)
            p.grad = distribute_tensor(grad, mesh, p.placements) if mesh else grad
        for optimizer in optimizers:
            optimizer.step()


def train_sharded():
    results, meshes = [], init_device_mesh("cpu", (3, 1), mesh_dim_names=("three", "one"))
    for mesh in meshes["three"], meshes["one"]:
        model = network().append(nn.Linear(15, 33))  # Wide enough for the CPU's vector code.
        fully_shard(model[1], mesh=mesh)
        fully_shard(model, mesh=mesh)
        killed, resumed = build_optimizer(model, CONFIG), build_optimizer(model, CONFIG)
        step_on_given_gradients(model, [killed], range(4))
        resumed.load_state_dict(killed.state_dict())
        step_on_given_gradients(model, [resumed], range(4, 8))
        results.append({name: p.full_tensor() for name, p in model.state_dict().items()})
    return results


@needs_muon
def test_under_fsdp2_the_updates_are_the_plain_optimizers_on_any_number_of_ranks():
    on_three, on_one = run_ranks(train_sharded, 3)[0]
    torch.testing.assert_close(on_three, on_one, rtol=0, atol=0)
    plain = network().append(nn.Linear(15, 33))
    step_on_given_gradients(plain, plain_pair(plain), range(8))
    # The plain AdamW rounds each tensor's last elements in another way.
    torch.testing.assert_close(on_three, dict(plain.state_dict()), rtol=0, atol=1e-6)
    assert torch.equal(on_three["1.weight"], plain[1].weight)
