"""Small shards in each format. Sample `i` has the number `i` and a text that follows from it."""

import gzip
import io
import json
import random
import tarfile

import pytest

from tk_data import Files, Mix

FORMATS = ["tar", "tar.gz", "jsonl", "jsonl.gz", "jsonl.zst", "parquet"]


def text(number, size=40):
    return random.Random(number).randbytes(size // 2).hex()


def tar_bytes(members, form=tarfile.USTAR_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=form) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def compressed(data, suffix):
    if suffix.endswith("zst"):
        return pytest.importorskip("zstandard").ZstdCompressor(write_checksum=True).compress(data)
    return gzip.compress(data, 1, mtime=0) if suffix.endswith("gz") else data


def shard_bytes(suffix, numbers, size=40):
    rows = [{"id": number, "text": text(number, size)} for number in numbers]
    if suffix == "parquet":
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        schema = arrow.schema([("id", arrow.int64()), ("text", arrow.string())])
        table, buffer = arrow.Table.from_pylist(rows, schema), io.BytesIO()
        parquet.write_table(table, buffer, row_group_size=50, compression="none")
        return buffer.getvalue()
    if suffix.startswith("tar"):
        members = [(f"{r['id']:06}.{name}", str(r[name]).encode()) for r in rows for name in r]
        return compressed(tar_bytes(members), suffix)
    return compressed("".join(json.dumps(row) + "\n" for row in rows).encode(), suffix)


def write_shards(folder, suffix, counts, size=40):
    folder.mkdir(parents=True, exist_ok=True)
    paths, first = [], 0
    for number, count in enumerate(counts):
        paths.append(folder / f"{number:02}.{suffix}")
        paths[-1].write_bytes(shard_bytes(suffix, range(first, first + count), size))
        first += count
    return paths


def checked_id(sample):
    """Return a sample's number, after checking its text."""
    number, value = int(sample["id"]), sample["text"]
    assert (value.decode() if isinstance(value, bytes) else value) == text(number, len(value))
    return number


def ids(dataset):
    return [checked_id(dataset[index]) for index in range(len(dataset))]


def flip(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def _numbers(folder, suffix, counts, size=40):
    return Files(write_shards(folder, suffix, counts, size), transform=checked_id)


def _alone(suffix, counts, size=40):
    def attempts(folder):
        dataset = [_numbers(folder, suffix, counts, size)]
        return [(dataset, 4), (dataset, 9), (dataset, 40)]

    return attempts


def _mixes(folder):
    a, b = _numbers(folder / "a", "jsonl.gz", [9] * 12), _numbers(folder / "b", "tar", [30, 7])
    first = Mix({"a": (a, 2), "b": (b, 1), "plain": (range(1000, 1020), 1)})
    second = Mix({"a": (a, 1), "new": (_numbers(folder / "c", "jsonl", [5] * 9), 1)})
    return [([first], 4), ([first], 9), ([first, second], 20), ([second], 30)]


def _replaced(folder):
    first, second = (
        _numbers(folder / "a", "jsonl", [24] * 3),
        _numbers(folder / "b", "tar", [9] * 8),
    )
    return [([first], 4), ([first], 6), ([first, second], 8), ([second], 14)]


# A run's attempts: the dataset that each restores, the one that it then reads, and its last step.
RELEASED_RUNS = {
    "plain tar": _alone("tar", [110, 0, 1, 69], 900),
    "plain lines": _alone("jsonl", [200, 3], 900),
    "gzip": _alone("jsonl.gz", [2] * 100),
    "mixes": _mixes,
    "another dataset": _replaced,
}
