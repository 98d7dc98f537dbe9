"""Modules, optimizers, schedulers and other stateful objects."""

import pytest
import torch
from ckpt_support import (
    Box,
    bits,
    contents,
    data_files,
    folder,
    loaded,
    network,
    restore,
    save,
    train,
    training,
)
from torch import nn
from torch.optim import lr_scheduler


def test_a_fresh_optimizer_gets_its_moments_and_the_next_step_has_the_same_bits(tmp_path):
    state = train(training(), range(3))
    save(tmp_path, state, 3)
    fresh = training(seed=1)
    assert restore(tmp_path, fresh) == 3
    assert {moments["step"].item() for moments in fresh["optimizer"].state.values()} == {3}
    assert bits(contents(train(fresh, [3]))) == bits(contents(train(state, [3])))


def test_an_entry_that_the_checkpoint_lacks_raises_unless_it_is_skipped(tmp_path):
    save(tmp_path, {"model": network(), "extra": 1})
    state = training(seed=1)
    before = contents(state)
    with pytest.raises(ValueError, match=r"no entry 'optimizer'.*skip=\['optimizer'\]"):
        restore(tmp_path, state)
    with pytest.raises(ValueError, match="skip names 'optimiser'"):
        restore(tmp_path, state, skip=["optimiser"])
    assert bits(contents(state)) == bits(before)
    restore(tmp_path, state, skip="optimizer")
    assert bits(state["model"].state_dict()) == bits(network().state_dict())


@pytest.mark.parametrize(
    ("name", "other", "message"),
    [
        ("model", lambda: network(width=8), r"0.weight has shape \(8, 5\).*saved as \(7, 5\)"),
        ("model", lambda: network()[:2], "the module lacks 3.weight"),
        ("model", lambda: network().to("meta"), "'model/0.weight'.*meta"),
        ("optimizer", lambda: training(width=8)["optimizer"], r"\(8, 5\) but was saved as \(7, 5"),
        ("optimizer", lambda: torch.optim.SGD(network()[0].parameters()), r"\[2\].*\[6\]"),
        ("tensor", lambda: torch.zeros(1, 3), r"'tensor' has shape \(1, 3\).*saved as \(3,\)"),
        ("nested", lambda: {"w": torch.zeros(1)}, "'nested/w' has shape"),
    ],
)
def test_another_shape_raises_and_changes_nothing(tmp_path, name, other, message):
    def state(seed):
        numbers = torch.full((3,), seed)
        return {"box": Box(seed), **training(seed), "tensor": numbers, "nested": {"w": numbers + 1}}

    save(tmp_path, state(0))  # The optimizer has not stepped, so its state has no shapes.
    fresh = state(1)
    before = contents(fresh)
    with pytest.raises(ValueError, match=message):
        restore(tmp_path, fresh | {name: other()})
    assert bits(contents(fresh)) == bits(before)


class Refusing(nn.Linear):
    """Fails half-way through its own loading."""

    def _load_from_state_dict(self, state, prefix, *args):
        super()._load_from_state_dict(state, prefix, *args)
        if self.bias.item() == 0:
            raise ZeroDivisionError("no zero bias")


def test_an_object_whose_own_loading_fails_leaves_all_the_others_unchanged(tmp_path):
    def state(seed):
        made = train(training(seed), range(seed + 1))
        made["scheduler"] = lr_scheduler.StepLR(made["optimizer"], seed + 1)
        made |= {"box": Box(torch.rand(2)), "count": seed, "last": Refusing(1, 1)}
        nn.init.constant_(made["last"].bias, seed)
        return made

    save(tmp_path, state(0))
    fresh = state(1)
    before = contents(fresh)
    with pytest.raises(ZeroDivisionError, match="'last': no zero bias"):
        restore(tmp_path, fresh)
    assert bits(contents(fresh)) == bits(before)


def test_float32_moments_of_bfloat16_parameters_keep_their_bits(tmp_path):
    def optimizer():
        return torch.optim.SGD([nn.Parameter(torch.ones(3, dtype=torch.bfloat16))])

    old, new = optimizer(), optimizer()
    moments = {"m": torch.rand(3), "codes": [torch.tensor([200], dtype=torch.uint8)], "by": "text"}
    old.state[old.param_groups[0]["params"][0]] = moments
    save(tmp_path, {"optimizer": old})
    restore(tmp_path, {"optimizer": new})
    assert bits(new.state_dict()) == bits(old.state_dict())


@pytest.mark.parametrize("saved", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("restored", [torch.channels_last, torch.contiguous_format])
def test_moments_take_the_memory_format_of_their_parameters(tmp_path, saved, restored):
    def state(layout):
        model = nn.Conv2d(3, 4, 2).to(memory_format=layout)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), fused=True)}

    old, new = state(saved), state(restored)
    old["model"](torch.randn(1, 3, 4, 4)).sum().backward()
    old["optimizer"].step()
    save(tmp_path, old)
    restore(tmp_path, new)
    weight = new["model"].weight
    assert weight.is_contiguous(memory_format=restored)
    assert new["optimizer"].state[weight]["exp_avg"].stride() == weight.stride()
    assert bits(contents(new)) == bits(contents(old))


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(1000, 50), nn.Linear(50, 1000, bias=False))
        model[1].weight = model[0].weight
        return model

    old, new = tied(), tied()
    save(tmp_path, {"model": old})
    assert data_files(folder(tmp_path, 1))[0].stat().st_size < 201_000
    restore(tmp_path, {"model": new})
    assert new[1].weight is new[0].weight
    assert torch.equal(new[1].weight, old[0].weight)
    plain = loaded(tmp_path, "model")
    assert plain["0.weight"] is plain["1.weight"]


class Versioned(nn.Module):
    _version = 7

    def __init__(self, note=None):
        super().__init__()
        self.module = nn.Linear(2, 2)  # A real attribute of that name.
        self.note, self.loaded_version = note, None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *args)


WRAPPERS = {
    "bare": lambda part: nn.Sequential(part),
    "compiled": lambda part: torch.compile(nn.Sequential(part), backend="eager"),
    "inner": lambda part: nn.DataParallel(nn.Sequential(torch.compile(part, backend="eager"))),
}


@pytest.mark.parametrize("saved", WRAPPERS)
@pytest.mark.parametrize("restored", WRAPPERS)
def test_keys_lose_real_wrappers_only_and_modules_get_their_metadata(tmp_path, saved, restored):
    old, new = Versioned({"seen": (1, 2)}), Versioned()
    save(tmp_path, {"model": WRAPPERS[saved](old)})
    assert list(loaded(tmp_path, "model")) == ["0._extra_state", "0.module.weight", "0.module.bias"]
    restore(tmp_path, {"model": WRAPPERS[restored](new)})
    assert bits(new.state_dict()) == bits(old.state_dict())
    assert new.loaded_version == 7


@pytest.mark.filterwarnings("ignore:.torch.jit.script. is deprecated")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_torchscript_module_is_restored(tmp_path):
    old, new = (torch.jit.script(network(seed)) for seed in (0, 1))
    save(tmp_path, {"model": old, "empty": old[2]})
    restore(tmp_path, {"model": new, "empty": new[2]})
    assert bits(new.state_dict()) == bits(old.state_dict())


def test_a_lazy_module_takes_its_shapes_from_the_checkpoint(tmp_path):
    old, new = nn.Linear(3, 2), nn.LazyLinear(2)
    save(tmp_path, {"model": old})
    restore(tmp_path, {"model": new})
    assert torch.equal(new.weight, old.weight)


SCHEDULERS = [
    lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=3),
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [4]
    ),
]


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("make", SCHEDULERS)
def test_stock_schedulers_a_grad_scaler_and_a_generator_resume_exactly(tmp_path, make):
    def state(seed):
        made = training(seed)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        generator = torch.Generator().manual_seed(seed)
        return {"scheduler": make(made["optimizer"]), **made, "scaler": scaler, "rng": generator}

    def run(state, steps):
        scheduler, scaler = state["scheduler"], state["scaler"]
        for _ in range(steps):
            state["optimizer"].zero_grad()
            loss = state["model"](torch.randn(4, 5, generator=state["rng"])).square().mean()
            scaler.scale(loss).backward()
            scaler.step(state["optimizer"])
            scaler.update()
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        return bits(contents({name: state[name] for name in ("model", "optimizer", "scaler")}))

    old, new = state(0), state(1)
    run(old, 3)
    save(tmp_path, old)
    restore(tmp_path, new)
    assert run(new, 4) == run(old, 4)


def test_objects_inside_dicts_and_lists_are_restored_in_place(tmp_path):
    old = train(training(), [0])
    save(tmp_path, {"gan": {"nets": (old["model"],), "optimizers": [old["optimizer"]], "round": 4}})
    new = training(seed=1)
    gan = {"nets": (new["model"],), "optimizers": [new["optimizer"]]}
    restore(tmp_path, {"gan": gan})
    assert bits(contents(new)) == bits(contents(old))
    assert gan["round"] == 4
    with pytest.raises(ValueError, match="nothing for 'gan/critic'"):
        restore(tmp_path, {"gan": {"critic": network()}})
