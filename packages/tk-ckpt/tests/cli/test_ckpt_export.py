"""tk-ckpt export. tests/integration/test_hugging_face.py opens its folders with transformers."""

import itertools
import json
import random
import re
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ckpt_support import bits, data_files, flip, folder, save
from cli_support import files_in, killed_at, run
from safetensors.torch import load_file, save_file
from torch import nn

from ranks import run_alone
from tk_ckpt import load_weights
from tk_ckpt._cli.export import layout

INDEX = "model.safetensors.index.json"


def export(*arguments):
    status, text = run("export", *arguments)
    assert status == 0, text
    return text


def opened(out):
    """Read a folder as Hugging Face's loaders do. None if it has no file to start from."""
    if (out / "model.safetensors").exists():
        return load_file(out / "model.safetensors")
    if not (out / INDEX).exists():
        return None
    weight_map = json.loads((out / INDEX).read_text())["weight_map"]
    return {key: load_file(out / name)[key] for key, name in weight_map.items()}


def same(first, second):
    return bits(sorted(first.items())) == bits(sorted(second.items()))


def layers(value):
    return {f"{index}.weight": torch.full((25,), value + index) for index in range(3)}


def test_random_tensors_keep_their_values_in_shards_of_the_given_size(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_CHUNK_BYTES", 50)
    generator = random.Random(0)
    kinds = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.uint8]
    for trial in range(12):
        weights = {}
        for index in range(generator.randint(1, 8)):
            shape = generator.choices([0, 1, 3, 7, 7], k=generator.randint(0, 3))
            weights[f"é.{index}"] = (
                (9 * torch.rand(shape)).to(generator.choice(kinds)).transpose(0, -1)
            )
        save(tmp_path / "run", {"model": weights}, trial)
        limit, dtype = generator.choice([1, 100, 500, 10**6]), generator.choice([None, "float16"])
        out, options = tmp_path / "out", ["--dtype", dtype] * bool(dtype)
        export(tmp_path / "run", "model", f"{out}/", "--max-shard-size", limit, *options)

        expected = {
            k: v.half() if dtype and v.is_floating_point() else v for k, v in weights.items()
        }
        assert same(opened(out), expected)
        shards = [load_file(path) for path in out.glob("*.safetensors")]
        assert sum(map(len, shards)) == len(weights)  # No shard of an earlier export is left.
        for shard in shards:
            assert len(shard) == 1 or sum(tensor.nbytes for tensor in shard.values()) <= limit
        if len(shards) > 1:
            total = json.loads((out / INDEX).read_text())["metadata"]["total_size"]
            assert total == sum(tensor.nbytes for tensor in expected.values())


@pytest.mark.parametrize("size", ["1KB", "0.1 kb", "1KiB"])
def test_a_tied_weight_is_written_once_and_still_fills_an_untied_model(size, tmp_path):
    def network():
        return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False))

    tied, untied = network(), network()
    tied[2].weight = tied[0].weight
    save(tmp_path / "run", {"model": tied})
    export(tmp_path / "run", "model", f"{tmp_path}/out/", "--max-shard-size", size)
    assert sorted(opened(tmp_path / "out")) == ["0.weight", "1.bias", "1.weight"]
    assert (tmp_path / "out" / INDEX).exists() == (size == "0.1 kb")
    load_weights(untied, tmp_path / "out", strict=True)
    assert same(untied.state_dict(), tied.state_dict())


def test_buffers_keep_their_precision_in_a_module_and_in_a_copy_of_its_state(tmp_path):
    model, biases = nn.Sequential(nn.Linear(2, 4)), torch.tensor([7.001, 7.002, 7.003, 7.004])
    model[0].register_buffer("routing_bias", biases)
    state = {"model": nn.DataParallel(model), "nested": {"net": model}, "ema": model.state_dict()}
    save(tmp_path / "run", state)
    for entry, prefix in ("model", ""), ("nested", "net."), ("ema", ""):
        export(tmp_path / "run", entry, f"{tmp_path}/out/", "--dtype", "bfloat16")
        found = opened(tmp_path / "out")
        assert torch.equal(found[f"{prefix}0.routing_bias"], biases)
        assert found[f"{prefix}0.bias"].dtype == found[f"{prefix}0.weight"].dtype == torch.bfloat16
    export(tmp_path / "run", "model", tmp_path / "out", "--dtype", "float64")
    assert {tensor.dtype for tensor in opened(tmp_path / "out").values()} == {torch.float64}


def test_a_state_dict_without_its_module_keeps_the_precision_of_its_buffers(tmp_path):
    model = nn.BatchNorm1d(2)
    model.running_mean += 7.001
    save(tmp_path / "run", {"model": model.state_dict()})
    export(tmp_path / "run", "model", f"{tmp_path}/out/", "--dtype", "bfloat16")
    found = opened(tmp_path / "out")
    assert torch.equal(found["running_mean"], model.running_mean)
    assert found["weight"].dtype == torch.bfloat16


def test_the_items_of_a_long_list_are_exported_one_by_one(tmp_path):
    items = [(torch.full((2,), index), np.full(3, index)) for index in range(300)]
    save(tmp_path / "run", {"replay": {"items": items}})
    export(tmp_path / "run", "replay", f"{tmp_path}/out/")
    found = {key: tensor.tolist() for key, tensor in opened(tmp_path / "out").items()}
    assert found == {f"items.{i}.{j}": [i] * (2 + j) for i in range(300) for j in range(2)}


def test_arrays_of_any_byte_order_keep_their_values_and_those_of_text_are_left_out(tmp_path):
    values = [[1, 2, 3], [4, 5, 200]]
    arrays = {code: np.array(values, code) for code in (">f4", "<f4", ">i2", "g", "u1")}
    save(tmp_path / "run", {"arrays": arrays | {"names": np.array(["cat", "dog"])}})
    for options in [], ["--dtype", "float16"]:
        export(tmp_path / "run", "arrays", f"{tmp_path}/out/", *options)
        found = {key: tensor.tolist() for key, tensor in opened(tmp_path / "out").items()}
        assert found == dict.fromkeys(arrays, values)


def test_best_chooses_as_the_checkpointer_does(tmp_path):
    for step, score in enumerate([torch.nan, 0.9, 0.2, 0.9, "none", 0.5]):
        metrics = {"val:acc": score}
        save(tmp_path / "checkpoints", {"x": torch.tensor(step)}, step, metrics=metrics, keep=None)
    for mode, step in (("max", 1), ("min", 2)):
        text = export(tmp_path, "x", tmp_path / "x.safetensors", "--best", f"val:acc:{mode}")
        assert load_file(tmp_path / "x.safetensors")["x"] == step
        assert f"of step {step}" in text
    flip(folder(tmp_path / "checkpoints", 1) / "manifest.json", 100)
    text = export(tmp_path, "x", tmp_path / "x.safetensors", "--best", "val:acc:max")
    assert re.search("(?s)step-000000001.*passed over.*of step 3", text)


def test_a_config_and_a_tokenizer_may_be_there_before_or_after(tmp_path):
    save(tmp_path / "run", {"model": layers(0.0)})
    out = tmp_path / "out"
    assert "needs config.json" in export(tmp_path / "run", "model", f"{out}/")
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        (out / name).write_text("{}")
    before = files_in(out)
    assert "needs config.json" not in export(tmp_path / "run", "model", out)
    assert files_in(out) == before


def test_bad_input_is_named_and_changes_nothing(tmp_path):
    good, bad, new = tmp_path / "good", tmp_path / "bad", f"{tmp_path}/empty/"
    state = {"model": layers(0.0), "large": torch.tensor([1.0, 1e5])}
    state["sparse"] = torch.eye(2).to_sparse()
    save(good, state, metrics={"loss": 1.0})
    save(bad, {"model": layers(5.0)})
    flip(data_files(folder(bad, 1))[0])
    earlier, notes, theirs = (tmp_path / name for name in ("earlier", "notes", "theirs"))
    for out in (earlier, notes):
        export(good, "model", f"{out}/", "--max-shard-size", 100)
    (notes / "notes.txt").write_text("mine")
    theirs.mkdir()
    Path(new).mkdir()
    save_file(layers(1.0), theirs / "model.safetensors", {"format": "pt"})
    before = files_in(tmp_path)
    for arguments, expected, message in [
        ([good, "model", notes], 2, "holds other files (notes.txt)"),
        ([good, "model", theirs], 2, "holds other files (model.safetensors)"),
        ([good, "model", good], 2, "holds other files"),
        ([good, "model", folder(good, 1)], 2, "holds other files"),
        ([good, "model", f"{notes}/notes.txt/"], 2, "is a file"),
        ([good, "model", tmp_path / "new"], 2, "or end in /"),
        ([good, "model", "s3://bucket/out/"], 2, "is a URL"),
        ([good, "modle", new], 2, "no entry 'modle'. It has: model, large"),
        ([good, "sparse", new], 2, "no sparse tensors"),
        ([notes, "model", new], 2, "holds no checkpoint"),
        ([bad, "model", new], 1, "checksum"),
        ([bad, "model", earlier], 1, "checksum"),
        ([good, "large", earlier, "--dtype", "float16"], 2, "100000 would become infinite"),
        ([good, "model", new, "--dtype", "int8"], 2, "invalid choice"),
        ([good, "model", new, "--max-shard-size", "0"], 2, "is not a size"),
        ([good, "model", tmp_path / "a.safetensors", "--max-shard-size", "1GB"], 2, "a folder"),
        ([good, "model", new, "--best", "loss"], 2, "of the form accuracy:max"),
        ([good, "model", new, "--best", "acc:max"], 2, "has a number for 'acc'"),
    ]:
        status, text = run("export", *arguments)
        assert (status, message in text) == (expected, True), text
        assert files_in(tmp_path) == before


def _export_to_a_full_disk(*arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    return run("export", *arguments)


def test_a_failed_write_is_an_error_and_keeps_the_earlier_export(tmp_path):
    save(tmp_path / "run", {"small": torch.ones(1), "large": torch.ones(10_000)})
    export(tmp_path / "run", "small", f"{tmp_path}/out/")
    before = files_in(tmp_path)
    status, text = run_alone(_export_to_a_full_disk, tmp_path / "run", "large", tmp_path / "out")
    assert (status, "File too large" in text) == (2, True)
    assert files_in(tmp_path) == before


def _kill_everywhere(root, old_size, new_size):
    old, new = layers(0.0), layers(10.0)
    save(root / "run", {"old": old, "new": new})
    export(root / "run", "old", f"{root}/earlier/", "--max-shard-size", old_size)
    export(root / "run", "new", f"{root}/unbroken/", "--max-shard-size", new_size)
    seen = set()
    for count in itertools.count():
        out = shutil.copytree(root / "earlier", root / str(count))
        command = root / "run", "new", out, "--max-shard-size", new_size
        killed = killed_at(count, "export", *command)
        found = opened(out)
        assert found is None or same(found, old) or same(found, new)
        seen.add(found and same(found, new))
        export(*command)
        assert files_in(out) == files_in(root / "unbroken")
        if not killed:
            return seen


@pytest.mark.parametrize(("old", "new"), [(200, 200), (1000, 200), (200, 1000), (1000, 1000)])
def test_a_kill_leaves_no_mixture_and_the_same_command_gives_the_same_bytes(old, new, tmp_path):
    assert run_alone(_kill_everywhere, tmp_path, old, new) >= {False, True}


def _extra_megabytes(*arguments):
    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status("RssAnon")
    export(*arguments)
    # A fork maps torch's code anew as it runs it, in amounts that vary with the page cache.
    return status("VmHWM") - status("RssFile") - status("RssShmem") - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_below_two_shards(tmp_path):
    weights = {f"{index}": torch.full((4000, 2000), float(index)) for index in range(5)}  # 160 MB.
    save(tmp_path / "run", {"model": weights})
    options = "--max-shard-size", "32MB", "--dtype", "bfloat16"
    assert run_alone(_extra_megabytes, tmp_path / "run", "model", f"{tmp_path}/out/", *options) < 64
    assert same(opened(tmp_path / "out"), {key: value.bfloat16() for key, value in weights.items()})
