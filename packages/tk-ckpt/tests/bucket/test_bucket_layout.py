"""What is in the bucket, how it moves to and from a disk, and how many requests that takes."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from bucket_support import (
    MIB,
    download,
    keys,
    leftovers,
    pattern,
    put,
    restored_step,
    save_steps,
    steps,
    upload_folder,
)
from ckpt_support import bits, network, restore, save
from cli_support import run
from safetensors.torch import save_file

from tk_ckpt import Checkpointer, load_weights, read_checkpoint
from tk_ckpt._format.head import parse_head
from tk_ckpt._storage.s3.upload import part_size
from tk_ckpt._weights import sources

SAMPLE = Path(__file__).with_name("head-1.json")


def test_no_key_is_written_twice_and_a_path_object_names_the_bucket(proxy, url):
    save_steps(Path(url), 1, 2, 2, 3, keep=2)
    written = [r.path for r in proxy.requests if r.method == "PUT" and "/save-" in r.path]
    assert (len(written), len(set(written)), steps(f"{url}//")) == (8, 8, [2, 3])


def test_what_is_copied_down_opens_and_goes_on_as_a_local_run(url, tmp_path):
    save_steps(url, 1, 2, 3)
    run("rollback", url, 2)
    download(read_checkpoint(url).path, one := tmp_path / "one")
    assert run("diff", one, url)[0] == 0
    download(url, whole := tmp_path / "run/checkpoints")
    assert (steps(whole.parent), restored_step(whole)) == ([1, 2], 2)
    save_steps(whole, 4, keep=2)
    assert (steps(whole), steps(whole / "superseded-1"), restored_step(whole)) == ([2, 4], [3], 4)


def test_a_local_run_that_is_uploaded_goes_on_in_the_bucket(url, tmp_path):
    with Checkpointer(tmp_path / "run", {"x": pattern(3, 400)}) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, {"loss": step})
    upload_folder(tmp_path / "run", url)
    assert (steps(url), restored_step(url), run("verify", url)[0]) == ([1, 2, 3], 3, 0)
    save_steps(url, 3, 4, keep=2, best=("loss", "min"))
    assert (steps(url), restored_step(url), leftovers(url)) == ([1, 3, 4], 4, [".lock"])
    released = Path(__file__).parents[1] / "format/format-1"
    upload_folder(released, f"{url}-old")
    assert run("diff", released, f"{url}-old") == (0, "equal (step 123)\n")


def test_the_head_of_this_release_stays_readable():
    head = parse_head(SAMPLE.read_bytes(), SAMPLE)
    assert (head.writer.number, len(head.checkpoints), len(head.superseded)) == (2, 2, 1)
    assert head.to_bytes() == SAMPLE.read_bytes()
    escaping = type(head)(dropped=["../other/step-000000001"])
    assert parse_head(escaping.to_bytes(), SAMPLE) is None


def test_over_a_thousand_keys_are_listed_and_strangers_files_stay(url):
    save_steps(url, 1)
    folder = read_checkpoint(url).path
    with ThreadPoolExecutor(4) as pool:  # They sort before the checkpoint's own files.
        list(pool.map(lambda number: put(f"{folder}/a{number}", b""), range(1001)))
    put(f"{url}/save-notes/a", b"")
    assert (restored_step(f"{url}/new", fallback=folder), steps(folder)) == (1, [1])
    save_steps(url, 2, keep=1)
    assert (keys(folder), leftovers(url)) == ([], ["save-notes/a"])


@pytest.mark.parametrize("size", [1, 17 * MIB, 5 << 30, (5 << 30) + 1, 640 << 30, 5 << 40])
def test_parts_fit_the_limits_of_s3(size):
    assert 5 * MIB <= part_size(size) <= 5 << 30
    assert part_size(size) * 10_000 >= size


def test_many_tensors_take_few_requests(proxy, url):
    state = {"t": [pattern(number, 40_000) for number in range(500)]}  # 20 MB
    save(url, state)
    assert [r.sent for r in proxy.requests if "partNumber" in r.query].count(5 * MIB) == 3
    proxy.requests.clear()
    assert bits(read_checkpoint(url)["t"]) == bits(state["t"])
    reads = [r.received for r in proxy.requests if "rank-" in r.path]
    assert (len(reads), sum(reads) // 10_000) == (3, 2_000)


@pytest.mark.parametrize("in_memory", [0, 1 << 30])
def test_load_weights_downloads_only_the_weights(proxy, url, monkeypatch, in_memory):
    monkeypatch.setattr(sources, "_IN_MEMORY", in_memory)
    save(url, {"model": network(1), "moments": pattern(0, 4 * MIB)})
    proxy.requests.clear()
    load_weights(model := network(2), url, strict=True)
    assert bits(model.state_dict()) == bits(network(1).state_dict())
    assert sum(r.received for r in proxy.requests) < MIB


def test_other_programs_weights_load_from_a_bucket(url, tmp_path):
    weights, folder = network(1).state_dict(), tmp_path / "published"
    (folder / "shards").mkdir(parents=True)
    torch.save({"model": weights, "step": 7}, folder / "old.pt")
    shards = {name: f"model-0000{name[0]}-of-00003.safetensors" for name in weights}
    for file in set(shards.values()):
        save_file({k: v for k, v in weights.items() if shards[k] == file}, folder / "shards" / file)
    (folder / "shards/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "bad.safetensors").write_text("<html>")
    upload_folder(folder, url)
    shutil.rmtree(folder)
    for source in ("old.pt", "shards", "shards/model.safetensors.index.json"):
        load_weights(model := network(2), f"{url}/{source}", strict=True)
        assert bits(model.state_dict()) == bits(weights)
    state = {"model": network(2)}
    assert restore(f"{url}/new", state, fallback=f"{url}/old.pt") == 7
    assert bits(state["model"].state_dict()) == bits(weights)
    save(f"{url}/shards/checkpoints", {"model": network(3)})
    with pytest.raises(ValueError, match="holds both"):
        load_weights(model, f"{url}/shards")
    save(f"{url}/run/checkpoints", {"model": network(3)})
    put(f"{url}/run/train.log", b"")
    load_weights(model, f"{url}/run")
    assert bits(model.state_dict()) == bits(network(3).state_dict())
    with pytest.raises(ValueError, match=r"s3://.*/bad\.safetensors"):
        load_weights(model, f"{url}/bad.safetensors")
    with pytest.raises(FileNotFoundError, match=r"s3://.*/typo does not exist"):
        load_weights(model, f"{url}/typo")
