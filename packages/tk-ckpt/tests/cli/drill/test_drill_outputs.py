"""How the drill reads a script's own files, and which names it takes for times."""

import pytest

from tk_ckpt._drill.clocks import is_named_as_a_time
from tk_ckpt._drill.comparison import Difference
from tk_ckpt._drill.outputs import read_outputs


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("plain.csv", "epoch,loss\n0,0.5\n1,0.25\n", "loss"),
        ("excel.csv", "\ufeffepoch;loss\r\n0;0.5\r\n1;0.25\r\n", "loss"),
        ("titled.csv", "# My run\n\nepoch,loss\n0,0.5\n1,0.25\n", "loss"),
        ("bare.csv", "0,0.5\n1,0.25\n", "column 2"),
        ("notes.tsv", "note\tloss\na,b,c,d\t0.5\ne,f,g\t0.25\n", "loss"),
        (
            "rows.jsonl",
            '{"step": 1, "loss": 0.5}\n\n# Note\n{"step": 2, "loss": 0.25}\n{"st',
            "loss",
        ),
        ("history.json", '[{"loss": 0.5}, {"loss": 0.25}]', "loss"),
    ],
)
def test_every_form_of_table_gives_the_same_column(tmp_path, name, text, column):
    (tmp_path / name).write_text(text, "utf-8", newline="")
    assert [cell.text for cell in read_outputs(tmp_path, [])[name][column]] == ["0.5", "0.25"]


def test_only_names_of_measurements_are_taken_for_times():
    times = ["step_time", "dataTime", "meters/sums/ms", "img/s", "tokens_per_sec", "gpu_mem", "ETA"]
    results = ["loss", "timestep", "time_loss", "speed_error", "meters/sums/items", "lr", "beta"]
    named = [key for key in times + results if is_named_as_a_time(Difference("value", "", key))]
    assert named == times
