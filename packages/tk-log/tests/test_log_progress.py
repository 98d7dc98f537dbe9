"""progress, in a real pseudo-terminal whose output a terminal emulator draws."""

import contextlib
import fcntl
import itertools
import os
import pty
import re
import struct
import termios
import time
from concurrent.futures import ThreadPoolExecutor

import pyte
import pytest
from log_support import python

from tk_log import Meters, Run, progress


def on_terminal(folder, source, size=(30, 120), **options):
    """Return the lines that a terminal shows in the end, and everything it was sent."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def read():
        data = b""
        with contextlib.suppress(OSError):  # Linux reports the other end's closing as an error.
            while chunk := os.read(ours, 4096):
                data += chunk
        os.close(ours)
        return data.decode()

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        try:
            result = python(folder, source, capture_output=False, stderr=theirs, **options)
        finally:
            os.close(theirs)
        sent = reading.result(timeout=60)
    assert result.returncode == 0, sent
    screen = pyte.Screen(120, 30)
    pyte.Stream(screen).feed(sent)
    return [line.rstrip() for line in screen.display if line.strip()], sent


class Loader:
    """What progress sees of tk-data's Loader: 4 batches into the third epoch of 10."""

    epoch, step, batch = 2, 24, 4

    def __len__(self):
        return 10

    def __iter__(self):
        return iter(range(4, 10))

    def steps(self, n):
        yield from range(self.step, n or 99)


@pytest.mark.parametrize("set_up", ["", "create_logger()", "logging.basicConfig(); Run('run')"])
def test_log_lines_stand_whole_above_one_bar(tmp_path, set_up):
    source = f"""
        import logging, time
        from tk_log import *
        {set_up}
        meters = Meters()
        for index in progress(range(3), meters):
            meters.update(loss=index)
            time.sleep(0.11)
            logging.getLogger("tk.ckpt").warning("line %d", index)
    """
    lines, sent = on_terminal(tmp_path, source)
    *logged, bar = lines[-4:]
    assert [line[-6:] for line in logged] == ["line 0", "line 1", "line 2"]
    assert not any("|" in line for line in lines[:-1])
    assert re.fullmatch(r"100%\|.+\| 3/3 \[\d\d:\d\d<00:00, +[\d.]+(it/s|s/it), loss=1\]", bar)
    assert "loss=0" in sent


@pytest.mark.parametrize("size", [(30, 120), (0, 0)], ids=["sized", "unsized"])
def test_the_bar_starts_at_the_resumed_position_and_keys_stay_text(tmp_path, size):
    source = r"""
        import multiprocessing, threading
        from tk_log import *
        class Loader(list):
            epoch, step, batch = 2, 24, 4
            __len__ = lambda self: 10
        meters = Meters()
        for _ in progress(Loader(range(6)), meters):
            meters.update({"\x1b[2J{a}\n": 1})
            assert threading.active_count() == 1
        assert multiprocessing.get_start_method(allow_none=True) is None
    """
    (bar,), sent = on_terminal(tmp_path, source, size)
    assert re.findall(r"(\d+)/10", sent)[0] == "4"
    assert re.fullmatch(r"epoch 2: 100%.* 10/10 .*\\x1b\[2J{a}\\n=1, data wait \d+%\]", bar)


def test_other_ranks_are_silent(tmp_path):
    source = "from tk_log import *; assert list(progress(range(3))) == [0, 1, 2]"
    assert on_terminal(tmp_path, source, env=os.environ | {"RANK": "1", "WORLD_SIZE": "3"})[1] == ""


def test_a_batch_job_gets_a_plain_line_every_30_seconds(tmp_path, capsys, monkeypatch):
    meters, now = Meters(), 0
    with Run(tmp_path), monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now)
        for _ in progress(range(100), meters):
            meters.update(loss=0.5)
            now += 1
            if now % 30 == 0:  # Just before a line is due.
                meters.flush()
    for text in (capsys.readouterr().err, (tmp_path / "train.log").read_text()):
        assert re.findall(r"(\d+)/100 .*loss=0.5", text) == ["30", "60", "90", "100"]
        assert "30/100 [00:30<01:10,  1.00it/s, loss=0.5]\n" in text
        assert not {"\r", "\x1b"} & set(text)


def test_the_share_of_time_spent_waiting_for_data_is_shown(capsys, monkeypatch):
    def batches():
        nonlocal now
        for _ in range(5):
            now += 1
            yield

    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    for _ in progress(batches()):
        now += 3
    assert capsys.readouterr().err.endswith(", data wait 25%]\n")


@pytest.mark.parametrize(
    ("iterable", "shown"),
    [
        (Loader(), "epoch 2:  60% 6/10 "),
        (Loader().steps(40), " 65% 26/40 "),
        (Loader().steps(None), "26it "),
        (itertools.count(), "2it "),
    ],
)
def test_lines_count_from_the_resumed_position(capsys, iterable, shown):
    for index, _ in enumerate(progress(iterable)):
        if index == 2:
            break
    assert capsys.readouterr().err.startswith(shown)


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_break_reaches_the_source_at_once_and_reads_nothing_ahead(monkeypatch, rank):
    def source():
        try:
            for item in range(9):
                events.append(item)
                yield item
        finally:
            events.append("closed")

    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    events = []
    for _ in progress(source()):
        break
    assert events == [0, "closed"]

    held = source()  # One that the caller holds goes on, as it would after a plain loop.
    for _ in progress(held):
        break
    assert next(held) == 1


def test_a_title_in_place_of_the_meters_is_refused_before_the_first_item():
    with pytest.raises(TypeError, match="meters must be a Meters or None; got str"):
        next(progress(range(3), "training"))


def test_an_exception_of_the_source_passes_through():
    with pytest.raises(ZeroDivisionError):
        list(progress(1 / x for x in (1, 0)))
