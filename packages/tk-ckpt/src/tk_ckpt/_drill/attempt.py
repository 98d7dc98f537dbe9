"""One start of the user's command, which leaves no process behind."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tk_ckpt._common.waiting import Wait
from tk_ckpt._drill.probe.trace import KILL_ME, VARIABLE, Plan, Record, read_trace

_OUTPUT = "output.log"
_TAIL_LINES = 25
_DYING_SECONDS = 60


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
    log = folder / _OUTPUT
    start, process = time.monotonic(), None
    try:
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
                name = shlex.quote(command[0])
                raise DrillError(f"Cannot start {name}: {error.strerror}.") from None
        code = _watch(process, folder, limit)
    finally:
        _kill_all(process, str(folder))

    killed, failure = (folder / KILL_ME).exists(), None
    if code != 0 and not killed:
        how = f"still ran after {limit:.0f} s" if code is None else f"failed with exit code {code}"
        tail = log.read_text("utf-8", "replace").splitlines()[-_TAIL_LINES:]
        failure = "\n  | ".join([f"The command {how}. Its output, in {log}, ends:", *tail])
    return Attempt(read_trace(folder), killed, time.monotonic() - start, failure)


def _watch(process: subprocess.Popen[bytes], folder: Path, limit: float) -> int | None:
    """Return the command's exit code, or None if it is to be killed."""
    wait = Wait(
        lambda: (
            f"the command, which {_progress(read_trace(folder))}. Its output is in "
            f"{folder / _OUTPUT}. A drill takes about three whole runs, so give it a short one"
        )
    )
    wait.until(lambda: process.poll() is not None or (folder / KILL_ME).exists(), limit)
    return process.poll()


def _progress(trace: list[Record]) -> str:
    if not trace:
        return "has made no Checkpointer yet"
    latest = {record.rank: record for record in trace}
    slowest = min(latest.values(), key=lambda record: record.step)
    rank = f" on rank {slowest.rank}" if len(latest) > 1 else ""
    if slowest.call == "create":
        return f"has made a Checkpointer and not used it yet{rank}"
    return f"last called {slowest.call} at step {slowest.step}{rank}"


def _kill_all(process: subprocess.Popen[bytes] | None, mark: str) -> None:
    """End all that the attempt started. `process` is None if Ctrl-C came just as it started."""
    deadline = time.monotonic() + _DYING_SECONDS
    while victims := _started_by(process, mark):
        if time.monotonic() > deadline:
            raise DrillError(
                f"Processes {[victim.pid for victim in victims]} are still there "
                f"{_DYING_SECONDS} s after SIGKILL. They may be stuck in a driver or on a network "
                "file system; see their state with ps."
            )
        try:
            # Stop them all first, or a launcher might answer a death with a restart or a SIGTERM.
            _signal_all(victims, signal.SIGSTOP)
        finally:
            _signal_all(victims, signal.SIGKILL)
        time.sleep(0.005)
    if process:
        process.wait(_DYING_SECONDS)


def _signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _started_by(process: subprocess.Popen[bytes] | None, mark: str) -> list[psutil.Process]:
    """torchrun's workers leave the process group, and orphans the tree; both keep the mark."""
    found, session = [], process and process.pid
    for other in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(other.pid) == session or other.environ().get(VARIABLE) == mark:
                found += [other, *other.children(recursive=True)]
    return [other for other in dict.fromkeys(found) if _is_alive(other)]


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        # A killed process shows as a zombie while its other threads still hold its locks.
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False
