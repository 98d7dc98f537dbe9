"""Models, files and checks shared by the tests of load_weights."""

import contextlib
import json
import os
import pickle
import zipfile

import torch
from safetensors.torch import save_file
from torch import nn


def small_net(classes=5):
    layers = {"conv": nn.Conv2d(1, 2, 3), "bn": nn.BatchNorm2d(2), "fc": nn.Linear(2, classes)}
    return nn.ModuleDict(layers)


def tree(*names):
    """Return a module with a parameter of two zeros under each of the dotted names."""
    root = nn.Module()
    for name in names:
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, nn.Parameter(torch.zeros(2)))
    return root


def values_for(model, seed=0):
    """Return a state dict that fits the model, and that it does not hold."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (1 + 9 * torch.rand(tensor.shape, generator=generator)).to(tensor.dtype)
        for name, tensor in model.state_dict().items()
    }


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def snapshot(model):
    state = model.state_dict()
    return {name: value.clone() for name, value in state.items() if torch.is_tensor(value)}


def assert_holds(model, weights):
    torch.testing.assert_close(snapshot(model), dict(weights), rtol=0, atol=0)


@contextlib.contextmanager
def assert_unchanged(model):
    before = snapshot(model)
    yield
    assert_holds(model, before)


def save_shards(weights, folder, *, save=save_file, name="model", suffix="safetensors", count=3):
    """Write the weights as Hugging Face does, and return the index."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [f"{name}-{i + 1:05}-of-{count:05}.{suffix}" for i in range(count)]
    weight_map = {key: files[i % count] for i, key in enumerate(weights)}
    for file in files:
        save({key: weights[key] for key in weights if weight_map[key] == file}, folder / file)
    index = folder / f"{name}.{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return index


def save_legacy(contents, path, **options):
    torch.save(contents, path, _use_new_zipfile_serialization=False, **options)


def edit_records(path, edit, compression=zipfile.ZIP_STORED):
    """Zip a torch.save file again, after `edit` has changed its dict of records."""
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    edit(records)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(f"archive/{name}", data)


def save_instructions(instructions, path):
    """Write a torch.save file with these pickle instructions, and four floats as storage 0."""
    torch.save(torch.zeros(4), path)
    edit_records(path, lambda r: r.update({"data.pkl": b"\x80\x04" + instructions + pickle.STOP}))


class Reduces:
    """Pickles as the call that it is given."""

    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def marker_makers(marker):
    """Return objects that create the file `marker` when they are unpickled."""
    return [
        Reduces(os.mknod, (str(marker),)),
        Reduces(exec, (f"open({str(marker)!r}, 'w').close()",)),
        Reduces(type(marker).touch, (marker,)),
        Reduces(pickle.loads, (pickle.dumps(Reduces(os.mknod, (str(marker),))),)),
        Reduces(torch._tensor._rebuild_from_type_v2, (os.mknod, int, (str(marker),), {})),
    ]
