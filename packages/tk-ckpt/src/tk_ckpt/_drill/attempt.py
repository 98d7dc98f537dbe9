"""One start of the user's command, which leaves no process behind."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from tk_ckpt._common.waiting import Wait
from tk_ckpt._drill.probe.trace import KILL_ME, VARIABLE, Plan, Record, read_trace

_TAIL_LINES = 25
_DYING_SECONDS = 60


class DrillError(Exception):
    """The drill can reach no verdict."""


class Attempt(NamedTuple):
    trace: list[Record]
    killed: bool
    failure: str | None


def run_attempt(command: list[str], plan: Plan, limit: float) -> Attempt:
    """Run `command` until it ends, asks to be killed, or has taken `limit` seconds."""
    folder, mark = Path(plan.attempt), json.dumps(plan)
    log = folder / "output.log"
    folder.mkdir()

    def progress() -> str:
        done = [f"last called {r.call} at step {r.step}" for r in read_trace(folder)[-1:]]
        return (
            f"the command, which {done[0] if done else 'has made no Checkpointer yet'}. Its output "
            f"is in {log}. A drill takes about three whole runs, so give it a short one"
        )

    process = None
    try:
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                env={**os.environ, VARIABLE: mark},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        Wait(progress).until(
            lambda: process.poll() is not None or (folder / KILL_ME).exists(), limit
        )
        code = process.poll()
    finally:
        _kill_all(process, mark)

    killed, failure = (folder / KILL_ME).exists(), None
    if code != 0 and not killed:
        how = f"still ran after {limit:.0f} s" if code is None else f"failed with exit code {code}"
        tail = log.read_text("utf-8", "replace").splitlines()[-_TAIL_LINES:]
        failure = "\n  | ".join([f"The command {how}. Its output, in {log}, ends:", *tail])
    return Attempt(read_trace(folder), killed, failure)


def _kill_all(process: subprocess.Popen[bytes] | None, mark: str) -> None:
    """End all that the attempt started. `process` is None if Ctrl-C came just as it started."""
    deadline = time.monotonic() + _DYING_SECONDS
    while victims := _started_by(process, mark):
        if time.monotonic() > deadline:
            pids = [victim.pid for victim in victims]
            raise DrillError(f"Processes {pids} are still there {_DYING_SECONDS} s after SIGKILL.")
        # Stop them all first, or a launcher might answer a death with a restart or a SIGTERM.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for victim in victims:
                with contextlib.suppress(psutil.Error):
                    victim.send_signal(number)
        time.sleep(0.005)
    if process:
        process.wait(_DYING_SECONDS)


def _started_by(process: subprocess.Popen[bytes] | None, mark: str) -> list[psutil.Process]:
    """torchrun's workers leave the process group, and orphans the tree; both keep the mark."""
    found, session = set(), process and process.pid
    for other in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(other.pid) == session or other.environ().get(VARIABLE) == mark:
                found |= {other, *other.children(recursive=True)}
    return [other for other in found if _is_alive(other)]


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        # A killed process shows as a zombie while its other threads still hold its locks.
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False
