"""load_weights on a Checkpointer's folders."""

import pytest
import torch
from torch import nn
from weights_support import assert_holds, assert_unchanged, small_net, values_for

from tk_ckpt import Checkpointer, load_weights


def trained(seed):
    model = small_net()
    model.load_state_dict(values_for(model, seed))
    return model.to(memory_format=torch.channels_last)


def save(folder, step, **state):
    with Checkpointer(folder, state) as checkpoints:
        checkpoints.save(step)
    return folder / f"step-{step:09}"


@pytest.mark.parametrize("name", ["model", "classifier"])
def test_a_folder_stands_for_its_newest_checkpoint(name, tmp_path):
    others = {"rng": {"cpu": torch.get_rng_state()}, "loss": torch.ones(()), "epoch": 1}
    first = save(tmp_path, 1, **{name: nn.DataParallel(trained(1))}, **others)
    save(tmp_path, 2, **{name: trained(2)}, **others)
    for source, seed in ((tmp_path, 2), (first, 1)):
        model = small_net()
        report = load_weights(model, source, strict=True)
        assert_holds(model, trained(seed).state_dict())
        assert f"step-00000000{seed}" in str(report)


def test_a_runs_folder_stands_for_its_newest_checkpoint(tmp_path, caplog):
    save(tmp_path / "checkpoints", 1, model=trained(1))
    (tmp_path / "config.json").write_text("{}")
    model = small_net()
    load_weights(model, tmp_path, strict=True)
    assert_holds(model, trained(1).state_dict())
    assert not caplog.records

    torch.save(trained(2).state_dict(), tmp_path / "pretrained.pt")
    with pytest.raises(ValueError, match="holds both pretrained.pt and checkpoints"):
        load_weights(model, tmp_path)
    for name, seed in ("pretrained.pt", 2), ("checkpoints", 1):
        load_weights(model, tmp_path / name, strict=True)
        assert_holds(model, trained(seed).state_dict())


def test_key_chooses_the_entry(tmp_path):
    average = {"module": trained(2).state_dict(), "updates": torch.tensor(3)}
    save(tmp_path, 1, student=trained(1), teacher=average)
    model = small_net(9)
    with pytest.raises(ValueError, match="student.*teacher"):
        load_weights(model, tmp_path)
    assert load_weights(model, tmp_path, key="teacher").mismatched == ["fc.weight", "fc.bias"]
    assert torch.equal(model.conv.weight, trained(2).conv.weight)


class Labelled(nn.Linear):
    def get_extra_state(self):
        return self.labels

    def set_extra_state(self, state):
        self.labels = state


def test_extra_state_ties_and_empty_tensors_load(tmp_path):
    def build(labels):
        model = nn.Sequential(Labelled(2, 2), nn.Linear(2, 2))
        model[0].labels, model[1].weight = labels, model[0].weight
        model.register_buffer("empty", torch.zeros(0))
        return model

    saved, model = build({"names": ["a"], "counts": torch.tensor([4])}), build(None)
    load_weights(model, save(tmp_path, 1, model=saved), strict=True)
    assert_holds(model[1], saved[1].state_dict())
    assert model[0].labels == saved[0].labels


def test_a_sparse_buffer_loads(tmp_path):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    saved.register_buffer("graph", torch.eye(2).to_sparse())
    model.register_buffer("graph", torch.zeros(2, 2).to_sparse())
    load_weights(model, save(tmp_path, 1, model=saved), strict=True)
    assert torch.equal(model.graph.to_dense(), torch.eye(2))


def test_a_damaged_checkpoint_is_refused_before_anything_is_loaded(tmp_path):
    [file] = save(tmp_path, 1, model=trained(1)).glob("*.safetensors")
    data, model = file.read_bytes(), small_net()
    for damaged in (data[:-1] + bytes([data[-1] ^ 1]), data[:-1]):
        file.write_bytes(damaged)
        with assert_unchanged(model), pytest.raises(ValueError, match="damaged"):
            load_weights(model, tmp_path)
