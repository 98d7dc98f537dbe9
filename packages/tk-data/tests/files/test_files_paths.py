"""Globs, brace ranges, folders and lists, which mean the same in every store."""

import bz2
import functools
import http.server
import lzma
import sys
import threading
from pathlib import Path

import pytest
from shards import ids, shard_bytes, write_shards

from object_store import client
from tk_data import Files
from tk_data._common import s3_retries

NAMES = ["a/s-08.jsonl", "a/s-09.jsonl", "a/s-10.jsonl", "a/sub/t.jsonl.gz", "b/[1].jsonl"]
NAMES += [f"c/{n}.jsonl" for n in range(8, 13)] + ["d[v1]/s-0.jsonl", "d1/s-0.jsonl"]
CLUTTER = ["a/README.md", "a/dataset_info.json", "a/._s-08.jsonl", "a/.git/u.jsonl", "a/_tmp/v.pq"]
EXPANSIONS = [
    ("a/s-09.jsonl", [1]),
    ("a/*.jsonl", [0, 1, 2]),
    ("a/s-0[8-9].json?", [0, 1]),
    ("a/**/*.gz", [3]),
    ("a/**/*.jsonl", [0, 1, 2]),
    ("*/s-1*", [2]),
    ("a/s-{08..10}.jsonl", [0, 1, 2]),
    ("c/{8..12}.jsonl", [7, 8, 9, 5, 6]),
    ("{b,a/sub}/*", [3, 4]),
    ("b/[1].jsonl", [4]),
    ("d[v1]/*.jsonl", [10]),
    ("d[v1]/s-[0-9].jsonl", [10]),
    ("d[v1]", [10]),
    ("d[v12]/*.jsonl", [11]),
    ("a/s*", [0, 1, 2]),
    ("[ab]/su*", [3]),
    ("a", [0, 1, 2, 3]),
    ("a/", [0, 1, 2, 3]),
    (["b", "a/s-10.jsonl", "a/s-0*", "a/s-10.jsonl"], [4, 2, 0, 1, 2]),
]


@pytest.fixture(params=["local", "s3", "memory"])
def root(request, tmp_path):
    contents = {name: shard_bytes(name, [number]) for number, name in enumerate(NAMES)}
    contents |= dict.fromkeys(CLUTTER, b"no data")
    if request.param == "s3":
        pytest.importorskip("boto3")
        bucket, s3 = request.getfixturevalue("bucket"), client()
        for name, data in contents.items():
            s3.put_object(Bucket=bucket, Key=f"data/{name}", Body=data)
        return f"s3://{bucket}/data"
    if request.param == "memory":
        system = pytest.importorskip("fsspec").filesystem("memory")
        system.pipe({f"{tmp_path}/{name}": data for name, data in contents.items()})
        return f"memory://{tmp_path}"
    for name, data in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    return str(tmp_path)


def test_each_form_of_paths(root):
    for paths, expected in EXPANSIONS:
        full = f"{root}/{paths}" if isinstance(paths, str) else [f"{root}/{p}" for p in paths]
        assert ids(Files(full)) == expected, paths
    for paths, message in [
        ("a/*.tar", r"No file matches .*/a/\*\.tar"),
        ("a/s-{08..11}.jsonl", "a/s-11.jsonl' is neither a file nor a folder"),
        ("c/{8..13}.jsonl", "c/13.jsonl' is neither"),
        ("nothing", "nothing' is neither"),
        ("{000000..999998}.tar", "000000.tar' is neither"),
        ("a{.tar", "a{.tar' is neither"),
    ]:
        with pytest.raises(FileNotFoundError, match=message):
            Files(f"{root}/{paths}")


def test_local_paths_as_people_write_them(tmp_path, monkeypatch):
    (path,) = write_shards(tmp_path / "odd[1]{a,b}", "jsonl", [2])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    relative = path.relative_to(tmp_path)
    forms = path, path.parent, f"file://{path}", f"~/{relative}", relative, tmp_path.glob("*/*")
    forms += f"{path.parent}/*.jsonl", f"{relative.parent}/{{00..00}}.jsonl"
    datasets = [Files(paths) for paths in forms]
    monkeypatch.chdir("/")
    assert [ids(dataset) for dataset in datasets] == [[0, 1]] * 8
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]  # Nothing is written beside it.


def test_bad_paths(tmp_path):
    write_shards(tmp_path / "two", "jsonl", [1])
    write_shards(tmp_path / "two", "tar", [1])
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "a.txt").touch()
    (tmp_path / "gone.tar").symlink_to("elsewhere")
    for paths, error, message in [
        ([], ValueError, "paths is empty"),
        ("", ValueError, "empty string"),
        (3, TypeError, "PathLike object, not int"),
        ({"train": "a.tar"}, TypeError, "give one of its values"),
        ("nothing-*.tar", FileNotFoundError, f"No file matches '{Path.cwd()}/nothing"),
        (Path("s3://bucket/a.tar"), ValueError, "pass a str, not a Path"),
        ("a-{0..99999999999}.tar", ValueError, "the limit is 1,000,000"),
        (tmp_path / "two", ValueError, "several formats.*Choose with a glob"),
        (tmp_path / "text", FileNotFoundError, "None of the 1 files"),
        (tmp_path / "*.tar", FileNotFoundError, "gone.tar links to elsewhere"),
    ]:
        with pytest.raises(error, match=message):
            Files(paths)


@pytest.mark.parametrize(
    ("suffix", "module", "extra"),
    [("parquet", "pyarrow", "parquet"), ("jsonl.zst", "zstandard", "zstd")],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, suffix, module, extra):
    write_shards(tmp_path, suffix, [1])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"`pip install {module}`.* extra `{extra}`"):
        Files(tmp_path)


def test_a_store_without_versions_is_indexed_again(tmp_path):
    system = pytest.importorskip("fsspec").filesystem("memory")
    for numbers in [1, 2], [2, 1]:
        system.pipe(f"{tmp_path}/a.jsonl", shard_bytes("jsonl", numbers))
        assert ids(Files(f"memory://{tmp_path}/a.jsonl")) == numbers


def test_an_http_server_that_ignores_ranges_and_sometimes_fails(tmp_path, monkeypatch):
    pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(s3_retries, "_FIRST_PAUSE", 0.001)
    write_shards(tmp_path, "parquet", [70, 3])
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            requests.append(self.path)
            return self.send_error(503) if len(requests) in (1, 2, 7) else super().send_head()

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert ids(Files(url + "/{00..01}.parquet?download=1")) == list(range(73))
            assert ids(Files(url + "/*.parquet")) == list(range(73))
            with pytest.raises(FileNotFoundError, match="02.parquet"):
                Files(url + "/02.parquet")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("names", "refused"),
    [
        (["data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"], True),
        (["train/00.jsonl", "val/00.jsonl"], True),
        (["pretrain_train.jsonl", "pretrain_dev.jsonl"], True),
        (["train/medieval.jsonl", "train/unit_test.jsonl"], False),
        (["c4-train.00001-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz"], True),
        (["train-00000-of-00001-9a1f3c.jsonl", "test-00000-of-00001-b7e0aa.jsonl"], True),
        (["train2017/a.jsonl", "val2017/b.jsonl"], True),
        (["train-0.jsonl", "validation_matched-0.jsonl"], True),
        (["constraints.jsonl", "web-dev.jsonl"], False),
        (["train-tickets.jsonl", "web-dev.jsonl"], False),
        (["test/a.jsonl", "test/b.jsonl"], False),
    ],
)
def test_a_folder_with_held_out_data_is_not_trained_on_whole(tmp_path, names, refused):
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(shard_bytes("jsonl", [number]))
    assert sorted(ids(Files(tmp_path / "**" / "*.json*"))) == [0, 1]
    if refused:
        with pytest.raises(ValueError, match=f"several splits.*{names[0]} and .*{names[1]}"):
            Files(tmp_path)
    else:
        assert ids(Files(tmp_path)) == [0, 1]


@pytest.mark.parametrize("copy", ["00.jsonl", "00 (1).jsonl.gz", "latest"])
def test_a_copy_of_a_shard_is_reported(tmp_path, caplog, copy):
    paths = write_shards(tmp_path / "v2", "jsonl.gz", [3, 0, 0, 3])
    assert len(Files([tmp_path, paths[0]])) == 9
    assert not caplog.text
    if copy == "latest":
        (tmp_path / copy).symlink_to("v2")
    else:  # As unzstd and a second download leave them.
        (tmp_path / "v2" / copy).write_bytes(shard_bytes(copy, range(3)))
    Files(tmp_path)
    [warning] = caplog.messages
    assert copy in warning
    assert f"{paths[0]} seem to hold the same samples" in warning


@pytest.mark.parametrize(
    ("suffix", "name", "compress"),
    [("xz", "xz", lzma.compress), ("bz2", "bzip2", lambda data: bz2.compress(data, 1))],
)
def test_a_folders_shard_in_another_compression_is_not_passed_over(
    tmp_path, suffix, name, compress
):
    write_shards(tmp_path, "jsonl", [2])
    (tmp_path / f"01.jsonl.{suffix}").write_bytes(compress(shard_bytes("jsonl", [2])))
    with pytest.raises(ValueError, match=f"01.jsonl.{suffix} is compressed with {name}"):
        Files(tmp_path)


def test_a_folders_shards_under_the_names_that_pandas_suggests(tmp_path):
    _, second = write_shards(tmp_path, "parquet", [2, 2])
    second.rename(f"{second}.gzip")
    assert ids(Files(tmp_path)) == [0, 1, 2, 3]


def test_the_lines_of_a_list_of_shards(tmp_path):
    first, second = write_shards(tmp_path, "jsonl", [1, 1])
    (tmp_path / "list.txt").write_bytes(f"\ufeff{second} \r\n\r\n{first}\r\n\r\n".encode())
    with (tmp_path / "list.txt").open(encoding="utf-8") as lines:
        assert ids(Files(lines)) == [1, 0]
    with pytest.raises(FileNotFoundError, match=r"'\S+/ 01.jsonl' is neither"):
        Files(f"{tmp_path}/{{00, 01}}.jsonl")
