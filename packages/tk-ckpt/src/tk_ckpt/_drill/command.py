"""The drill's course: an unbroken run, a run that is killed and restarted, and a verdict."""

import argparse
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from tk_ckpt._common.text import printable
from tk_ckpt._drill.attempt import Attempt, DrillError, run_attempt
from tk_ckpt._drill.comparison import Reference, Run
from tk_ckpt._drill.kills import choose_kills
from tk_ckpt._drill.outputs import read_outputs
from tk_ckpt._drill.probe.trace import Kill, Plan, Record, saves
from tk_ckpt._drill.report import verdict

# A restarted attempt counts as hung after this many times the unbroken run, plus these seconds.
_HUNG_FACTOR, _HUNG_SECONDS = 10, 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "kill it at least N times (default: 3), and once after each line that saves"
    parser.add_argument("--kills", type=int, default=3, metavar="N", help=text)
    text = "do not compare this entry, key, column or file; * matches any text"
    parser.add_argument("--ignore", nargs="+", action="extend", metavar="NAME", help=text)
    text = "after --, a short training run that writes its checkpoints below {dir}"
    parser.add_argument("script", nargs="+", metavar="COMMAND", help=text)


def run(arguments: argparse.Namespace) -> int:
    if arguments.kills < 1:
        raise ValueError(f"--kills must be at least 1, not {arguments.kills}.")
    if not any("{dir}" in word for word in arguments.script):
        raise ValueError(
            "The command has no {dir}, which stands for a fresh run folder. For example: "
            "tk-ckpt drill -- python train.py --out {dir}"
        )
    for number in (signal.SIGTERM, signal.SIGHUP):  # Unwind, so that the script is killed too.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    scratch, code = Path(tempfile.mkdtemp(prefix="tk-drill-")).resolve(), 0
    try:
        text = _Drill(arguments.script, scratch).judge(arguments.kills, arguments.ignore or [])
        print(*map(printable, text.split("\n")), sep="\n")
        code = 0 if text.startswith("PASSED") else 1
    except DrillError as error:
        print(f"tk-ckpt drill: {error}", file=sys.stderr)
        code = 2
    finally:
        if code:
            print(f"The runs and their output are kept in {scratch}")
        else:
            shutil.rmtree(scratch, ignore_errors=True)
    return code


class _Drill:
    def __init__(self, command: list[str], scratch: Path) -> None:
        # Every run gets the same path, since a config in `state` may well hold it.
        self._root = scratch / "run"
        self._command = [word.replace("{dir}", str(self._root)) for word in command]
        self._started, self._limit = 0, math.inf

    def judge(self, count: int, ignored: list[str]) -> str:
        began = time.monotonic()
        unbroken = self._unbroken("Running unbroken.")
        self._limit = _HUNG_FACTOR * (time.monotonic() - began) + _HUNG_SECONDS
        kills = choose_kills(unbroken.trace, self._root, count)
        reference = Reference(unbroken, ignored)
        self._root.rename(self._root.with_name("unbroken"))

        killed = self._killed(reference, kills)
        trace, _, crash = self._start("Running the finished job once more.")
        rerun = self._result([*killed.attempts, trace])
        self._root.rename(self._root.with_name("killed"))

        if reference.compare(killed) or reference.compare(rerun):
            resumed = {record.step for record in rerun.trace if record.call == "restore"}
            second = self._unbroken("Running unbroken again, to see what never repeats.", resumed)
            self._root.rename(self._root.with_name("unbroken-again"))
            reference.learn_noise(second, killed)
        return verdict(reference, killed, rerun, crash)

    def _start(self, text: str, kill: Kill | None = None, watched: Iterable[int] = ()) -> Attempt:
        print(text, flush=True)
        self._root.mkdir(exist_ok=True)
        self._started += 1
        folder = self._root.with_name(f"attempt-{self._started}")
        plan = Plan(str(self._root), str(folder), os.getpid(), kill, list(watched))
        return run_attempt(self._command, plan, self._limit)

    def _result(self, attempts: list[list[Record]]) -> Run:
        return Run(attempts, read_outputs(self._root, Run(attempts).trace))

    def _unbroken(self, text: str, watched: Iterable[int] = ()) -> Run:
        attempt = self._start(text, None, watched)
        if attempt.failure:
            raise DrillError(attempt.failure)
        return self._result([attempt.trace])

    def _killed(self, reference: Reference, kills: list[Kill]) -> Run:
        attempts: list[list[Record]] = []
        last = None
        while True:
            kill, course = kills.pop(0) if kills else None, "to the end"
            if kill:
                where = f"step {kill.step} ({kill.place.partition(',')[0]})"
                course = f"to a checkpoint at {where}, and killing it {kill.moment}"
            verb = "Restarting" if last else "Running again"
            trace, killed, failure = self._start(f"{verb} {course}.", kill)
            # A script that starts afresh may also fail, when it saves below its newest step.
            if (saves(trace) and not _resumes(trace, last)) if last else not (killed or failure):
                raise DrillError(
                    "Nothing was resumed. Call `step = checkpoints.restore()` before the loop, "
                    "and give the Checkpointer the same folder in every attempt."
                )
            if failure:
                raise DrillError(failure)
            attempts.append(trace)
            if not killed:
                return self._result(attempts)
            last = kill
            if not all(difference.may_vary for difference in reference.compare(Run([trace]))):
                kills = []  # It has failed already, and more kills would only blur the evidence.


def _resumes(trace: list[Record], kill: Kill) -> bool:
    """A second Checkpointer may only write, so the kill's own folder need not be restored."""
    return any(
        r.call == "restore" and (r.step or not kill.step or r.folder != kill.folder) for r in trace
    )
