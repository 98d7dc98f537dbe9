"""Files as real tools write them, beside what webdataset, datasets and pyarrow read from them."""

import datetime
import decimal
import gzip
import io
import json
import os
import random
import shutil
import subprocess
import tarfile

import pytest
from shards import FORMATS, compressed, flip, ids, shard_bytes, tar_bytes, write_shards

from tk_data import Files
from tk_data._datasets.files import columnar, compression, lines, tar
from tk_data._datasets.files import format as limits
from tk_data._storage import local


def samples(paths, **options):
    return list(Files(paths, **options))


def by_webdataset(path):
    webdataset = pytest.importorskip("webdataset")
    read = webdataset.WebDataset(str(path), shardshuffle=False)
    return [{k: v for k, v in s.items() if k not in ("__url__", "__local_path__")} for s in read]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("chunk", [97, 2**20])
def test_samples_come_in_order_from_uneven_and_empty_shards(tmp_path, monkeypatch, suffix, chunk):
    monkeypatch.setattr(local, "CHUNK", chunk)
    monkeypatch.setattr(compression, "CHUNK", chunk)
    write_shards(tmp_path, suffix, [0, 130, 1, 0, 70], size=900)
    dataset = Files(tmp_path, cache=tmp_path / ".cache")
    assert ids(dataset) == list(range(201))
    assert dataset[-1] == dataset[200]
    for index in (201, -202):
        with pytest.raises(IndexError, match=f"Index {index} .* 201 samples"):
            dataset[index]
    # With the index at hand and the blocks gone, they are unpacked on demand.
    shutil.rmtree(tmp_path / ".cache" / "blocks", ignore_errors=True)
    assert ids(Files(tmp_path, cache=tmp_path / ".cache")) == list(range(201))


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_shards_of_webdatasets_writer(tmp_path, suffix):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.ShardWriter(f"{tmp_path}/%02d.{suffix}", maxcount=7, verbose=0) as writer:
        for n in range(20):
            key = ["plain", "a/b.c/dir", "ünï cödé", "long" * 60][n % 4] + str(n)
            writer.write({"__key__": key, "cls": n, "seg.PNG.bin": os.urandom(n * 100), "txt": ""})
    expected = [sample for path in sorted(tmp_path.iterdir()) for sample in by_webdataset(path)]
    assert len(expected) == 20
    assert samples(tmp_path) == expected


@pytest.mark.parametrize("form", ["gnu", "pax", "ustar", "oldgnu"])
def test_archives_of_gnu_tar(tmp_path, form):
    if b"GNU" not in subprocess.run(["tar", "--version"], capture_output=True, timeout=60).stdout:
        pytest.skip("needs GNU tar")
    deep = "d" * 70 + "/" + "e" * 70
    names = ["a.jpg", "a.cls", "v1.0/b.left.JPG", "v1.0/b.cls", f"{deep}/c.txt", "README", "é.txt"]
    for name in names + ([] if form == "ustar" else ["f" * 150 + ".txt"]):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(name.encode() * 9)
    command = ["tar", f"--format={form}", "--sort=name", "-cf", tmp_path / "a.tar", "."]
    subprocess.run(command, cwd=tmp_path / "in", check=True, timeout=60)
    read = samples(tmp_path / "a.tar")
    assert read == by_webdataset(tmp_path / "a.tar")
    assert len(read) == (4 if form == "ustar" else 5)
    assert [set(s) for s in read if s["__key__"] == "./v1.0/b"] == [{"__key__", "cls", "left.jpg"}]


def test_hidden_members_are_left_out_and_names_are_only_text(tmp_path):
    names = ["._a.jpg", "a.jpg", "._a.cls", "a.cls", "d/._b.jpg", "d/b.jpg", "d/.DS_Store"]
    names += ["d/._b.cls", "d/b.cls", "__meta__/x.json", "../../up.txt", f"{tmp_path}/root.txt"]
    (tmp_path / "a.tar").write_bytes(tar_bytes([(name, b"1") for name in names]))
    assert samples(tmp_path / "a.tar", cache=tmp_path / "x" / "y") == [
        {"__key__": "a", "jpg": b"1", "cls": b"1"},
        {"__key__": "d/b", "jpg": b"1", "cls": b"1"},
        {"__key__": "../../up", "txt": b"1"},
        {"__key__": f"{tmp_path}/root", "txt": b"1"},
    ]
    assert not list(tmp_path.rglob("*.txt"))


def test_a_pax_size_overrides_the_headers(tmp_path):
    info = tarfile.TarInfo("a.txt")
    info.pax_headers = {"size": "5"}
    (tmp_path / "a.tar").write_bytes(info.tobuf() + b"hello".ljust(2048, b"\0"))
    assert (
        samples(tmp_path)
        == by_webdataset(tmp_path / "a.tar")
        == [{"__key__": "a", "txt": b"hello"}]
    )


def link(name):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = tarfile.LNKTYPE, "a.jpg"
    return info.tobuf()


def tar_of(path, *names, first=b""):
    path.write_bytes(first + tar_bytes([(name, name.encode()) for name in names]))
    return path


def test_members_that_are_left_out_or_repeated_are_reported(tmp_path, caplog):
    tar_of(tmp_path / "a.tar", "a.jpg", "b.jpg", "a.jpg", "README", "d/0001", first=link("last"))
    (tmp_path / "b.tar").touch()
    for _ in "indexed", "cached":
        caplog.clear()
        assert samples(tmp_path) == by_webdataset(tmp_path / "a.tar")
        assert "a.tar has several samples with the key 'a'" in caplog.text
        assert "a.tar has members without an extension" in caplog.text
        assert "b.tar has 0 bytes" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jpg", "b.jpg", "a.cls", "b.cls"], "'a' that are not next to each other.*--sort=name"),
        ([f"{pet}.{n}.jpg" for pet in ("cat", "dog") for n in range(50)], "such as 'cat.0.jpg'"),
        ([f"img.a{n}.jpg" for n in range(30)], "such as 'img.a0.jpg'"),
        (["1.2.840.7.dcm", "1.2.840.8.dcm"], "several dots"),
        (["a.mp3", "Track 2.0 (live).mp3"], "several dots"),
        (["a_jpg.rf.c0ffee.jpg", "a_jpg.rf.c0ffee.txt", "b_jpg.rf.face.jpg"], "several dots"),
        (["Dr. No.mp4", "Dr. Who.mp4", "Up.mp4"], "'Dr.' would be one sample"),
    ],
)
def test_names_that_would_split_or_merge_samples_are_refused(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        Files(tar_of(tmp_path / "a.tar", *names))


def test_fields_with_dots_are_read_where_they_are_meant(tmp_path):
    for fields in ["left.jpg", "right.jpg"], ["0.jpg", "1.jpg", "json"], ["cam0.png", "3d.npy"]:
        for keys in "a", "abc":
            path = tar_of(tmp_path / "a.tar", *(f"{k}.{field}" for k in keys for field in fields))
            assert samples(path) == by_webdataset(path)
    frames = tar_of(tmp_path / "b.tar", "a.0.jpg", "a.1.jpg", "b.0.jpg", "b.1.jpg")
    assert samples(frames, columns=["0.jpg", "1.jpg"]) == by_webdataset(frames)
    with pytest.raises(ValueError, match=r"No sample has \['jpg'\].*'0.jpg'"):
        Files(frames, columns=["jpg"])


def test_a_link_is_refused_if_a_sample_would_lack_it(tmp_path):
    path = tar_of(tmp_path / "a.tar", "a.cls", "a.jpg", first=link("b.jpg"))
    with pytest.raises(ValueError, match="links, such as 'b.jpg'.*--hard-dereference"):
        Files(path)
    assert samples(path, columns=["cls"]) == [{"__key__": "a", "cls": b"a.cls"}]


CLUTTER = "README.md", "./d/LICENSE.txt", "readme.txt", ".git/a.pack", "d/.ipynb_checkpoints/a.jpg"


def test_what_describes_an_archive_is_no_sample(tmp_path, caplog):
    path = tar_of(tmp_path / "a.tar", *CLUTTER, "a.jpg", "d/e/Thumbs.db")
    assert samples(path) == samples(path, columns=["jpg"]) == [{"__key__": "a", "jpg": b"a.jpg"}]
    assert not caplog.text
    path = tar_of(tmp_path / "b.tar", "labels.csv", "a.jpg", "info.json", "b.jpg", "z.txt")
    assert [sample["__key__"] for sample in samples(path, columns=["jpg"])] == ["a", "b"]
    assert "outside columns=, such as 'labels.csv'" in caplog.text


@pytest.mark.parametrize("name", ["JPEG", "jpeg"])
def test_an_extension_is_asked_for_in_any_case(tmp_path, name):
    path = tar_of(tmp_path / "a.tar", "n01_1.JPEG", "n01_1.cls")
    assert samples(path, columns=[name]) == [{"__key__": "n01_1", name: b"n01_1.JPEG"}]


def test_a_sparse_member_is_refused_with_the_fix_for_either_tar(tmp_path):
    info = tarfile.TarInfo("GNUSparseFile.0/a.npy")
    info.pax_headers = {"GNU.sparse.major": "1", "GNU.sparse.realsize": "9"}
    (tmp_path / "a.tar").write_bytes(info.tobuf() + bytes(1024))
    with pytest.raises(ValueError, match="is sparse.* --sparse.* --no-read-sparse"):
        Files(tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b"", "a.jsonl has 0 bytes"),
        ("a.json", b'{"id":{"0":1,"1":2}}', "a.json holds one JSON object"),  # pandas' default.
        ("a.json", b'{"id":1}\n{"id":2}', ""),
        ("a.jsonl", b'{"id":1}', ""),
    ],
)
def test_json_that_has_fewer_samples_than_was_meant_is_reported(
    tmp_path, caplog, name, data, message
):
    (tmp_path / name).write_bytes(data)
    Files(tmp_path)
    assert message in caplog.text
    assert len(caplog.messages) == bool(message)


ROWS = [{"id": n, "text": f"é\u2028{n}\n", "tags": ["x"] * (n + 1)} for n in range(5)]
LINES = [json.dumps(row, ensure_ascii=False).encode() for row in ROWS]
BOM = b"\xef\xbb\xbf"
SPELLINGS = {
    "lf": b"\n".join(LINES) + b"\n",
    "no last newline": b"\n".join(LINES),
    "crlf": b"\r\n".join(LINES) + b"\r\n",
    "bom": BOM + b"\n".join(LINES),
    "blank lines": b"\n \r\n" + b"\n\n\t\n".join(LINES) + b"\n\n ",
    "padded": b"".join(b"  " + line + b" \t\n" for line in LINES),
    "array": json.dumps(ROWS).encode(),
    "indented array": BOM + json.dumps(ROWS, indent=2, ensure_ascii=False).encode() + b"\r\n",
    "joined files": b"".join(BOM + line + b"\n" for line in [*LINES[:2], b"", *LINES[2:]]),
}


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "json.zst"])
def test_json_lines_as_they_get_saved(tmp_path, suffix):
    for name, data in SPELLINGS.items():
        # Members end in the middle of lines, as with pigz, bgzip or `cat`.
        members = [compressed(data[at : at + 50], suffix) for at in range(0, len(data), 50)]
        (path := tmp_path / f"{name}.{suffix}").write_bytes(b"".join(members))
        assert samples(path) == ROWS, name


def test_compression_goes_by_contents(tmp_path):
    data = SPELLINGS["lf"]
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0abcd"
    (tmp_path / "a.jsonl.gz").write_bytes(data)
    (tmp_path / "b.jsonl").write_bytes(gzip.compress(data) + bytes(1000))
    (tmp_path / "c.jsonl.zst").write_bytes(skippable + compressed(data, "zst"))
    assert samples(tmp_path) == ROWS * 3


def test_what_datasets_writes_and_reads(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [{**row, "meta": {"a": n / 3, "b": None}} for n, row in enumerate(ROWS)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet", batch_size=2)
    datasets.Dataset.from_list(rows).to_json(tmp_path / "a.jsonl.gz", compression="gzip")
    (tmp_path / "b.jsonl").write_bytes(BOM + SPELLINGS["crlf"] + b"\r\n")
    for kind, name in ("parquet", "a.parquet"), ("json", "a.jsonl.gz"), ("json", "b.jsonl"):
        options = {"split": "train", "streaming": True, "cache_dir": str(tmp_path / "hf")}
        expected = list(datasets.load_dataset(kind, data_files=str(tmp_path / name), **options))
        assert len(expected) == 5
        assert samples(tmp_path / name) == expected


@pytest.mark.parametrize("form", ["parquet", "parquet 2", "feather", "stream"])
def test_every_kind_of_column(tmp_path, form):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    moment = datetime.datetime(2024, 2, 29, 1, 2, 3, tzinfo=datetime.UTC)
    table = arrow.table(
        {
            "when": [moment, None, moment],
            "image": [{"bytes": b"\0\1", "path": None}, None, {"bytes": b"", "path": "a"}],
            "a.b": [[1, 2], [], None],
            "price": [decimal.Decimal("1.10"), None, decimal.Decimal("2.25")],
            "kind": arrow.array(["x", "y", "x"]).dictionary_encode(),
            "map": arrow.array([[("k", 1)], [], None], arrow.map_(arrow.string(), arrow.int8())),
            "days": [[moment.date()], [], None],
            "nothing": [None] * 3,
            "ok": [True, False, None],
        }
    )
    path = tmp_path / "a"
    if form.startswith("parquet"):
        options = {"compression": "zstd", "data_page_version": "2.0", "write_page_index": True}
        parquet.write_table(table, path, row_group_size=2, **(options if "2" in form else {}))
    else:
        write = arrow.ipc.new_file if form == "feather" else arrow.ipc.new_stream
        options = arrow.ipc.IpcWriteOptions(compression="lz4")
        with write(str(path), table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=2)
    for columns in None, ["ok", "image"], ["days", "kind"], ["a.b"]:
        expected = table.select(columns or table.column_names).to_pylist()
        read = samples(path, columns=columns)
        assert read == expected
        assert list(read[0]) == list(expected[0])


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_long_blocks_give_pyarrows_rows(tmp_path, suffix):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    count, path, rng = 70_000, tmp_path / f"a.{suffix}", random.Random(0)
    words = [None if n % 7 == 0 else f"{n:0{n % 300}}" for n in range(count)]
    table = arrow.table({"n": range(count), "word": words, "list": [[n] for n in range(count)]})
    if suffix == "parquet":
        parquet.write_table(table, path)
    else:
        with arrow.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=999)
    dataset = Files(path)
    assert len(dataset) == count
    for n in 0, count - 1, *rng.sample(range(count), 500):
        assert dataset[n] == {"n": n, "word": words[n], "list": [n]}
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"a.{suffix} is (truncated|corrupt)"):
        Files(path)


@pytest.mark.parametrize("suffix", ["tar", "jsonl", "parquet"])
def test_columns_and_transform(tmp_path, suffix):
    write_shards(tmp_path, suffix, [2])
    kept = samples(tmp_path, columns=["id"], transform=lambda s: set(s) - {"__key__"})
    assert kept == [{"id"}, {"id"}]
    with pytest.raises(ValueError, match="'txet'"):
        Files(tmp_path, columns=["id", "txet"])
    with pytest.raises(TypeError, match="columns must be a list"):
        Files(tmp_path, columns="id")


def test_the_key_of_a_tar_is_a_column_too(tmp_path):
    write_shards(tmp_path, "tar", [1])
    assert samples(tmp_path, columns=["__key__", "id"]) == [{"__key__": "000000", "id": b"0"}]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, suffix):
    data, path = shard_bytes(suffix, range(6)), tmp_path / f"cut.{suffix}"
    size = 12 * 1024 if suffix == "tar" else len(data)  # After that come only the end's zeros.
    for cut in {*random.Random(0).sample(range(1, size), 25), size - 2, *range(512, size + 1, 512)}:
        if suffix == "jsonl" and data[cut - 1] in b"}\n":
            continue  # A whole, shorter file.
        path.write_bytes(data[:cut])
        with pytest.raises(ValueError, match=rf"Line \d of .*cut\.|cut\.{suffix} .* byte \d+"):
            Files(path)


@pytest.mark.parametrize(
    ("suffix", "at", "message"),
    [
        ("tar", 2048 + 3, "a.tar is corrupt.* at byte 2048 has a header with a wrong checksum"),
        ("jsonl.gz", 150, r"a.jsonl.gz is corrupt at or before byte \d+"),
        ("jsonl.zst", -2, r"a.jsonl.zst is corrupt at or before byte \d+"),
        ("parquet", 4, "Row group 0 of .*a.parquet is corrupt"),
        ("parquet", -8, r"The footer of .*a.parquet, from byte \d+, is corrupt"),
    ],
)
def test_a_corrupt_file_is_named_with_the_place(tmp_path, suffix, at, message):
    (path := tmp_path / f"a.{suffix}").write_bytes(shard_bytes(suffix, range(9)))
    flip(path, at % path.stat().st_size)
    with pytest.raises(ValueError, match=message):
        samples(path)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{}\n\r\n{"a": }\n', "Line 3 of .*a.jsonl is no JSON object: .* column 7"),
        ("a.jsonl.gz", gzip.compress(b"{}\n[1]\n"), "Line 2 of .*gz is no JSON object"),
        ("a.jsonl", b"{} {}", "Line 1 .* Extra data: column 4"),
        (
            "a.jsonl",
            b'{"a": "\xe9"}',
            "Line 1 .* 'utf-8' codec can't decode byte 0xe9 in position 7",
        ),
        ("a.jsonl", '{"a": 1}'.encode("utf-16"), "JSON Lines is UTF-8"),
        ("a.jsonl", b"{}\r{}\r", "LF or CRLF"),
        ("a.json", b'{\n  "a": 1\n}', "one whole object on each line"),
        ("a.json", b'[\n  {"a": 1},\n]', "a.json is neither one JSON array.* line [23]"),
        ("a.jsonl", b'[{"a": 1}]\n[{"a": 2}]', "nor a line for each object.* line 2"),
        ("a.json", b'[{"a": 1}, 2]', "Item 1 of the array in .*a.json is not a JSON object"),
        ("a.json", b"[" * 10**6, "a.json is neither one JSON array"),
        ("a.arrow", b"ARROW1\0\0" + b"x" * 99, "a.arrow is corrupt"),
        ("a.jsonl", b'{"a":' + b"[" * 10**6, "Line 1 .* no JSON object: .*(recursion|overflow)"),
        ("a.tar", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.tar", b"<!DOCTYPE html><title>Log in</title>", "a.tar is an HTML or XML page"),
        ("a.tar", b"\xfd7zXZ\0\0", "a.tar is compressed with xz"),
        ("a.tar", b"text" * 200, "a.tar is corrupt or is no tar file"),
        ("a.tar", tar_bytes([("a.x", b"")]) * 2, "end marker at byte 512, but goes on"),
        ("a.tar", tar_bytes([("a.x", b""), ("a.X", b"")]), "'a.X' twice in a row, at byte 512"),
        ("a.csv", b"a,b", "a.csv shows no known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        Files(tmp_path / name)


def test_bombs_are_refused_at_the_real_limits(tmp_path):
    info = tarfile.TarInfo("a.bin")
    info.size = 2**40
    (tmp_path / "a.tar").write_bytes(info.tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(ValueError, match="sample at byte 0 of .*a.tar .* 256 MiB"):
        Files(tmp_path / "a.tar")
    (tmp_path / "a.tar.zst").write_bytes(compressed(bytes(2**20), "zst") * 5000)
    with pytest.raises(ValueError, match="a.tar.zst .* 4 GiB inflated.* Decompress it"):
        Files(tmp_path / "a.tar.zst")


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_limits_hold_for_each_format(tmp_path, monkeypatch, suffix):
    write_shards(tmp_path, suffix, [40], size=5000)
    with monkeypatch.context() as patch:
        for module in limits, columnar:
            patch.setattr(module, "MOST_SAMPLE_BYTES", 4000)
        for module in lines, tar:
            patch.setattr(module, "CHUNK", 4000)
        with pytest.raises(
            ValueError, match=f"00.{suffix} is larger than the limit for one sample"
        ):
            Files(tmp_path)
    if suffix not in ("tar", "jsonl"):  # These have small blocks.
        for name, value in ("MOST_BLOCK_BYTES", 10**5), ("MOST_BLOCK_SAMPLES", 39):
            with monkeypatch.context() as patch:
                patch.setattr(limits, name, value)
                with pytest.raises(ValueError, match=f"00.{suffix} has to be read as one block"):
                    Files(tmp_path)


def test_a_row_group_that_inflates_from_a_dictionary_is_refused(tmp_path, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"a": ["x" * 1000] * 1000}), buffer := io.BytesIO())
    (tmp_path / "a.parquet").write_bytes(buffer.getvalue())
    monkeypatch.setattr(limits, "MOST_BLOCK_BYTES", 10**5)
    with pytest.raises(ValueError, match="Row group 0 of .*a.parquet .* smaller row_group_size"):
        samples(tmp_path)
