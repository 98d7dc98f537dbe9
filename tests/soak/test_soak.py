"""The soak passes a sound job, and each of its verdicts can fail. The soak itself is not in CI."""

import random
import re
import signal
from pathlib import Path

import psutil
import pytest
import soak
from attempts import Patience
from cases import CHECKED, Case, Script
from faults import KINDS, Fault, Site, draw, strike

KILL = Fault("SIGKILL", "all processes", lines=100)


def toy(folder, name, flaw="none", faults=(), **options):
    """Run toy.py under the faults. Return the case and its verdict."""
    log = folder / f"{name}.log"
    words = ["--flaw", flaw, "--log", log, "--faults", len(faults)]
    script = Script(Path(__file__).with_name("toy.py"), lambda data: words, soak.scored)
    case = Case(script, 1, "", folder / name, Site(folder, folder / "outage"), log, **options)
    return case, case.run(faults)


def test_sound_job_ends_the_same_after_each_signal(tmp_path):
    faults = [
        KILL,
        Fault("SIGTERM", "the command", lines=100),
        Fault("SIGSTOP, SIGKILL", "a rank", lines=100),
        Fault("SIGSTOP, SIGCONT", "a rank", lines=100),
    ]
    unbroken, _ = toy(tmp_path, "unbroken")
    case, verdict = toy(tmp_path, "soaked", faults=faults)
    assert (verdict, case.compare(unbroken)) == (None, None), case.log.read_text()
    assert [each.struck for each in case.attempts] == [[fault] for fault in faults]
    assert [each.exit_code for each in case.attempts] == [-9, 128 + signal.SIGTERM, -9, 0]
    assert case.said(CHECKED)


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        ("other bits", "differed"),
        ("other rows", "differed"),
        ("other bits for a while", "gave a false alarm"),
    ],
)
def test_job_that_forgets_state_is_reported(tmp_path, flaw, expected):
    unbroken, _ = toy(tmp_path, "unbroken", flaw)
    case, verdict = toy(tmp_path, "soaked", flaw, [KILL])
    assert (verdict, case.compare(unbroken)) == (None, expected)


@pytest.mark.parametrize(
    ("flaw", "patience", "expected"),
    [
        ("hangs", Patience(hang=0.1), "hung"),
        ("leaves a process", Patience(exit=0.1), "left a process"),
    ],
)
def test_processes_that_do_not_end_are_reported_and_killed(tmp_path, flaw, patience, expected):
    case, verdict = toy(tmp_path, "soaked", flaw, patience=patience)
    assert verdict == expected
    (pid,) = re.findall(r"still running: \[psutil.Process\(pid=(\d+)", case.log.read_text())
    for process in psutil.process_iter(["status"]):
        assert process.pid != int(pid) or process.info["status"] in ("zombie", "dead", None)


def test_job_that_fails_with_no_fault_is_not_started_for_ever(tmp_path):
    assert toy(tmp_path, "soaked", "fails")[1] == "failed"


def test_outage_lasts_until_it_is_ended(tmp_path):
    site = Site(tmp_path, tmp_path / "outage")
    end = strike(Fault("store outage", "503", lines=0), None, 1, site)
    assert site.answer(None) == 503
    end()
    assert site.answer(None) is None


def test_only_a_file_system_of_its_own_is_filled(tmp_path):
    with pytest.raises(ValueError, match="not a file system of its own"):
        strike(Fault("full disk", "no room", lines=0), None, 1, Site(tmp_path, tmp_path / "outage"))


def test_a_seed_fixes_the_faults_and_draws_every_kind():
    first, second = ([draw(rng, 3, True, 1) for _ in range(99)] for rng in map(random.Random, "aa"))
    assert first == second
    assert {fault.kind for fault in first} == set(KINDS)
