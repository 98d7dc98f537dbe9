"""The format: files of each version open for ever, and the specification suffices to read them.

`format-1` and `format-2` were each written once, by the `_save_example` of their day on three
ranks. They are never written again.
"""

import argparse
import base64
import dataclasses
import enum
import json
import random
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import xxhash
from ckpt_support import (
    Tally,
    bits,
    every_kind_of_data,
    flip,
    folder,
    loaded,
    rank,
    restore,
    save,
    steps_in,
)
from safetensors import deserialize
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from ranks import run_ranks
from tk_ckpt import Checkpointer, PerRank
from tk_ckpt._cli import main
from tk_ckpt._format.manifest import Manifest, read_head, seal

COMMITTED = {version: Path(__file__).parent / f"format-{version}" for version in (1, 2)}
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


class Phase(enum.Enum):
    WARMUP = 1


class Score(NamedTuple):
    step: int
    phase: Phase


@dataclasses.dataclass
class Best:
    score: Score
    where: Path


class Counter(nn.Module):
    def __init__(self, count=0):
        super().__init__()
        self.count = torch.tensor(count)


def _zero(value):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    parameters = [nn.Parameter(torch.zeros(2)) for _ in range(3)]
    optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.5, momentum=0.5)
    for index, parameter in enumerate(parameters):
        parameter.grad = torch.full_like(parameter, value + index)
    optimizer.step()
    return optimizer


def _new_in_version_2(seed):
    return {
        "records": argparse.Namespace(best=Best(Score(seed, Phase.WARMUP), Path("a/b"))),
        "generators": [
            random.Random(seed),
            np.random.default_rng(seed),
            torch.Generator().manual_seed(seed),
        ],
        "sparse": (torch.eye(2) * seed).to_sparse(),
        "counter": Counter(seed),
    }


def _save_example(directory):
    state = _example(4) | _shards(TABLE) | {"data": every_kind_of_data()}
    state |= {"tally": Tally(torch.tensor(rank() + 1)), "name": PerRank(f"rank {rank()}")}
    state |= _new_in_version_2(7) | {"zero": _zero(1)}
    save(directory, state, 123, metrics={"loss": 0.25, "norm": float("inf")})


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    run_ranks(_save_example, 3, directory := tmp_path_factory.mktemp("fresh"))
    return directory


@pytest.mark.parametrize("committed", COMMITTED.values(), ids=COMMITTED)
def test_the_committed_checkpoint_opens_in_one_process(committed):
    state = _example(0) | {"rows": None, "columns": torch.zeros(5, 4), "tally": Tally()}
    assert restore(committed, state) == 123
    assert state["model"].weight.tolist() == [[2, 2]]
    assert state["optimizer"].state[state["model"].bias]["momentum_buffer"].tolist() == [4]
    assert bits([state["rows"], state["columns"]]) == bits([TABLE, TABLE])
    assert state["tally"].value == 6
    assert bits(loaded(committed, "data")) == bits(every_kind_of_data())
    assert Checkpointer(committed, {}, best=("norm", "max")).best_path == folder(committed, 123)
    assert main(["verify", str(committed)]) == 0


def test_what_is_new_in_version_2_opens():
    optimizer = torch.optim.SGD([torch.zeros(2) for _ in range(3)])
    restore(COMMITTED[2], state := _new_in_version_2(0) | {"zero": optimizer})
    expected = _new_in_version_2(7)
    assert state["records"] == expected["records"]
    assert [g.random() for g in state["generators"][:2]] == [
        g.random() for g in expected["generators"][:2]
    ]
    assert state["generators"][2].initial_seed() == state["counter"].count == 7
    assert state["sparse"].to_dense().tolist() == [[7, 0], [0, 7]]
    assert [one["momentum_buffer"][0] for one in optimizer.state.values()] == [1, 2, 3]


def test_a_folder_may_hold_both_versions(tmp_path):
    shutil.copytree(COMMITTED[1], tmp_path, dirs_exist_ok=True)
    with Checkpointer(tmp_path, state := _example(0), keep=2) as checkpoints:
        assert checkpoints.restore() == 123
        checkpoints.save(124)
    assert main(["verify", str(tmp_path)]) == 0
    assert main(["diff", *map(str, sorted(tmp_path.glob("step-*"))), "--only", "optimizer"]) == 0
    flip(folder(tmp_path, 124) / "manifest.json")
    assert restore(tmp_path, _example(0)) == 123
    shutil.rmtree(folder(tmp_path, 124))
    save(tmp_path, state, 125, 126, keep=2)
    assert steps_in(tmp_path) == [125, 126]


@pytest.mark.parametrize("version", COMMITTED)
def test_no_flipped_bit_turns_one_version_into_a_later_one(version):
    raw = (folder(COMMITTED[version], 123) / "manifest.json").read_bytes()
    at = raw.index(b'"format_version": ') + 18
    for bit in range(8):
        with pytest.raises(ValueError, match="is damaged"):
            Manifest(Path(), raw[:at] + bytes([raw[at] ^ 1 << bit]) + raw[at + 1 :])


def test_the_head_is_read_alone_or_not_at_all():
    old, raw = ((folder(path, 123) / "manifest.json").read_bytes() for path in COMMITTED.values())
    end = raw.index(b'"files"')
    assert read_head(raw[:end]) == (123, {"loss": 0.25, "norm": float("inf")}, None)
    assert read_head(old) is read_head(raw[: end - 1]) is None
    for at in range(33, end):
        assert read_head(raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 : end]) is None


def _open_committed():
    found = []
    for committed in COMMITTED.values():
        restore(committed, state := _shards(TABLE * 0) | {"name": PerRank(None)})
        found.append((state["name"].obj, state["rows"].to_local()[:, 0].tolist()))
    return found


def test_the_committed_checkpoint_opens_on_three_ranks():
    expected = [("rank 0", [0, 4]), ("rank 1", [8, 12]), ("rank 2", [16])]
    assert run_ranks(_open_committed, 3) == [[one] * 2 for one in expected]


def read_by_the_specification(checkpoint, entry, rank, notes=None):
    """Another reader, from docs/formats.md. NumPy only holds the bytes."""
    raw = (checkpoint / "manifest.json").read_bytes()
    manifest = json.loads(raw)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(raw.split(b"\n", 1)[1])
    assert (manifest["format"], manifest["format_version"]) in [("tk-ckpt", n) for n in (1, 2, 3)]
    if manifest["format_version"] > 1:
        head = raw[33 : raw.index(b'"head_checksum"')]
        assert manifest["head_checksum"] == xxhash.xxh3_64_hexdigest(head)
    files = {}
    for name, facts in manifest["files"].items():
        data = (checkpoint / name).read_bytes()
        assert len(data) == facts["size"]
        assert xxhash.xxh3_64_hexdigest(data[: facts["header_size"]]) == facts["header_checksum"]
        files[name] = data, dict(deserialize(data))

    def of_rank(items):
        return items[rank if len(items) > 1 else 0]

    def shards(wanted):
        gridded = [
            (-np.dtype(record["dtype"]).itemsize, name, record)
            for name, records in manifest["tensors"].items()
            if "grid" in (record := next(filter(None, records)))
        ]
        for holder, (file, facts) in enumerate(manifest["files"].items()):
            offsets = dict(facts.get("shard_offsets", {}))
            digits = base64.b64decode(facts.get("shard_checksums", "")).hex()
            checksums = (digits[at : at + 16] for at in range(0, len(digits), 16))
            for width, name, record in sorted(gridded):
                grid = manifest["grids"][record["grid"]]
                if (cell := grid["cells"][holder]) is None:
                    continue
                start, shape = [0] * len(record["shape"]), list(record["shape"])
                for index, dim in enumerate(grid["dims"]):
                    start[dim], shape[dim] = cell[index], cell[len(grid["dims"]) + index]
                nbytes = int(np.prod(shape)) * -width
                piece = {"file": file, "key": name, "start": start, "shape": shape}
                piece["offset"] = offsets[str(-width)]
                piece["checksums"] = [next(checksums) for _ in range(0, nbytes, 2**20)]
                offsets[str(-width)] += nbytes
                if name == wanted:
                    yield piece

    def tensor(name):
        record = of_rank(manifest["tensors"][name])
        whole = np.zeros(record["shape"], record["dtype"])
        for piece in shards(name) if "grid" in record else record["pieces"]:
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
        nonlocal rank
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
            case "namedtuple" | "dataclass" | "namespace":
                return {name: value(item) for name, item in node["fields"].items()}
            case "enum":
                return node["name"]
            case "generator":
                return body, value(node["state"])
            case "sparse":
                data, arrays = value(body).tobytes(), []
                for part in node["parts"]:
                    count = int(np.prod(part["shape"]))
                    arrays.append(np.frombuffer(data, part["dtype"], count).reshape(part["shape"]))
                    data = data[-(-arrays[-1].nbytes // 16) * 16 :]
                return arrays
            case "share":
                own, whole = rank, {}
                for rank in node["ranks"] or range(manifest["world_size"]):  # noqa: B007
                    whole |= value(of_rank(manifest["entries"][entry]["values"])["shares"][body])
                rank = own
                return whole
        assert tag in ("dtype", "device", "Path")
        return body

    saved = of_rank(manifest["entries"][entry]["values"])
    return value(saved["notes"][notes] if notes else saved["data"])


@pytest.mark.parametrize("age", [1, 2, "fresh"])
def test_the_specification_is_enough_to_read_a_checkpoint(fresh, age):
    def read(entry, rank=0, **options):
        return read_by_the_specification(
            folder(COMMITTED.get(age, fresh), 123), entry, rank, **options
        )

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
    if age != 1:
        assert read("records") == {
            "best": {"score": {"step": 7, "phase": "WARMUP"}, "where": "a/b"}
        }
        python, numpy, _ = read("generators")
        assert python == ("Random", random.Random(7).getstate())
        assert numpy[1]["state"] == np.random.default_rng(7).bit_generator.state["state"]
        assert [array.tolist() for array in read("sparse")] == [[[0, 1], [0, 1]], [7, 7]]
        assert read("counter", notes="counter")["class"] == "Counter"
        holder = "counter" if age == 2 else "__implicit__"
        assert read(holder, notes="counter")["attributes"]["count"] == 7
        assert read("optimizer", notes="optimizer")["names"] == ["model/weight", "model/bias"]
        assert [one["momentum_buffer"][0] for one in read("zero")["state"].values()] == [1, 2, 3]


def test_the_specification_covers_tensors_of_many_blocks(tmp_path):
    values = torch.arange(5_000_001, dtype=torch.int32)
    save(tmp_path, {"x": values})
    assert np.array_equal(read_by_the_specification(folder(tmp_path, 1), "x", 0), values.numpy())


def _mixed():
    """Shards of several widths, of several blocks, and empty ones, in no order."""
    draw = torch.Generator().manual_seed(0)
    kinds = [(torch.int8, 2, 3), (torch.float64, 7, 50_000), (torch.float16, 1, 5)] * 2
    return {
        f"t{9 - index}": torch.randint(100, shape, generator=draw).to(dtype)
        for index, (dtype, *shape) in enumerate(kinds)
    }


def _save_mixed(directory):
    mesh = init_device_mesh("cpu", (3,))
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(int(name < "t7"))])
        for name, tensor in _mixed().items()
    }
    if not state["t9"].to_local().numel():
        del state["t9"]  # As an optimizer may do that has nothing to update.
    save(directory, state | {"plain": torch.ones(3, dtype=torch.float16)})
    del state["t8" if rank() == 1 else "t7"]
    with pytest.raises(ValueError, match="'t[78]': the ranks' shards do not make up one tensor"):
        save(directory, state, 2)


def _with_one_field_changed(node):
    """Yield copies of some JSON, each with another of its numbers or texts made wrong."""
    if isinstance(node, list | dict):
        for key in range(len(node)) if isinstance(node, list) else node:
            for changed in _with_one_field_changed(node[key]):
                result = node.copy()
                result[key] = changed
                yield result
    elif isinstance(node, str):
        yield from (node[:-4], node + "AAAAAAAAAAA=", 1)
    else:
        yield from ((node or 0) + 1, -1, 2**62, "1", [])


def test_grids_hold_any_shards_and_one_that_makes_no_sense_is_damage(tmp_path):
    run_ranks(_save_mixed, 3, tmp_path)
    checkpoint = folder(tmp_path, 1)
    for name, tensor in _mixed().items():
        assert np.array_equal(read_by_the_specification(checkpoint, name, 0), tensor.numpy())
        assert bits(loaded(tmp_path, name)) == bits(tensor)
    fields = json.loads((checkpoint / "manifest.json").read_bytes())
    del fields["checksum"], fields["head_checksum"]
    Manifest(checkpoint, seal(fields))
    name, file = next(iter(fields["files"].items()))
    wrong = [{"grids": grids} for grids in _with_one_field_changed(fields["grids"])]
    for change in _with_one_field_changed({k: v for k, v in file.items() if "shard" in k}):
        wrong.append({"files": fields["files"] | {name: file | change}})
    for change in wrong:
        with pytest.raises(ValueError, match="is damaged: manifest.json is malformed"):
            Manifest(checkpoint, seal(fields | change))
