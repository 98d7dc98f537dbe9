"""The sinks, read back with their own libraries."""

import json
import math
import os
import random
import sys

import numpy as np
import pytest
import torch
from log_support import attempt, python, steps
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

from tk_log import Histogram, Image, Run

BOARD = {"sinks": ["tensorboard"]}


def curves(folder):
    """Return what TensorBoard shows, after checking that its two readers agree."""
    old = event_accumulator.EventAccumulator(str(folder / "tensorboard")).Reload()
    new = plugin_event_accumulator.EventAccumulator(str(folder / "tensorboard")).Reload()
    found = {tag: [(e.step, e.value) for e in old.Scalars(tag)] for tag in old.Tags()["scalars"]}
    for tag, points in found.items():
        assert [(e.step, make_ndarray(e.tensor_proto)) for e in new.Tensors(tag)] == points
    return found


def losses(*steps):
    return {"loss": [(step, step / 8) for step in steps]}


def test_tensorboard_gets_numbers_and_text(tmp_path):
    with Run(tmp_path, **BOARD) as run:
        run.log(3, {"a": True, "b": -math.inf, "c": 10**400, "note": "é=$", "none": None})
        assert curves(tmp_path) == {"a": [(3, 1)], "b": [(3, -math.inf)], "c": [(3, math.inf)]}
    reader = plugin_event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert list(reader.PluginTagToContent("text")) == ["note"]
    assert make_ndarray(reader.Tensors("note")[0].tensor_proto).item().decode() == "é=$"


def test_tensorboard_keeps_the_half_of_a_step_that_the_checkpoint_had(tmp_path):
    with Run(tmp_path, **BOARD) as run:
        run.log(2, {"loss": 2})
        state = run.state_dict()
        run.log(2, {"accuracy": -1})
        run.log(3, {"loss": -1, "stale": -1})
    for _ in range(3):
        with Run(tmp_path, **BOARD) as run:
            run.load_state_dict(state)
            run.log(2, {"accuracy": 1})
            run.log(4, {"loss": 4})
        assert curves(tmp_path) == {"loss": [(2, 2), (4, 4)], "accuracy": [(2, 1)]}


def test_a_running_tensorboard_follows_a_restart(tmp_path):
    states = attempt(tmp_path, [1, 2, 3, 4], **BOARD)
    reader = plugin_event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    attempt(tmp_path, [3, 5], states[2], **BOARD)
    assert [event.step for event in reader.Reload().Tensors("loss")] == [1, 2, 3, 5]


def test_tensorboard_catches_up_with_attempts_that_ran_without_it(tmp_path):
    states = attempt(tmp_path, [1, 2, 3], **BOARD)
    states |= attempt(tmp_path, [4, 5, 6], states[1])
    attempt(tmp_path, [7], states[6], **BOARD)
    assert curves(tmp_path) == losses(1, 4, 5, 6, 7)
    attempt(tmp_path, [1], **BOARD)
    assert curves(tmp_path) == losses(1)


@pytest.mark.parametrize("padding", [b"", b"\0" * 64], ids=["short", "zeros"])
@pytest.mark.parametrize("lost", [1, 10, 50, 1000])
def test_events_that_a_power_cut_lost_are_written_again(tmp_path, lost, padding):
    states = attempt(tmp_path, [1, 2, 3], **BOARD)
    (path,) = (tmp_path / "tensorboard").iterdir()
    path.write_bytes(path.read_bytes()[:-lost] + padding)
    attempt(tmp_path, [4], states[3], **BOARD)
    assert curves(tmp_path) == losses(1, 2, 3, 4)


def media(step):
    return {
        "by_class": torch.tensor([step, 0.5]),
        "weights": Histogram([0, 0, step], bins=2),
        "sample": Image(torch.full((3, 2, 4), step / 10)),
    }


def test_tensorboard_has_each_steps_media_once(tmp_path):
    with Run(tmp_path) as run:  # The sink is new at the restart, and catches up.
        run.log(1, media(1) | {"long": torch.ones(300)})
        state = run.state_dict()
    for _ in range(2):
        with Run(tmp_path, **BOARD) as run:
            run.load_state_dict(state)
            run.log(2, media(2))
    assert curves(tmp_path) == {"by_class/0": [(1, 1), (2, 2)], "by_class/1": [(1, 0.5), (2, 0.5)]}
    reader = event_accumulator.EventAccumulator(str(tmp_path / "tensorboard"), {"histograms": 0})
    reader.Reload()
    files = [path.read_bytes() for path in sorted((tmp_path / "images").iterdir())]
    images = [(e.step, e.width, e.height, e.encoded_image_string) for e in reader.Images("sample")]
    assert images == [(1, 4, 2, files[0]), (2, 4, 2, files[1])]
    bars = [(e.step, e.histogram_value) for e in reader.Histograms("weights")]
    assert [(step, each.bucket_limit, each.bucket) for step, each in bars] == [
        (1, [0.5, 1], [2, 1]),
        (2, [1, 2], [2, 1]),
    ]
    assert reader.Histograms("long")[0].histogram_value.bucket == [1] * 300


def test_a_sink_that_draws_changes_none_of_trainings_draws_and_gets_fresh_ones(tmp_path):
    def draw():
        return random.random(), random.gauss(), np.random.normal(), torch.rand(()).item()

    def retrying(step, values):
        drawn.append(draw())
        if step == 2:
            raise ConnectionError

    def train(sinks):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with Run(tmp_path, sinks=sinks) as run:
            return [(run.log(step, {}), run.log(step, {}), draw()) for step in range(4)]

    drawn = []
    assert train([retrying]) == train([])
    assert all(len(set(column)) == 8 for column in zip(*drawn, strict=True))


def wandb_attempts(folder):
    """Return the run id and the rows in each offline file, which is in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, offset, records = path.read_bytes(), 7, []
        assert len(data) < 32768  # One block, so that no record is split.
        while offset < len(data):
            end = offset + 7 + int.from_bytes(data[offset + 4 : offset + 6], "little")
            records.append(Record.FromString(data[offset + 7 : end]))
            offset = end
        rows = [
            {
                item.key or ".".join(item.nested_key): json.loads(item.value_json)
                for item in row.history.item
            }
            for row in records
            if row.HasField("history")
        ]
        (run_id,) = {record.run.run_id for record in records if record.HasField("run")}
        yield run_id, [{k: v for k, v in row.items() if k[0] != "_"} for row in rows]


def test_wandb_continues_the_same_run_and_drops_no_row(tmp_path):
    source = """
        import random, sys, time
        from tk_log import Run
        before = random.getstate()
        sys.argv += ["--password", "hush" + "hush"]
        for rows in [[(1, "loss"), (2, "loss"), (2, "accuracy")], [(2, "accuracy"), (3, "loss")]]:
            with Run("run", {"lr": 0.1, "hf_token": "hush" * 3}, sinks=["wandb"]) as run:
                for step, key in rows:
                    run.log(step, {key: step / 2})
            time.sleep(len(rows) == 3)  # wandb names its folders by the second.
        assert random.getstate() == before

        from tk_log import Histogram, Image
        state = None
        for steps in [(1, 2), (2, 3)]:
            with Run("media", sinks=["wandb"]) as run:
                if state:
                    run.load_state_dict(state)
                for step in steps:
                    row = {"a": [step, 0], "b": Histogram([0, step], 1), "c": Image([[step]])}
                    run.log(step, row | {"seconds": steps[0]})
                    state = state or run.state_dict()
            time.sleep(1 in steps)

        import wandb
        with wandb.init(id="mine", dir="own") as mine:
            Run("own", sinks=["wandb"]).log(1, {"loss": 1})
            Run("own").close()  # Ends the first Run, but not the user's wandb run.
            mine.log({"extra": 2})
    """
    (tmp_path / "own").mkdir()
    home = {name: str(tmp_path) for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")}
    result = python(tmp_path, source, env=os.environ | home)
    assert result.returncode == 0, result.stderr
    assert "The sink" not in result.stderr
    files = [path for path in tmp_path.glob("run/**/*") if path.is_file()]
    assert [path for path in files if b"hushhush" in path.read_bytes()] == []
    (first_id, first), (second_id, second) = wandb_attempts(tmp_path / "run")
    assert first_id == second_id
    assert first == [{"step": 1, "loss": 0.5}, {"step": 2, "loss": 1}, {"step": 2, "accuracy": 1}]
    assert second == [{"step": 2, "accuracy": 1}, {"step": 3, "loss": 1.5}]
    (_, first), (_, second) = wandb_attempts(tmp_path / "media")
    assert second[0] == {"step": 2, "seconds": 2}  # All else of that step is there already.
    for step, row in enumerate([*first, second[1]], 1):
        assert (row["step"], row["a/0"], row["a/1"]) == (step, step, 0)
        assert (row["b._type"], row["b.bins"], row["b.values"]) == ("histogram", [0, step], [2])
        (sent,) = tmp_path.glob(f"media/wandb/offline-*/files/{row['c.path']}")
        (kept,) = tmp_path.glob(f"media/images/*{step}-c-*")
        assert sent.read_bytes() == kept.read_bytes()
    ((run_id, rows),) = wandb_attempts(tmp_path / "own")
    assert (run_id, rows[0], rows[1]["extra"]) == ("mine", {"step": 1, "loss": 1}, 2)


def test_a_failing_sink_warns_rarely_and_stops_nothing(tmp_path, caplog):
    def broken(step, values):
        values.clear()
        if step < 12:
            raise ConnectionError("down")
        seen.append("recovered")

    seen = []
    attempt(tmp_path, range(13), sinks=[broken, lambda step, values: seen.append((step, values))])
    assert steps(tmp_path) == list(range(13))
    assert seen[-3:] == [(11, {"loss": 11 / 8}), "recovered", (12, {"loss": 1.5})]
    assert caplog.text.count("The sink 'broken' failed") == 2


def test_a_sink_that_cannot_start_is_left_out(tmp_path, caplog):
    (tmp_path / "tensorboard").touch()
    attempt(tmp_path, [1], sinks="tensorboard")
    assert steps(tmp_path) == [1]
    assert "'tensorboard' did not start" in caplog.text


def test_an_unknown_or_uninstalled_sink_is_refused_at_once(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="Unknown sink 'board'"):
        Run(tmp_path / "run", sinks=["board"])
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match="pip install wandb"):
        Run(tmp_path / "run", sinks=["wandb"])
    assert not (tmp_path / "run").exists()
