"""Without a transform or a collate_fn, a batch of rows has every column, in the file's types."""

import datetime
import json

import numpy as np
import pytest
import torch
from shards import tar_bytes
from torch.utils.data import ConcatDataset, Subset, default_collate

from tk_data import Files, Loader, Mix


def batch_of(dataset, **options):
    [batch] = Loader(dataset, len(dataset), **options)
    return batch


def plain(batch):
    return {k: (v.dtype, v.tolist()) if torch.is_tensor(v) else v for k, v in batch.items()}


def parquet_of(path, **columns):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table(columns), path)
    return path


def lines_of(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("workers", [0, 2])
def test_the_files_types_and_a_row_for_each_sample(tmp_path, workers):
    arrow, square = pytest.importorskip("pyarrow"), np.arange(16).reshape(4, 4).tolist()
    kinds = "bool", "uint8", "int16", "int32", "int64", "uint64", "float16", "float32", "float64"
    numbers = {kind: np.arange(4).astype(kind) for kind in kinds}
    lists = {
        "null": [1.5, None, 2.5, 3.5],
        "null inside": [[1.5], [None], [2.5], [3.5]],
        "ragged": [[1], [2, 3], [], [4]],
        "words": [["a", "b"]] * 4,
        "text": list("1234"),
        "when": [datetime.datetime(2024, 2, 29, tzinfo=datetime.UTC)] * 4,
        "image": [{"bytes": b"\1", "path": None}] * 4,
    }
    tensors = {
        "ids": arrow.array(square, arrow.list_(arrow.int32())),
        "vector": arrow.array(square, arrow.list_(arrow.float32(), 4)),
        "boxes": [[row, row] for row in square],
    }
    path = parquet_of(tmp_path / "a.parquet", **numbers, **lists, **tensors)
    assert plain(batch_of(Files(path), num_workers=workers)) == {
        **{kind: (getattr(torch, kind), values.tolist()) for kind, values in numbers.items()},
        **lists,
        "ids": (torch.int32, square),
        "vector": (torch.float32, square),
        "boxes": (torch.int64, tensors["boxes"]),
    }


def test_json_keeps_each_key_and_each_value(tmp_path):
    columns = {
        "x": [1, 2],
        "mixed": [1, 2.5],
        "huge": [1, 2**63],
        "rounded": [2**53 + 1, 0.5],
        "flag": [True, 2],
        "quoted": [1, "2"],
        "ids": [[1, 2], [3, 4]],
        "empty": [[], []],
    }
    rows = [{name: values[n] for name, values in columns.items()} for n in range(2)]
    rows[1]["weight"] = 0.5
    assert plain(batch_of(Files(lines_of(tmp_path / "a.jsonl", rows)))) == columns | {
        "x": (torch.int64, [1, 2]),
        "mixed": (torch.float64, [1, 2.5]),
        "ids": (torch.int64, [[1, 2], [3, 4]]),
        "weight": [None, 0.5],
    }


def test_shards_that_differ_in_columns_and_types(tmp_path):
    parquet_of(tmp_path / "a.parquet", x=np.int8([1]), y=np.int64([1]), z=[None])
    wider = {"x": np.int32([1000]), "y": np.float32([0.5]), "z": np.float32([2]), "weight": [3]}
    parquet_of(tmp_path / "b.parquet", **wider)
    assert plain(batch_of(Files(tmp_path))) == {
        "x": (torch.int32, [1, 1000]),
        "y": (torch.float64, [1, 0.5]),
        "z": [None, 2],
        "weight": [None, 3],
    }
    assert batch_of(Files(tmp_path, columns=["weight"])) == {"weight": [None, 3]}
    assert batch_of(Subset(Files(tmp_path), [1]))["z"].dtype is torch.float32


def test_a_field_that_a_tars_first_sample_lacks(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("a.x", b"1"), ("b.x", b"2"), ("b.y", b"3")]))
    assert batch_of(Files(tmp_path)) == {
        "__key__": ["a", "b"],
        "x": [b"1", b"2"],
        "y": [None, b"3"],
    }


def test_wrappers_keep_rows_and_users_code_is_collated_by_torch(tmp_path):
    path = parquet_of(tmp_path / "a.parquet", x=np.float32([1, 2]), ids=[[1, 2], [3, 4]])
    files, wanted = (
        Files(path),
        {"x": (torch.float32, [1, 2]), "ids": (torch.int64, [[1, 2], [3, 4]])},
    )
    for wrapped in Subset(files, [0, 1]), ConcatDataset([files]), Mix({"a": (files, 1)}):
        assert plain(batch_of(wrapped)) == wanted
    assert [plain(piece) for piece in batch_of(files, micro_batch_size=2)] == [wanted]

    class Own(Files):
        def __getitem__(self, index):
            return super().__getitem__(index)

    for batch in (
        batch_of(Files(path, transform=dict)),
        batch_of(Own(path)),
        batch_of(files, collate_fn=default_collate),
    ):
        torch.testing.assert_close(batch, default_collate(list(files)))


@pytest.mark.parametrize("workers", [0, 2])
def test_arrays_in_the_other_byte_order(workers):
    values = np.arange(6, dtype=np.dtype("f4").newbyteorder()).reshape(3, 2)
    assert torch.equal(batch_of(values, num_workers=workers), torch.arange(6.0).view(3, 2))
