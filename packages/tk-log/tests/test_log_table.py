import csv
import math
import os
import random

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from ranks import run_ranks
from tk_log import Table

HEADER = ["epoch", "note"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "missing/table.tsv"


def read(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file, delimiter="\t"))


def epochs(path):
    header, *rows = read(path)
    assert header == HEADER
    return [int(epoch) for epoch, _ in rows]


def attempt(path, logged, state=None, **options):
    states = {}
    with Table(path, HEADER, **options) as table:
        if state:
            table.load_state_dict(state)
        for epoch in logged:
            table.log({"note": 'two\nlines, "quoted"', "epoch": epoch})
            states[epoch] = table.state_dict()
    return states


def test_a_restart_appends_under_one_header(path):
    attempt(path, [0, 1])
    assert attempt(path, [2]) == {2: {"rows": 3}}
    assert epochs(path) == [0, 1, 2]


def test_the_first_log_cuts_to_the_restored_count_and_keeps_the_rest_aside(path):
    states = attempt(path, [0, 1, 2], append=False)
    attempt(path, [], states[0], append=False)
    assert epochs(path) == [0, 1, 2]
    attempt(path, [5], states[0], append=False)
    assert epochs(path) == [0, 5]
    attempt(path, [7], append=False)
    assert epochs(path) == [7]
    assert epochs(path.with_name("table.superseded.tsv")) == [1, 2, 0, 5]


@pytest.mark.parametrize("fork", [0, 3], ids=["from scratch", "from another folder"])
@pytest.mark.parametrize("seed", range(5))
def test_any_kills_leave_the_unbroken_table_and_state(tmp_path, path, seed, fork):
    draw = random.Random(seed)
    states = {-1: None} | attempt(tmp_path / "unbroken.tsv", range(20), append=False)
    start = fork
    for _ in range(5):
        made = attempt(
            path, range(start, start + draw.randint(0, 3)), states[start - 1], append=False
        )
        assert made.items() <= states.items()
        start = draw.choice([start - 1, *made]) + 1
    attempt(path, range(start, 20), states[start - 1], append=False)
    assert epochs(path) == list(range(fork, 20))


def test_a_rollback_inside_one_process_cuts_too(path):
    with Table(path, ["a"], append=False) as table:
        table.log({"a": 1})
        state = table.state_dict()
        table.log({"a": 2})
        table.load_state_dict(state)
        table.log({"a": 3})
        assert read(path) == [["a"], ["1"], ["3"]]


@pytest.mark.parametrize("torn", [b"1", b'1\t"two\n', b'1\t"two\nli', b'1\t"\xc3', b"\0\0\0"])
@pytest.mark.parametrize("state", [None, {"rows": 1}])
def test_a_torn_row_is_kept_aside_with_a_warning(path, torn, state, caplog):
    attempt(path, [0])
    path.write_bytes(path.read_bytes() + torn)
    attempt(path, [1], state, append=not state)
    assert epochs(path) == [0, 1]
    assert torn in path.with_name("table.superseded.tsv").read_bytes()
    assert "torn" in caplog.text


@pytest.mark.parametrize(
    "saved",
    [
        b"epoch\tnote\r\n0\ta\r\n",
        b"\xef\xbb\xbfepoch\tnote\n0\ta\n",
        b"epoch\tnote\n0\ta",
        b'\xef\xbb\xbf"epoch"\t"note"\r\n0\t"a"',
        b"epoch\tnote\r0\ta\r",
        b"epoch\tnote\n0\ta\n\n\n",
        b"epoch\tnote\r\n0\ta\r\n\t\r\n\t\r\n",
    ],
)
@pytest.mark.parametrize("state", [None, {"rows": 1}])
def test_a_file_that_a_spreadsheet_saved_again_is_appended_to(tmp_path, saved, state):
    path = tmp_path / "table.tsv"
    path.write_bytes(saved)
    with Table(path, HEADER, append=not state) as table:
        if state:
            table.load_state_dict(state)
        table.log({"epoch": 1, "note": "b"})
        assert table.state_dict() == {"rows": 2}
    assert read(path) == [HEADER, ["0", "a"], ["1", "b"]]
    assert path.read_bytes().endswith(b"b\r\n" if b"\r\n" in saved else b"b\n")
    assert list(tmp_path.iterdir()) == [path]


def test_comments_and_a_retyped_header_do_not_shift_the_rows(tmp_path):
    path = tmp_path / "table.tsv"
    path.write_text(kept := "# Exported\nEPOCH \tNote\n0\ta\n# fine\n#1\tb\n")
    with Table(path, HEADER, append=False) as table:
        table.load_state_dict({"rows": 2})
        table.log({"epoch": 2, "note": "c"})
    assert path.read_text() == kept + "2\tc\n"


def test_empty_cells_after_the_header_are_no_other_header(tmp_path):
    (tmp_path / "table.tsv").write_text("epoch\tnote\t\n0\ta\t\n")
    assert attempt(tmp_path / "table.tsv", [1]) == {1: {"rows": 2}}


@pytest.mark.parametrize("append", [True, False])
def test_another_header_is_an_error_that_shows_both(path, append):
    attempt(path, [0])
    with pytest.raises(ValueError, match=r"\['epoch', 'note'\], but this Table has \['a', 'b'\]"):
        Table(path, ["a", "b"], append=append)
    assert epochs(path) == [0]


@pytest.mark.parametrize("header", ["ab", [], ["a", "a"], [1], {"a", "b"}])
def test_a_bad_header_is_refused(path, header):
    with pytest.raises(ValueError, match="header"):
        Table(path, header)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"epoch": 1}, r"missing: \['note'\]"),
        ({"epoch": 1, "note": "", "lr": 1}, r"extra: \['lr'\]"),
        ({"epoch": 1, "note": [1]}, "'note' is of type list"),
        ({"epoch": 1, "note": "x" * 200_000}, "'note' has 200000 characters"),
        ([1, "a"], "must map names"),
    ],
)
def test_a_bad_row_is_named_and_changes_nothing(path, row, message):
    attempt(path, [0])
    with Table(path, HEADER, append=False) as table, pytest.raises(Exception, match=message):
        table.log(row)
    assert epochs(path) == [0]


def test_text_is_never_a_formula_and_numbers_stay_numbers(path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "-"]
    others = [-1.5, -3, "-1e-3", torch.tensor(-2.0), math.nan, "$5", "a=b", None]
    for _ in range(2):
        with Table(path, ["=name"], append=False) as table:
            for value in formulas + others:
                table.log({"=name": value})
    assert [cell for (cell,) in read(path)] == [
        *(f"'{text}" for text in ["=name", *formulas]),
        *["-1.5", "-3", "-1e-3", "-2.0", "nan", "$5", "a=b", ""],
    ]


def test_a_row_of_empty_cells_counts(path):
    for rows in (1, 2):
        with Table(path, HEADER) as table:
            table.log({"epoch": None, "note": ""})
        assert table.state_dict() == {"rows": rows}
    assert read(path) == [HEADER, ["", ""], ["", ""]]


def test_any_text_comes_back_and_counts_as_one_row(tmp_path_factory):
    text = st.text(st.sampled_from("a\t\n\r\"'\\, é\x85\u2028\x0c"), max_size=6).map("x{}".format)

    @settings(derandomize=True, deadline=None, max_examples=50, database=None)
    @given(st.lists(text, min_size=1, max_size=3, unique=True), text)
    def check(header, value):
        path = tmp_path_factory.mktemp("table") / "table.tsv"
        for rows in (1, 2):
            with Table(path, header) as table:
                table.log(dict.fromkeys(header, value))
            assert table.state_dict() == {"rows": rows}
        assert read(path) == [header, *[[value] * len(header)] * 2]

    check()


def test_rows_are_on_disk_when_a_state_counts_them(path, monkeypatch):
    with Table(path, ["a"]) as table:
        table.log({"a": 1})
        sizes = []
        monkeypatch.setattr(os, "fsync", lambda file: sizes.append(os.fstat(file).st_size))
        table.state_dict()
        assert sizes == [len("a\n1\n")]


def _tables_on_ranks(folder):
    rank = dist.get_rank()
    dist.barrier()
    attempt(folder / "shared.tsv", [0, 1] if rank == 0 else [], append=False)
    return attempt(folder / f"{rank}.tsv", range(rank + 1), append=False)[rank]


def test_ranks_may_share_a_table_that_one_writes_or_have_one_each(tmp_path):
    states = run_ranks(_tables_on_ranks, 3, tmp_path)
    assert epochs(tmp_path / "shared.tsv") == [0, 1]
    assert epochs(tmp_path / "2.tsv") == [0, 1, 2]
    with Table(tmp_path / "0.tsv", HEADER) as table:
        assert [table.reshard_state(states, rank, 4)["rows"] for rank in range(4)] == [1, 2, 3, 1]
