"""One start of a job: faults strike it, and it must end and leave no process behind."""

import ctypes
import os
import signal
import subprocess
import time
from dataclasses import dataclass, field

import psutil
from faults import descendants, send, strike

import forked
from ranks import run_alone

_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Patience:
    """In seconds. Both are far beyond any healthy job, even on a machine that stalls."""

    hang: float = 360  # For the command to end, from its start or from the last fault.
    exit: float = 120  # For its other processes to end after it.


@dataclass
class Attempt:
    struck: list = field(default_factory=list)
    exit_code: int | None = None
    fresh: bool = False
    lines: int = 0
    verdict: str | None = None  # "hung", "left a process" or "failed".


def adopt_orphans():
    """Keep all that this process starts among its descendants, even after a double fork."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER)")


def attempt(words, environment, ranks, faults, site, log, patience):
    """Run a command under as many of `faults` as it lives to see. Its output goes to `log`."""
    limit = (len(faults) + 2) * (patience.hang + patience.exit + 120)
    return run_alone(
        _attempt, words, environment, ranks, faults, site, log, patience, timeout=limit
    )


def _attempt(words, environment, ranks, faults, site, log, patience):
    adopt_orphans()
    forked.enable(keep=["tk_all"])
    result = Attempt(fresh=bool(faults) and faults[0].fresh)
    environment = os.environ | environment
    if result.fresh:  # No fork can have another hash seed, so this starts a new interpreter.
        environment["PYTHONHASHSEED"] = str(int(faults[0].pick * 2**31))
    with log.open("a", buffering=1) as output, log.open("rb") as written:

        def note(text):
            output.write(f"{time.strftime('%F %T')} soak: {text}\n")

        def count_lines():
            result.lines += written.read().count(b" INFO tk")
            return result.lines

        note(" ".join(words))
        written.seek(0, os.SEEK_END)
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        job = subprocess.Popen(words, env=environment, start_new_session=True, **streams)
        try:
            _harass(job, ranks, list(faults), site, patience, result, note, count_lines)
            result.exit_code = job.poll()
            result.verdict = _judge(result, patience)
            note(f"exit code {result.exit_code}: {result.verdict or 'sound'}")
            if result.verdict and (left := descendants()):
                note(f"still running: {left}")
                send(left, signal.SIGURG)  # tk prints their stacks.
                time.sleep(min(5, patience.hang, patience.exit))
        finally:
            while left := descendants():
                send(left, signal.SIGKILL)
                time.sleep(0.01)
    return result


def _harass(job, ranks, faults, site, patience, result, note, count_lines):
    """Strike the job with each fault in turn, until it ends or hangs."""
    command, lasting = psutil.Process(job.pid), []
    last_event, due = time.monotonic(), None
    # torchrun loses track of its ranks if it gets a signal while it starts them.
    lines_before = 1 if ranks > 1 else 0
    try:
        while job.poll() is None and time.monotonic() < last_event + patience.hang:
            now, lines = time.monotonic(), count_lines()
            for entry in [entry for entry in lasting if entry[0] <= now]:
                lasting.remove(entry)
                _, fault, end = entry
                end()
                note(f"end of {fault.kind}")
                last_event = now
            if faults and due is None and lines >= lines_before + faults[0].lines:
                due = now + faults[0].delay
            if due is not None and due <= now:
                fault = faults.pop(0)
                if end := strike(fault, command, ranks, site):
                    lasting.append((now + fault.seconds, fault, end))
                note(fault)
                result.struck.append(fault)
                last_event, due, lines_before = now, None, lines
            time.sleep(0.01)
    finally:
        for _, _, end in lasting:
            end()


def _judge(result, patience):
    if result.exit_code is None:
        return "hung"
    deadline = time.monotonic() + patience.exit
    while descendants():
        if time.monotonic() > deadline:
            return "left a process"
        time.sleep(0.05)
    if result.exit_code and not any(fault.may_end_the_job for fault in result.struck):
        return "failed"
    return None
