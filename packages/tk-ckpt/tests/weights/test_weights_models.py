"""Tied, lazy and meta tensors, and modules that take part in their own loading."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from weights_support import assert_holds, assert_unchanged, small_net, values_for

from tk_ckpt import load_weights


@pytest.fixture(params=["mapping", "file"])
def source(request, tmp_path):
    """Return a function that turns a state dict into a source."""

    def save(weights):
        torch.save(weights, tmp_path / "weights.pt")
        return tmp_path / "weights.pt"

    return save if request.param == "file" else lambda weights: weights


def tied():
    model = nn.ModuleDict({"embed": nn.Embedding(3, 2), "head": nn.Linear(2, 3, bias=False)})
    model.head.weight = model.embed.weight
    return model


@pytest.mark.parametrize("names", [["embed"], ["head"], ["embed", "head"]])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_need_one_name_and_stay_tied(names, device, source):
    with torch.device(device):
        model = tied()
    value = torch.tensor([[1.0, 2], [3, 4], [5, torch.nan]])
    report = load_weights(model, source({f"{n}.weight": value.clone() for n in names}), strict=True)
    assert sorted(report.loaded) == ["embed.weight", "head.weight"]
    assert model.head.weight is model.embed.weight
    torch.testing.assert_close(model.head.weight.data, value, equal_nan=True)


def test_two_values_for_one_tied_weight_are_refused_unless_one_is_named(source):
    model, weights = tied(), values_for(tied())
    with assert_unchanged(model), pytest.raises(ValueError, match="two values.*embed.weight"):
        load_weights(model, source(weights))
    report = load_weights(model, source(weights), ignore="embed")
    assert (report.loaded, report.mismatched) == (["head.weight"], ["embed.weight"])
    assert "tied to head.weight" in str(report)
    assert torch.equal(model.head.weight, weights["head.weight"])
    load_weights(model, source(weights), drop="head", strict=True)
    assert torch.equal(model.head.weight, weights["embed.weight"])


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float8_e4m3fn, "weight_scale_inv"), (torch.int8, "SCB")]
)
def test_quantized_values_do_not_load_without_their_scales(dtype, scale, source):
    model = small_net()
    weights = values_for(model)
    weights["fc.weight"] = weights["fc.weight"].to(dtype)
    with assert_unchanged(model), pytest.raises(ValueError, match=f"quantized.*fc.{scale}"):
        load_weights(model, source(weights | {f"fc.{scale}": torch.ones(5)}))
    load_weights(model, source(weights), strict=True)  # With no scale, they are plain numbers.
    assert torch.equal(model.fc.weight, weights["fc.weight"].float())


def test_parameters_keep_their_identity_dtype_and_memory_format(source):
    model = small_net().to(torch.bfloat16, memory_format=torch.channels_last).requires_grad_(False)
    before = [(id(p), p.data_ptr(), p.stride(), p.requires_grad) for p in model.parameters()]
    weights = values_for(small_net())
    load_weights(model, source(weights), strict=True)
    assert [
        (id(p), p.data_ptr(), p.stride(), p.requires_grad) for p in model.parameters()
    ] == before
    assert torch.equal(model.conv.weight, weights["conv.weight"].bfloat16())


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("text", "a str in the source"),
        (torch.ones(5, device="meta"), "in the source"),
        (torch.ones(5, dtype=torch.complex64), "complex64 in the source"),
        (torch.ones(5).to_sparse(), "sparse_coo in the source"),
        (torch.ones(1), r"(1,) in the source, (5,) in the model"),
    ],
)
def test_a_value_that_cannot_be_copied_is_a_mismatch(value, reason, source):
    model = small_net()
    weights, bias = values_for(model), model.fc.bias.detach().clone()
    report = load_weights(model, source(weights | {"fc.bias": value}))
    assert report.mismatched == ["fc.bias"]
    assert reason in str(report)
    assert_holds(model, weights | {"fc.bias": bias})


def test_a_subclass_of_parameter_keeps_its_class(source):
    class Marked(nn.Parameter):
        pass

    model = small_net()
    model.fc.weight = Marked(torch.zeros(5, 2))
    weights = values_for(model)
    load_weights(model, source(weights), strict=True)
    assert type(model.fc.weight) is Marked
    assert_holds(model, weights)


def test_a_copy_that_torch_refuses_changes_nothing():
    model = small_net()
    model.fc.register_buffer("expanded", torch.zeros(1).expand(3))
    with assert_unchanged(model), pytest.raises(RuntimeError, match="single memory location"):
        load_weights(model, values_for(model))


def test_old_batchnorm_without_a_counter_is_no_gap_but_an_absent_one_is():
    model = small_net()
    weights = values_for(model)
    del weights["bn.num_batches_tracked"]
    assert load_weights(model, weights, strict=True).loaded == list(weights)
    missing = load_weights(model, weights, drop="bn").missing
    assert missing == [f"bn.{name}" for name in model.bn.state_dict()]


def test_meta_tensors_become_real_and_the_rest_are_named(source):
    def build():
        return nn.ModuleDict({"net": small_net(), "rnn": nn.GRU(2, 2), "new": nn.Linear(1, 1)})

    trained = build()
    with torch.device("meta"):
        model = build()
    weights = source(trained.state_dict())
    with pytest.raises(ValueError, match="strict"):
        load_weights(model, weights, drop="new", strict=True)
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    report = load_weights(model, weights, drop="new")
    assert "after to_empty(): new.weight, new.bias" in str(report)
    assert_holds(model.net, trained.net.state_dict())
    assert torch.equal(model.rnn(torch.ones(3, 2))[0], trained.rnn(torch.ones(3, 2))[0])


def test_lazy_modules_take_their_shapes_from_the_source_unless_the_load_fails(source):
    trained = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).eval()
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()).eval()
    with pytest.raises(ValueError, match="strict"):
        load_weights(model, source(trained.state_dict() | {"extra": torch.ones(1)}), strict=True)
    assert model[0].has_uninitialized_params()
    assert model[1].has_uninitialized_params()
    load_weights(model, source(trained.state_dict()), strict=True)
    assert torch.equal(model(torch.ones(1, 3)), trained(torch.ones(1, 3)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_loads():
    model = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    weights = values_for(model)
    load_weights(model, weights, strict=True)
    assert_holds(model, weights)


class Vocabulary(nn.Linear):
    def __init__(self, words):
        super().__init__(2, 2)
        self.words = {"list": words, "counts": torch.ones(len(words))}

    def get_extra_state(self):
        return self.words

    def set_extra_state(self, state):
        self.words.update(state)
        if not state["list"]:
            raise LookupError("no words")


def test_extra_state_loads_and_is_taken_back_after_an_error(source, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), Vocabulary(["old"]))
    empty = nn.Sequential(nn.Linear(2, 2), Vocabulary([]))
    with assert_unchanged(model), pytest.raises(LookupError, match="no words"):
        load_weights(model, source(empty.state_dict()))
    assert model[1].words["list"] == ["old"]

    trained = nn.Sequential(nn.Linear(2, 2), Vocabulary(["a", "b"]))
    report = load_weights(model, source(trained.state_dict()), strict=True)
    (tmp_path / "weights.pt").write_bytes(b"")
    assert report.loaded == list(trained.state_dict())
    assert model[1].words["list"] == ["a", "b"]
    assert model[1].words["counts"].tolist() == [1, 1]


def test_a_pre_hook_may_rename_reshape_and_edit_but_not_the_file(tmp_path):
    def upgrade(module, state, prefix, *_):
        for index in range(3):
            state[f"{index}.weight"] = state.pop(f"old{index}").t()
            state[f"{index}.weight"].data.mul_(2)

    model = nn.Sequential(*(nn.Linear(1024, 2048, bias=False) for _ in range(3)))
    model.register_load_state_dict_pre_hook(upgrade)
    weights = {f"old{index}": torch.rand(1024, 2048) for index in range(3)}
    save_file(weights, tmp_path / "file")
    data = (tmp_path / "file").read_bytes()
    load_weights(model, tmp_path / "file", strict=True)
    assert_holds(model, {f"{index}.weight": 2 * weights[f"old{index}"].t() for index in range(3)})
    assert (tmp_path / "file").read_bytes() == data


def test_torchs_own_hook_upgrades_old_weight_norm_keys():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(2, 1, bias=False))
    old = {"weight_g": torch.tensor([[10.0]]), "weight_v": torch.tensor([[3.0, 4.0]])}
    load_weights(model, old, strict=True)
    torch.testing.assert_close(model.weight, torch.tensor([[6.0, 8.0]]))


def test_a_post_hook_runs_once_sees_the_weights_and_may_excuse_a_gap(source):
    def hook(module, keys):
        seen.append(module.fc.weight.clone())
        keys.missing_keys.remove("fc.bias")

    model, seen = small_net(), []
    model.register_load_state_dict_post_hook(hook)
    weights = values_for(model)
    load_weights(model, source(weights), drop="fc.bias", strict=True)
    assert [tensor.tolist() for tensor in seen] == [weights["fc.weight"].tolist()]


def test_a_failing_post_hook_leaves_even_a_large_model_unchanged():
    model = nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(3)), nn.BatchNorm1d(2))
    model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with assert_unchanged(model), pytest.raises(ZeroDivisionError):
        load_weights(model, values_for(model))


class Growing(nn.Module):
    """Takes the saved table's size, and caches its sum."""

    _version = 7

    def __init__(self, size):
        super().__init__()
        self.register_buffer("table", torch.ones(size))
        self.total = self.loaded_version = None

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.table.resize_(state[f"{prefix}table"].shape)
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.total, self.loaded_version = self.table.sum().item(), metadata.get("version")


def test_a_modules_own_loader_runs_with_its_saved_version_and_is_taken_back(source):
    model = nn.ModuleDict({"new": Growing(1)})
    weights = source(nn.ModuleDict({"old": Growing(5), "fc": nn.Linear(1, 1)}).state_dict())
    with assert_unchanged(model), pytest.raises(ValueError, match="strict"):
        load_weights(model, weights, rename={"old": "new"}, strict=True)
    assert model.new.total is None
    assert load_weights(model, weights, rename={"old": "new"}).loaded == ["new.table"]
    assert (model.new.total, model.new.loaded_version) == (5, 7)


class Scaled(nn.Module):
    """Saves a plain attribute, and takes it out of the state dict, as quantized modules do."""

    scale = 1.0

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[f"{prefix}scale"] = torch.tensor(self.scale)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.scale = float(state.pop(f"{prefix}scale"))
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_key_that_a_loader_consumes_counts_as_loaded(source):
    model = Scaled()
    assert load_weights(model, source({"scale": torch.tensor(3.0)}), strict=True).loaded == [
        "scale"
    ]
    assert model.scale == 3


def test_a_hooks_complaint_is_an_error():
    model = small_net()
    model.fc.register_load_state_dict_pre_hook(lambda *arguments: arguments[-1].append("Too old."))
    with assert_unchanged(model), pytest.raises(ValueError, match="Too old"):
        load_weights(model, values_for(model))
