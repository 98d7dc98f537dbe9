"""Small shards in each format. Sample `i` has the number `i` and a text that follows from it."""

import gzip
import io
import json
import random
import tarfile

import pytest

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
