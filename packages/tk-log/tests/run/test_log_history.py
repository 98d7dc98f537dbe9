"""A restarted run leaves the rows of an unbroken one."""

import errno
import itertools
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
from log_support import attempt, history, python, steps, strict_rows, superseded_steps

from tk_log import Run, read_metrics


def program(every):
    """Three epochs of four steps, with a checkpoint between a step's two rows."""
    for step in range(1, 13):
        if step % every == 0:
            yield step, {"epoch": step // 4, "loss": 1 / step}
        yield step, None
        if step % 4 == 0:
            yield step, {"epoch": step // 4, "accuracy": step / 12}
    yield 12, None


def play(folder, events, start=0, state=None, stop=None):
    """Play events from `start` up to `stop`, and return the checkpoints made on the way."""
    checkpoints = {}
    with Run(folder) as run:
        if state is not None:
            run.load_state_dict(state)
        for index in range(start, len(events) if stop is None else stop):
            step, values = events[index]
            if values is None:
                checkpoints[index + 1] = run.state_dict()
            else:
                run.log(step, values)
    return checkpoints


def rows_of(events):
    return [{"step": step, **values} for step, values in events if values]


@pytest.fixture
def quick(monkeypatch):
    """Skip what costs time in each of a thousand attempts and has no bearing on the rows."""
    monkeypatch.setattr("tk_log._run.attempt.describe_environment", dict)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def test_resuming_from_step_3_leaves_each_step_once(tmp_path):
    states = attempt(tmp_path, [1, 2, 3, 4, 5])
    attempt(tmp_path, [4, 5, 6], states[3])
    assert steps(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert superseded_steps(tmp_path) == [4, 5]


@pytest.mark.usefixtures("quick")
def test_a_kill_anywhere_and_any_checkpoint_before_it_give_the_unbroken_rows(tmp_path):
    events = list(program(every=2))
    unbroken = play(tmp_path / "unbroken", events)
    for stop in range(len(events) + 1):
        made = play(tmp_path / str(stop), events, stop=stop)
        for start, state in [(0, None), *made.items()]:
            folder = shutil.copytree(tmp_path / str(stop), tmp_path / f"{stop}-{start}")
            later = play(folder, events, start, state)
            assert history(folder) == rows_of(events), (stop, start)
            assert later.items() <= unbroken.items()


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("seed", range(30))
def test_many_kills_and_restores_of_any_checkpoint_erase_nothing(tmp_path, seed):
    draw = random.Random(seed)
    events = list(program(every=draw.choice([1, 2, 3])))
    checkpoints, logged = {0: None}, []
    for last in [False] * 7 + [True]:
        start = draw.choice(list(checkpoints))  # Also one later than the last that was restored.
        stop = len(events) if last else draw.randint(start, len(events))
        checkpoints |= play(tmp_path, events, start, checkpoints[start], stop)
        logged += read_metrics(tmp_path)
    if rows_of(events[start:]):
        assert history(tmp_path) == rows_of(events)
    kept = read_metrics(tmp_path) + strict_rows(tmp_path / "metrics.superseded.jsonl")
    assert all(row in kept for row in logged)


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("seed", range(15))
def test_a_run_forked_from_another_folder_survives_kills(tmp_path, seed):
    draw = random.Random(seed)
    events = list(program(every=2))
    unbroken = play(tmp_path / "parent", events)
    fork = start = draw.choice([index for index in unbroken if 4 < index < 15])
    for _ in range(4):
        stop = min(start + draw.randint(0, 5), len(events))
        made = play(tmp_path / "child", events, start, unbroken[start], stop)
        assert made.items() <= unbroken.items()
        start = draw.choice([start, *made])
    play(tmp_path / "child", events, start, unbroken[start])
    assert history(tmp_path / "child") == rows_of(events[fork:])


@pytest.mark.parametrize("saved", [0, 2])
def test_stale_rows_go_even_if_the_first_log_is_at_a_later_step(tmp_path, saved):
    with Run(tmp_path) as run:
        states = {0: run.state_dict()}
    states |= attempt(tmp_path, [1, 2, 3, 4])
    attempt(tmp_path, [9], states[saved])
    assert steps(tmp_path) == [*range(1, saved + 1), 9]


def test_an_attempt_that_logs_nothing_changes_no_row(tmp_path):
    states = attempt(tmp_path, [1, 2, 3])
    before = read_metrics(tmp_path)
    with Run(tmp_path) as run:
        run.load_state_dict(states[1])
        assert run.state_dict() == states[1]
    assert read_metrics(tmp_path) == before


def test_without_a_state_rows_are_replaced_from_the_step_on(tmp_path):
    attempt(tmp_path, [1, 2, 3, 4])
    with Run(tmp_path) as run:
        run.log(3, {"renamed": 1})
        state = run.state_dict()
        run.log(4, {"renamed": 1})
    assert history(tmp_path)[2:] == [{"step": 3, "renamed": 1}, {"step": 4, "renamed": 1}]
    attempt(tmp_path, [7], state)
    assert steps(tmp_path) == [1, 2, 3, 7]


def test_without_a_state_every_row_of_that_step_is_replaced_whatever_its_keys(tmp_path):
    play(tmp_path, [(1, {"loss": 1}), (2, {"loss": 2}), (2, {"accuracy": 0})])
    play(tmp_path, [(2, {"accuracy": 1})])
    assert history(tmp_path) == [{"step": 1, "loss": 1}, {"step": 2, "accuracy": 1}]
    assert superseded_steps(tmp_path) == [2, 2]


def test_steps_need_not_rise(tmp_path):
    states = attempt(tmp_path, [50, 100, 1, 150, 200, 2])
    attempt(tmp_path, [150, 200, 2], states[1])
    assert steps(tmp_path) == [50, 100, 1, 150, 200, 2]


def test_a_rollback_inside_one_process_replaces_rows_too(tmp_path):
    with Run(tmp_path) as run:
        run.log(1, {"loss": 1})
        state = run.state_dict()
        run.log(2, {"loss": 99})
        run.load_state_dict(state)
        run.log(2, {"loss": 2})
    assert history(tmp_path) == [{"step": 1, "loss": 1}, {"step": 2, "loss": 2}]


def test_a_log_before_the_restore_does_not_cost_the_history(tmp_path):
    states = attempt(tmp_path, [0, 1, 2, 3])
    with Run(tmp_path) as run:
        run.log(0, {"loss": 0})
        run.load_state_dict(states[2])
        run.log(3, {"loss": 0})
    assert steps(tmp_path) == [0, 1, 2, 3]


def test_a_line_torn_anywhere_is_mended_and_kept_aside(tmp_path):
    states = attempt(tmp_path / "whole", [1, 2])
    first, second = (tmp_path / "whole/metrics.jsonl").read_bytes().splitlines(keepends=True)
    for index, torn in enumerate([second[:1], second[:20], second[:-2], b"\0" * 99]):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(index))
        (folder / "metrics.jsonl").write_bytes(first + torn)
        assert steps(folder) == [1]
        attempt(folder, [2, 3], states[1])
        assert [row["step"] for row in strict_rows(folder / "metrics.jsonl")] == [1, 2, 3]
        assert (folder / "metrics.damaged.txt").read_bytes() == torn + b"\n"


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.replace(b"\n", b"\r\r\n"),
        lambda data: b"# {lr: 0.1}\n" + data.replace(b"\n", b"\n  # checked\n") + b"# the end",
        lambda data: b"\xef\xbb\xbf// note\n" + data.replace(b"{", b" {"),
        lambda data: data.replace(b', "time"', b'.0, "time"'),
        lambda data: b"\n" * 100_000 + data + b" \n" * 100_000,
    ],
    ids=["BOM", "CRLF", "blanks", "no last LF", "CR", "CRCRLF", "#", "indented", "3.0", "many"],
)
@pytest.mark.parametrize("saved", [2, 3])
def test_a_file_that_an_editor_saved_again_resumes(tmp_path, edit, saved, caplog):
    states = attempt(tmp_path, [1, 2, 3])
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(edit(path.read_bytes()))
    assert steps(tmp_path) == [1, 2, 3]
    attempt(tmp_path, range(saved + 1, 5), states[saved])
    assert steps(tmp_path) == [1, 2, 3, 4]
    assert "WARNING" not in caplog.text


def test_a_line_of_text_is_told_and_does_not_shift_the_rows(tmp_path, caplog):
    with Run(tmp_path) as run:
        run.log(1, {"loss": 1})
        run.log(1, {"accuracy": 1})
        state = run.state_dict()
        run.log(2, {"loss": 2})
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b"My best run\n" + path.read_bytes())
    attempt(tmp_path, [2], state)
    assert steps(tmp_path) == [1, 1, 2]
    assert "the first being line 1" in caplog.text


def test_a_file_saved_as_utf_16_is_refused_untouched(tmp_path):
    attempt(tmp_path, [1])
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(data := path.read_text().encode("utf-16"))
    for opener in (Run, read_metrics):
        with pytest.raises(ValueError, match="saved as UTF-16; save it as UTF-8"):
            opener(tmp_path)
    assert path.read_bytes() == data


def test_a_damaged_line_in_the_middle_is_skipped_with_a_warning(tmp_path, caplog):
    attempt(tmp_path, [1, 2, 3])
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(path.read_bytes().replace(b'{"step": 2', b"\0\0"))
    assert steps(tmp_path) == [1, 3]
    assert "line 2" in caplog.text
    attempt(tmp_path, [2])
    assert [row["step"] for row in strict_rows(path)] == [1, 2]


KILLED_WHILE_REPLACING = """
    import os, signal, sys
    from tk_log import Run
    run = Run("run")
    run.load_state_dict({"rows": 2, "step": 2})
    left = int(sys.argv[1])
    def fsync(descriptor):
        global left
        if (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
    os.fsync = fsync
    run.log(3, {"loss": 3 / 8})
    os._exit(0)
"""


def test_a_kill_during_the_replacement_loses_and_doubles_nothing(tmp_path):
    states = attempt(tmp_path / "start/run", [1, 2, 3, 4, 5])
    stale = read_metrics(tmp_path / "start/run")[2:]
    for point in itertools.count():
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(point))
        result = python(folder, KILLED_WHILE_REPLACING, str(point))
        if result.returncode == 0:
            break
        assert result.returncode == -signal.SIGKILL, result.stderr
        attempt(folder / "run", [3, 4], states[2])
        assert steps(folder / "run") == [1, 2, 3, 4]
        assert strict_rows(folder / "run/metrics.superseded.jsonl") == stale
    assert point >= 3


@pytest.mark.parametrize("copied", [5, 70, 120])
def test_a_copy_that_a_kill_cut_short_is_completed(tmp_path, copied):
    states = attempt(tmp_path, [1, 2, 3, 4])
    stale = b"".join((tmp_path / "metrics.jsonl").read_bytes().splitlines(keepends=True)[1:])
    (tmp_path / "metrics.superseded.jsonl").write_bytes(stale[:copied])
    attempt(tmp_path, [2], states[1])
    assert (tmp_path / "metrics.superseded.jsonl").read_bytes() == stale


def test_rows_are_on_disk_when_a_state_counts_them_and_log_never_waits(tmp_path, monkeypatch):
    run = Run(tmp_path)
    run.log(1, {"loss": 1})
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor)))
    run.log(2, {"loss": 1})
    assert not synced
    assert run.state_dict() == run.state_dict() == {"rows": 2, "step": 2}
    written = Path(tmp_path, "metrics.jsonl").stat()
    assert [(stat.st_ino, stat.st_size) for stat in synced] == [(written.st_ino, written.st_size)]


def test_a_full_disk_names_the_file_and_leaves_it_valid(tmp_path):
    source = """
        import resource, signal
        from tk_log import Run
        run = Run("run")
        run.log(1, {"note": "x" * 5000})
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, -1))
        try:
            run.log(2, {"note": "x" * 5000})
        except OSError as error:
            print(error.errno, error.filename)
        run.log(3, {"note": "short"})
        print(run.state_dict()["rows"])
    """
    path = tmp_path / "run/metrics.jsonl"
    assert python(tmp_path, source).stdout == f"{errno.EFBIG} {path}\n2\n"
    assert [row["step"] for row in strict_rows(path)] == [1, 3]
