"""The layouts, formats and folders that load_weights reads."""

import pickle
from argparse import Namespace
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from weights_support import (
    assert_holds,
    edit_records,
    prefixed,
    save_legacy,
    save_shards,
    small_net,
    values_for,
)

from tk_ckpt import load_weights

WEIGHTS, OTHER = values_for(small_net(), 0), values_for(small_net(), 1)
OPTIMIZER = {"state": {0: {"momentum_buffer": torch.ones(2)}}, "param_groups": [{"lr": 0.1}]}


class Config:
    def __init__(self):
        self.history = np.arange(3.0)


class AttributeDict(dict):
    pass


LAYOUTS = {
    "top level": (WEIGHTS, {}),
    "Lightning": (
        {
            "state_dict": prefixed("net.", WEIGHTS),
            "callbacks": {"ModelCheckpoint": {"best": torch.tensor(0.5), "last": torch.ones(())}},
            "optimizer_states": [OPTIMIZER],
            "hyper_parameters": AttributeDict(config=Config(), activation=nn.ReLU),
        },
        {"rename": {"net": ""}},
    ),
    "timm": (
        {"state_dict_ema": OTHER, "state_dict": WEIGHTS, "args": Namespace(lr=0.1)},
        {},
    ),
    "timm's average": (
        {"state_dict": OTHER, "state_dict_ema": WEIGHTS},
        {"key": "state_dict_ema"},
    ),
    "DINO": (
        {
            "student": prefixed("module.backbone.", OTHER),
            "teacher": prefixed("backbone.", WEIGHTS) | {"head.w": torch.ones(1)},
            "dino_loss": {"center": torch.zeros(3)},
            "args": Namespace(arch="vit"),
        },
        {"key": "teacher", "drop": "head", "rename": {"backbone.": ""}},
    ),
    "SwAV": ({"epoch": 3, "state_dict": prefixed("module.", WEIGHTS), "optimizer": OPTIMIZER}, {}),
    "MoCo": (
        {
            "state_dict": prefixed("module.encoder_q.", WEIGHTS)
            | prefixed("module.encoder_k.", OTHER)
            | {"module.queue": torch.ones(2)}
        },
        {"drop": ["encoder_k", "queue"], "rename": {"module.encoder_q.": ""}},
    ),
    "detectron2": ({"model": WEIGHTS, "trainer": {"iteration": 1}, "__author__": "x"}, {}),
    "pycls": ({"model_state": WEIGHTS, "optimizer_state": OPTIMIZER, "err": np.float32(1)}, {}),
    "mmengine": (
        {"meta": {"seed": np.int64(1)}, "state_dict": WEIGHTS, "message_hub": {"log": Config()}},
        {},
    ),
    "torch's tutorial": ({"model_state_dict": WEIGHTS, "loss": torch.tensor(1.0)}, {}),
    "a name of its own": ({"mine": WEIGHTS, "rng": torch.get_rng_state(), "o": OPTIMIZER}, {}),
    "nested": ({"state": {"model": WEIGHTS, "step": 1}}, {}),
    "nested, by key": ({"model": {"a": OTHER, "b": WEIGHTS}}, {"key": "model.b"}),
    "a dict subclass": (AttributeDict(model=AttributeDict(WEIGHTS), ema=OTHER), {}),
    "arrays": ({"model": {name: value.numpy() for name, value in WEIGHTS.items()}}, {}),
}


def assert_loads(source, **options):
    model = small_net()
    assert load_weights(model, source, strict=True, **options).loaded == list(WEIGHTS)
    assert_holds(model, WEIGHTS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_producers_layout_loads_from_memory_and_from_either_format(layout, tmp_path):
    contents, options = LAYOUTS[layout]
    assert_loads(contents, **options)
    for save in (torch.save, save_legacy):
        for protocol in (2, 4):
            save(contents, tmp_path / "file", pickle_protocol=protocol)
            assert_loads(tmp_path / "file", **options)


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_a_whole_pickled_module_gives_its_weights(save, tmp_path):
    saved = small_net()
    saved.load_state_dict(WEIGHTS)
    saved.register_buffer("cache", torch.ones(1), persistent=False)
    for contents in (saved, nn.DataParallel(saved), {"model": saved, "ema": None}):
        save(contents, tmp_path / "file")
        assert_loads(tmp_path / "file")


@pytest.mark.parametrize("names", [("teacher", "student"), ("a", "b"), ("ema", "mine")])
def test_several_candidates_ask_for_key(names):
    with pytest.raises(ValueError, match=f"{names[0]}.*{names[1]}.*`key`"):
        load_weights(small_net(), dict.fromkeys(names, WEIGHTS))


def test_a_wrong_key_lists_the_right_ones():
    with pytest.raises(ValueError, match="key='teachr'.*'teacher'"):
        load_weights(small_net(), {"teacher": WEIGHTS, "epoch": 1}, key="teachr")
    with pytest.raises(ValueError, match="key='model'.*'conv.weight'"):
        load_weights(small_net(), WEIGHTS, key="model")


def test_a_file_saved_on_a_gpu_loads_without_one(tmp_path):
    def move(records):
        assert b"X\x03\x00\x00\x00cpu" in records["data.pkl"]
        records["data.pkl"] = records["data.pkl"].replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:7")

    torch.save(WEIGHTS, tmp_path / "file")
    edit_records(tmp_path / "file", move)
    assert_loads(tmp_path / "file")


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors", "w.json", "wéights 1"])
@pytest.mark.parametrize("save", [torch.save, save_legacy, save_file])
def test_the_contents_decide_the_format_not_the_extension(save, name, tmp_path):
    save(WEIGHTS, tmp_path / "saved")
    assert_loads(str((tmp_path / "saved").rename(tmp_path / name)))


def test_every_safetensors_dtype_keeps_its_bits(tmp_path):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn"
    model, weights = nn.Module(), {"empty": torch.zeros(0, 3), "scalar": torch.tensor(2.0)}
    weights |= {f"a_{n}": torch.arange(3.0).to(getattr(torch, n)) for n in names.split()}
    for name, tensor in weights.items():
        model.register_buffer(name, torch.zeros_like(tensor))
    save_file(weights, tmp_path / "file")
    load_weights(model, tmp_path / "file", strict=True)
    for name, tensor in weights.items():
        assert getattr(model, name).float().tolist() == tensor.float().tolist()


@pytest.mark.parametrize("code", [">f4", ">f8", "<f2", ">i4", ">u2", "g", "?"])
def test_arrays_of_any_byte_order_type_and_layout_keep_their_values(code, tmp_path):
    values = [[1, 0, 1], [0, 0, 1]] if code == "?" else [[1, 2, 3], [4, 5, 300]]
    array = np.array(values, code)
    for laid_out in array, np.asfortranarray(array), array[::-1].copy()[::-1]:
        torch.save({"weight": laid_out}, tmp_path / "file")
        np.savez(tmp_path / "file.npz", weight=laid_out)
        with np.load(tmp_path / "file.npz") as archive:
            for source in {"weight": laid_out}, tmp_path / "file", archive:
                load_weights(model := nn.Linear(3, 2, bias=False), source, strict=True)
                assert model.weight.tolist() == values
    with pytest.raises(ValueError, match="numpy.load of an .npz"):
        load_weights(model, tmp_path / "file.npz")


def test_names_that_save_model_left_out_fill_an_untied_model(tmp_path):
    def pair():
        return nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))

    tied, model = pair(), pair()
    tied[1].weight = tied[0].weight
    save_model(tied, str(tmp_path / "file"))
    load_weights(model, tmp_path / "file", strict=True)
    assert_holds(model, tied.state_dict())


@pytest.mark.parametrize(
    "options", [{}, {"save": torch.save, "name": "pytorch_model", "suffix": "bin"}]
)
def test_shards_load_from_their_index_or_folder(options, tmp_path):
    index = save_shards(WEIGHTS, tmp_path, **options)
    (tmp_path / "config.json").write_text("{}")
    torch.save(Namespace(), tmp_path / "training_args.bin")
    assert_loads(index)
    assert_loads(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows_loads(encoding, tmp_path):
    index = save_shards(WEIGHTS, tmp_path)
    index.write_text("\n" + index.read_text(), encoding=encoding, newline="\r\n")
    assert_loads(index)


def test_a_hugging_face_cache_loads_through_its_links(tmp_path):
    snapshot = tmp_path / "snapshots" / "0123abc"
    index = save_shards(WEIGHTS, snapshot)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(f"../../blobs/{number}")
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("0123abc")
    for source in (index, snapshot, tmp_path):
        assert_loads(source)


def test_a_folder_prefers_safetensors_and_asks_when_in_doubt(tmp_path):
    torch.save(OTHER, tmp_path / "pytorch_model.bin")
    save_file(WEIGHTS, tmp_path / "a.safetensors")
    (tmp_path / "._a.safetensors").write_bytes(b"macOS")
    assert_loads(tmp_path)
    save_file(OTHER, tmp_path / "b.safetensors")
    with pytest.raises(ValueError, match="several.*a.safetensors, b.safetensors"):
        load_weights(small_net(), tmp_path)


def test_neither_the_source_nor_the_file_is_changed_or_kept(tmp_path):
    source = OrderedDict(prefixed("module.", WEIGHTS))
    before = pickle.dumps(list(source))
    model = small_net()
    load_weights(model, source)
    model.fc.weight.data.zero_()
    assert pickle.dumps(list(source)) == before
    assert source["module.fc.weight"].all()

    torch.save(WEIGHTS, tmp_path / "file")
    load_weights(model, tmp_path / "file")
    (tmp_path / "file").write_bytes(b"")
    assert_holds(model, WEIGHTS)
