"""Folders as common tools write them: nothing is dropped or added without a word."""

import datetime
import decimal
import gzip
import json
import shutil

import pytest
from shards import ids, shard_bytes

from tk_data import Files, Loader

ROWS = [{"id": n, "label": n % 3 * 5, "lang": ["en", "a b/é"][n % 2]} for n in range(12)]


def rows(paths, **options):
    return sorted(Files(paths, **options), key=lambda row: row["id"])


def write(folder, contents):
    """A range stands for those samples, in the format that a second item or the name gives."""
    for name, data in contents.items():
        if not isinstance(data, bytes):
            numbers, suffix = data if isinstance(data, tuple) else (data, name.partition(".")[2])
            data = shard_bytes(suffix, numbers)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def array(numbers):
    return json.dumps([json.loads(shard_bytes("jsonl", [n])) for n in numbers], indent=1).encode()


A, B = range(3), range(3, 5)
INFO = json.dumps({"description": "x", "splits": [{"n": 1}, {"n": 2}]}, indent=1).encode()
LAYOUTS = {
    "partly compressed": {"part-0.json.gz": A, "part-1.json": B, "dataset_info.json": INFO},
    "names like clutter": {"a.md/0.jsonl": A, "b.sh/_SUCCESS": b"", "b.sh/LICENSE.jsonl": B},
    "other names": {"books.jsonl": A, "web.json": B, "stats.json": b'{"books": 3}\n'},
    "an array too": {"books.jsonl": A, "web.json": array(B)},
    "arrays": {"a.json": array(A), "b.json": array(B), "dataset_infos.json": INFO},
    "statistics": {"0.jsonl": A, "0.json": INFO, "1.jsonl": B, "1_stats.json": INFO},
    "Spark": {
        "part-00000-1f.c000.snappy.parquet": (A, "parquet"),
        "part-00001-1f.c000.snappy.parquet": (B, "parquet"),
        ".part-00000-1f.c000.snappy.parquet.crc": b"crc",
        "_SUCCESS": b"",
        "_committed_77": b'{"added": []}',
        "_temporary/0/part-00002.parquet": (B, "parquet"),
    },
    "Dask": {"part.0.parquet": (A, "parquet"), "part.1.parquet": (B, "parquet"), "_metadata": b"P"},
    "Athena": {"20240101_00_ab_1f": (A, "parquet"), "20240101_00_ab_2e": (B, "parquet")},
    "Athena's JSON": {"000000_0.gz": (A, "jsonl.gz"), "000001_0.gz": (B, "jsonl.gz")},
    "other suffixes": {"a.parq": (A, "parquet"), "b.data": (B, "parquet"), "README.md": b"#"},
    "img2dataset": {
        **{"00000.tar": A, "00000.parquet": A, "00000_stats.json": INFO},
        **{"00001.tar": B, "00001.parquet": B, "00001_stats.json": INFO},
    },
    "a hub's repository": {
        **{"data/a.parquet": A, "data/b.parquet": B, "README.md": b"#", "LICENSE": b"Free"},
        **{".gitattributes": b"*", "load.py": b"pass", ".cache/huggingface/a.parquet.lock": b""},
    },
    "OpenCLIP": {"0.tar": A, "1.tar": B, "sizes.json": INFO, "_info.json": INFO, "__len__": b"5"},
    "indexed tars": {"a.tar": A, "a.tar.idx": b"1", "b.tar": B, "SHA256SUMS": b"0", "x.yaml": b"a"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_data_and_nothing_else(tmp_path, caplog, layout):
    write(tmp_path, LAYOUTS[layout])
    for paths in tmp_path, tmp_path / "**":
        assert ids(Files(paths)) == list(range(5))
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("b.csv", b"id\n3"),
        ("_b.parquet", B),
        ("_old/b.parquet", B),
        ("b.parquet.tmp", (B, "parquet")),
        ("b.txt", (B, "jsonl")),
        ("labels.json", array(B)),
        ("counts.json", b'{"a": 3}'),
    ],
)
def test_what_may_be_data_and_is_not_read_is_reported(tmp_path, caplog, name, data):
    write(tmp_path, {"a.parquet": A, name: data})
    assert ids(Files(tmp_path)) == [0, 1, 2]
    assert f"1 of the files in {tmp_path} are not read, such as {tmp_path}/{name}" in caplog.text


def test_a_last_shard_of_one_row_and_a_cache_among_the_data(tmp_path):
    write(tmp_path, {"part-0.jsonl.gz": range(4), "part-1.json": range(4, 5)})
    for _ in "indexed", "cached":
        assert ids(Files(tmp_path, cache=tmp_path / "cache")) == list(range(5))


def test_what_is_named_is_read_whatever_its_name(tmp_path):
    write(tmp_path, {"_a.jsonl": A, "b.txt": (B, "jsonl"), "c/meta.json": A, "d.log": (B, "jsonl")})
    assert ids(Files([tmp_path / "_*", tmp_path / "b.txt"])) == list(range(5))
    assert ids(Files([tmp_path / "*/meta.json", tmp_path / "*.log"])) == list(range(5))


@pytest.mark.parametrize("writer", ["pandas", "duckdb", "polars"])
def test_partitions_are_columns_as_pyarrow_reads_them(tmp_path, caplog, writer):
    tool, pandas = pytest.importorskip(writer), pytest.importorskip("pandas")
    frame, folder = pandas.DataFrame(ROWS), tmp_path / "lr=0.1" / "table"
    folder.parent.mkdir()
    if writer == "pandas":
        frame.to_parquet(folder, partition_cols=["label", "lang"])
        assert sorted(pandas.read_parquet(folder).to_dict("records"), key=lambda r: r["id"]) == ROWS
    elif writer == "duckdb":
        tool.sql(f"COPY frame TO '{folder}' (FORMAT parquet, PARTITION_BY (label, lang))")
    else:
        tool.DataFrame(ROWS).write_parquet(folder, partition_by=["label", "lang"])
    (folder / "_committed_1").write_text('{"added": []}')
    for paths in folder, folder / "*", folder / "*/*/*.parquet", folder.rglob("*.parquet"):
        assert rows(paths) == ROWS
    assert rows(folder, columns=["id", "lang"]) == [{k: r[k] for k in ("id", "lang")} for r in ROWS]
    assert [row["label"] for row in Files(folder, columns=["label"])] == [0] * 4 + [10] * 4 + [
        5
    ] * 4
    assert not caplog.text


def test_partitions_of_json_with_a_null_and_a_mixed_key(tmp_path):
    names = "_k=1/v=__HIVE_DEFAULT_PARTITION__", "_k=x/v=-07"
    write(tmp_path, {f"{name}/a.json.gz": gzip.compress(b'{"id": 0}\n' * 2) for name in names})
    assert list(Files(tmp_path))[1:3] == [
        {"id": 0, "_k": "1", "v": None},
        {"id": 0, "_k": "x", "v": -7},
    ]


@pytest.mark.parametrize("partition_by", [None, ["lang"]])
def test_a_delta_table_has_only_its_current_rows(tmp_path, partition_by):
    delta, arrow = pytest.importorskip("deltalake"), pytest.importorskip("pyarrow")
    for part in ROWS[:6], ROWS[6:]:
        table = arrow.Table.from_pylist(part)
        delta.write_deltalake(tmp_path, table, mode="append", partition_by=partition_by)
    assert rows(tmp_path) == ROWS
    delta.DeltaTable(tmp_path).delete("id = 3")
    delta.DeltaTable(tmp_path).create_checkpoint()
    current = delta.DeltaTable(tmp_path).file_uris()
    for paths in tmp_path, tmp_path / "**/*.parquet", tmp_path / "**":
        assert rows(paths) == ROWS[:3] + ROWS[4:]
    (tmp_path / "_delta_log" / f"{0:020}.json").unlink()
    with pytest.raises(ValueError, match="Delta table with a long or pruned log.*list of its"):
        Files(tmp_path)
    assert partition_by or rows(current) == ROWS[:3] + ROWS[4:]


def test_a_delta_tables_partitions_have_the_tables_types(tmp_path):
    delta, arrow = pytest.importorskip("deltalake"), pytest.importorskip("pyarrow")
    moment = datetime.datetime(2024, 2, 29, 1, 2, 3, tzinfo=datetime.UTC)
    keys = {"zip": "01234", "ok": False, "n": 2**40, "x": 0.1, "price": decimal.Decimal("1.10")}
    keys |= {"day": moment.date(), "at": moment}
    table = arrow.Table.from_pylist([{"id": 0} | keys])
    delta.write_deltalake(tmp_path, table, partition_by=list(keys))
    assert repr(rows(tmp_path)) == repr([{"id": 0} | keys])
    [batch] = Loader(Files(tmp_path), 1)
    assert [str(batch[key].numpy().dtype) for key in ("ok", "n", "x")] == [
        "bool",
        "int64",
        "float64",
    ]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("metadata/00001-1f.metadata.json", b"{}", "Iceberg or Hudi"),
        (".hoodie/hoodie.properties", b"a=b", "Iceberg or Hudi"),
        (f"_delta_log/{0:020}.json", b'{"add":{"deletionVector":{}}}', "deletion vectors"),
    ],
)
def test_a_table_whose_deleted_rows_cannot_be_told_is_refused(tmp_path, name, data, message):
    write(tmp_path, {"day=1/a.parquet": A, name: data})
    with pytest.raises(ValueError, match=f"{message}.*Export it as Parquet"):
        Files(tmp_path)
    assert ids(Files([tmp_path / "day=1/a.parquet"])) == [0, 1, 2]


def test_a_folder_from_save_to_disk_with_caches_and_old_shards(tmp_path, caplog):
    datasets = pytest.importorskip("datasets")
    for shards in 3, 2:
        datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "train", num_shards=shards)
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"id": -1}).shuffle(seed=0)
    assert len(list(tmp_path.glob("train/*.arrow"))) > 5
    assert list(Files(tmp_path)) == list(Files(tmp_path / "train/*")) == ROWS
    assert not caplog.text
    shutil.copytree(tmp_path / "train", tmp_path / "test")
    with pytest.raises(ValueError, match="several splits"):
        Files(tmp_path)


def test_duckdbs_types_are_pyarrows_rows(tmp_path):
    duckdb, parquet = pytest.importorskip("duckdb"), pytest.importorskip("pyarrow.parquet")
    columns = """
        uuid() AS u, [uuid()] AS us, {'u': uuid()} AS inside, '{"a": 1}'::JSON AS j,
        INTERVAL 1 DAY AS i, 1.5::DECIMAL(9, 2) AS d, TIME '01:02:03' AS t, MAP {'k': 1} AS m,
        [1, 2]::FLOAT[2] AS v, 'a'::ENUM('a', 'b') AS e, 7::UBIGINT AS n
    """
    duckdb.sql(f"COPY (SELECT {columns} FROM range(3)) TO '{tmp_path}/a.parquet'")
    assert list(Files(tmp_path)) == parquet.read_table(tmp_path / "a.parquet").to_pylist()


def test_polars_views_and_categories_do_not_swell_the_cache(tmp_path):
    polars, count = pytest.importorskip("polars"), 20_000
    words = [f"a word that is long enough to be stored apart {n}" for n in range(count)]
    frame = polars.DataFrame({"word": words, "words": [[word] for word in words]})
    frame = frame.with_columns(kind=polars.col("word").cast(polars.Categorical))
    frame.write_ipc(tmp_path / "a.arrow")
    dataset = Files(tmp_path / "a.arrow", cache=tmp_path / "cache")
    assert [dataset[n] for n in range(0, count, 99)] == frame.to_dicts()[::99]
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/blocks/*")) < 300 * count
