"""The format: files of version 1 open for ever, and the specification suffices to read them.

`format-1` was written once, by `_save_example` on three ranks. It is never written again.
"""

import base64
import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from ckpt_support import Tally, bits, every_kind_of_data, folder, loaded, rank, restore, save
from safetensors import deserialize
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from ranks import run_ranks
from tk_ckpt import Checkpointer, PerRank
from tk_ckpt._cli import main

COMMITTED = Path(__file__).parent / "format-1"
TABLE = torch.arange(20.0).view(5, 4)


def _example(value):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
        parameter.grad = torch.full_like(parameter, value)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def _shards(table):
    mesh = init_device_mesh("cpu", (3,))
    return {
        "rows": distribute_tensor(table, mesh, [Shard(0)]),
        "columns": distribute_tensor(table, mesh, [Shard(1)]),
    }


def _save_example(directory):
    state = _example(4) | _shards(TABLE) | {"data": every_kind_of_data()}
    state |= {"tally": Tally(torch.tensor(rank() + 1)), "name": PerRank(f"rank {rank()}")}
    save(directory, state, 123, metrics={"loss": 0.25, "norm": float("inf")})


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    run_ranks(_save_example, 3, directory := tmp_path_factory.mktemp("fresh"))
    return directory


def test_the_committed_checkpoint_opens_in_one_process():
    state = _example(0) | {"rows": None, "columns": torch.zeros(5, 4), "tally": Tally()}
    assert restore(COMMITTED, state) == 123
    assert state["model"].weight.tolist() == [[2, 2]]
    assert state["optimizer"].state[state["model"].bias]["momentum_buffer"].tolist() == [4]
    assert bits([state["rows"], state["columns"]]) == bits([TABLE, TABLE])
    assert state["tally"].value == 6
    assert bits(loaded(COMMITTED, "data")) == bits(every_kind_of_data())
    assert Checkpointer(COMMITTED, {}, best=("norm", "max")).best_path == folder(COMMITTED, 123)
    assert main(["verify", str(COMMITTED)]) == 0


def _open_committed():
    restore(COMMITTED, state := _shards(TABLE * 0) | {"name": PerRank(None)})
    return state["name"].obj, state["rows"].to_local()[:, 0].tolist()


def test_the_committed_checkpoint_opens_on_three_ranks():
    expected = [("rank 0", [0, 4]), ("rank 1", [8, 12]), ("rank 2", [16])]
    assert run_ranks(_open_committed, 3) == expected


def read_by_the_specification(checkpoint, entry, rank):
    """Another reader, from docs/checkpoint-format.md. NumPy only holds the bytes."""
    raw = (checkpoint / "manifest.json").read_bytes()
    manifest = json.loads(raw)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(raw.split(b"\n", 1)[1])
    assert (manifest["format"], manifest["format_version"]) == ("tk-ckpt", 1)
    files = {}
    for name, facts in manifest["files"].items():
        data = (checkpoint / name).read_bytes()
        assert len(data) == facts["size"]
        assert xxhash.xxh3_64_hexdigest(data[: facts["header_size"]]) == facts["header_checksum"]
        files[name] = data, dict(deserialize(data))

    def of_rank(items):
        return items[rank if len(items) > 1 else 0]

    def tensor(name):
        record = of_rank(manifest["tensors"][name])
        whole = np.zeros(record["shape"], record["dtype"])
        for piece in record["pieces"]:
            file, arrays = files[piece["file"]]
            data = bytes(arrays[piece["key"]]["data"])
            assert file[piece["offset"] :].startswith(data)
            blocks = [data[at : at + 2**20] for at in range(0, len(data), 2**20)]
            assert list(map(xxhash.xxh3_64_hexdigest, blocks)) == piece["checksums"]
            sides = zip(piece["start"], piece["shape"], strict=True)
            where = tuple(slice(start, start + size) for start, size in sides)
            whole[where] = np.frombuffer(data, record["dtype"]).reshape(piece["shape"])
        return whole

    def value(node):
        if isinstance(node, list):
            return [value(item) for item in node]
        if not isinstance(node, dict):
            return node
        tag, body = next(iter(node.items()))
        match tag:
            case "tensor":
                return tensor(body)
            case "dict" | "OrderedDict" | "Counter" | "defaultdict":
                return {value(key): value(item) for key, item in body}
            case "tuple" | "deque" | "Size":
                return tuple(value(body))
            case "set" | "frozenset":
                return frozenset(value(body))
            case "int":
                return int(body, 16)
            case "float":
                return struct.unpack(">d", bytes.fromhex(body))[0]
            case "complex" | "range":
                return {"complex": complex, "range": range}[tag](*value(body))
            case "str":
                return base64.b64decode(body).decode(errors="surrogatepass")
            case "bytes" | "bytearray":
                return base64.b64decode(body) if isinstance(body, str) else value(body).tobytes()
            case "scalar":
                return np.frombuffer(base64.b64decode(body), value(node["descr"]))[0]
            case "ndarray":
                flat = np.frombuffer(value(body).tobytes(), value(node["descr"]))
                return flat.reshape(node["shape"])
        assert tag in ("dtype", "device")
        return body

    return value(of_rank(manifest["entries"][entry]["values"])["data"])


@pytest.mark.parametrize("age", ["committed", "fresh"])
def test_the_specification_is_enough_to_read_a_checkpoint(fresh, age):
    def read(entry, rank=0):
        checkpoint = folder(fresh if age == "fresh" else COMMITTED, 123)
        return read_by_the_specification(checkpoint, entry, rank)

    assert read("model")["weight"].tolist() == [[2, 2]]
    assert read("optimizer")["param_groups"][0]["momentum"] == 0.5
    assert read("rows").tolist() == read("columns", 2).tolist() == TABLE.tolist()
    assert [read("tally", rank)["value"] for rank in range(3)] == [1, 2, 3]
    assert read("name", 1) == "rank 1"
    data, expected = read("data"), every_kind_of_data()
    for key in ("atoms", "not finite", "big", "complex", "tuple", "keys", "range", "scalars"):
        assert bits(data[key]) == bits(expected[key])
    for key in ("array", "arrays", "record", "looks like a tag"):
        assert bits(data[key]) == bits(expected[key])
    for key in ("bytes", "sets", "Counter", "defaultdict", "OrderedDict"):
        assert data[key] == expected[key]
    assert [t.tolist() for t in data["tensors"]] == [t.tolist() for t in expected["tensors"]]


def test_the_specification_covers_tensors_of_many_blocks(tmp_path):
    values = torch.arange(5_000_001, dtype=torch.int32)
    save(tmp_path, {"x": values})
    assert np.array_equal(read_by_the_specification(folder(tmp_path, 1), "x", 0), values.numpy())
