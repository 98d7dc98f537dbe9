"""One start of the user's command, which leaves no process behind."""

import contextlib
import os
import shlex
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tk_ckpt._probe.trace import KILL_ME, VARIABLE, Plan, Record, read_trace

_TAIL_LINES = 25


class DrillError(Exception):
    """The drill can reach no verdict."""


@dataclass
class Attempt:
    trace: list[Record]
    killed: bool
    seconds: float
    failure: str | None


def run_attempt(command: list[str], folder: Path, plan: Plan, limit: float) -> Attempt:
    """Run `command` until it ends, asks to be killed, or has taken `limit` seconds."""
    folder.mkdir()
    plan.write(folder)
    log = folder / "output.log"
    start = time.monotonic()
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                command,
                env={**os.environ, VARIABLE: str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise DrillError(f"Cannot start {shlex.quote(command[0])}: {error.strerror}.") from None
    try:
        while (code := process.poll()) is None and time.monotonic() - start < limit:
            if (folder / KILL_ME).exists():
                break
            time.sleep(0.005)
    finally:
        _kill_all(process, str(folder))

    killed, failure = (folder / KILL_ME).exists(), None
    if code != 0 and not killed:
        how = f"still ran after {limit:.0f} s" if code is None else f"failed with exit code {code}"
        tail = log.read_text("utf-8", "replace").splitlines()[-_TAIL_LINES:]
        failure = "\n  | ".join([f"The command {how}. Its output, in {log}, ends:", *tail])
    return Attempt(read_trace(folder), killed, time.monotonic() - start, failure)


def _kill_all(process: subprocess.Popen[bytes], mark: str) -> None:
    deadline = time.monotonic() + 60
    while victims := _started_by(process, mark):
        if time.monotonic() > deadline:
            raise DrillError(f"Processes {[victim.pid for victim in victims]} survive SIGKILL.")
        # Stop them all first, or a launcher might answer a death with a restart or a SIGTERM.
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for victim in victims:
                with contextlib.suppress(psutil.Error):
                    act(victim)
        time.sleep(0.01)
    process.wait(60)


def _started_by(process: subprocess.Popen[bytes], mark: str) -> list[psutil.Process]:
    """torchrun's workers leave the process group, and orphans the tree; both keep the mark."""
    found = []
    for other in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(other.pid) == process.pid or other.environ().get(VARIABLE) == mark:
                found += [other, *other.children(recursive=True)]
    return [other for other in dict.fromkeys(found) if _is_alive(other)]


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        # A killed process shows as a zombie while its other threads still hold its locks.
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False
