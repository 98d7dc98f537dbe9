"""The faults: how they are drawn, and what each does to a running job."""

import contextlib
import errno
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

# Each kind, and its variants.
KINDS = {
    "SIGKILL": ["all processes", "a rank", "a worker"],
    "SIGTERM": ["the command", "all processes", "a rank"],
    "Ctrl-C": ["the command's group"],
    "SIGSTOP, SIGCONT": ["a rank", "a rank", "a worker"],
    "SIGSTOP, SIGKILL": ["a rank"],
    "store outage": ["503", "reset", "lose reply", "cut", "silence"],
    "full disk": ["no room", "some room"],
}
LONG = 65  # Seconds. By then tk's waits have spoken, and its reads of data may have given up.


@dataclass(frozen=True)
class Fault:
    kind: str
    variant: str
    lines: int  # It comes this many of tk's log lines after the start or the last fault,
    delay: float = 0  # and this many seconds later.
    seconds: float = 0  # How long a stop, an outage or a full disk lasts.
    pick: float = 0  # From 0 to 1: which rank or worker, or how much room.
    fresh: bool = False  # An attempt that starts with it gets new interpreters, and not forks.

    @property
    def may_end_the_job(self):
        if self.kind == "store outage":
            return self.seconds >= LONG
        return self.kind != "SIGSTOP, SIGCONT"


def draw(rng, ranks, in_bucket, pace):
    """Return a random fault for a job that logs a line every `pace` seconds."""
    weights = {"store outage": 3 if in_bucket else 0, "full disk": 1 if in_bucket else 2}
    (kind,) = rng.choices(list(KINDS), [weights.get(kind, 1) for kind in KINDS])
    return Fault(
        kind,
        rng.choice(KINDS[kind]),
        # With no line between them, faults overlap: a Ctrl-C in an outage, a kill during a save.
        lines=0 if rng.random() < 0.2 else rng.randint(1, 8),
        delay=rng.uniform(0, 2) * pace,
        seconds=LONG if rng.random() < 0.02 else rng.uniform(0.2, 5),
        pick=rng.random(),
        fresh=rng.random() < 0.08 / ranks,  # Imports would otherwise take most of the time.
    )


@dataclass(frozen=True)
class Site:
    """Where jobs run. `disk` is small enough to fill; `outage` exists while the store is down."""

    disk: Path
    outage: Path

    def answer(self, request):
        """The proxy's `fault`."""
        with contextlib.suppress(FileNotFoundError):
            variant = self.outage.read_text()
            while variant == "silence" and self.outage.exists():
                time.sleep(0.05)  # The request then arrives late, perhaps from a dead job.
            return {"503": 503, "silence": None}.get(variant, variant)
        return None


def descendants(process=None):
    """Return the live processes below this one, or below `process`."""
    found = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in (process or psutil.Process()).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.status() != psutil.STATUS_ZOMBIE:
                    found.append(child)
    return found


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # psutil also knows a reused id.
            process.send_signal(number)


def strike(fault, command, ranks, site):
    """Begin the fault on the process `command`. If it lasts, return a function that ends it."""
    if fault.kind == "store outage":
        draft = site.outage.with_suffix(".new")
        draft.write_text(fault.variant)
        draft.replace(site.outage)
        return lambda: site.outage.unlink(missing_ok=True)
    if fault.kind == "full disk":
        return _fill(site.disk, int(fault.pick * 2**22) if fault.variant == "some room" else 0)
    if fault.kind == "Ctrl-C":
        os.killpg(command.pid, signal.SIGINT)  # As a terminal does.
        return None
    victims = _victims(fault, command, ranks)
    first, *later = (signal.Signals[name] for name in fault.kind.split(", "))
    send(victims, first)
    return (lambda: send(victims, later[0])) if later else None


def _victims(fault, command, ranks):
    if fault.variant == "the command":
        return [command]
    if fault.variant == "all processes":
        return descendants()
    chosen = command.children() if ranks > 1 else [command]
    if fault.variant == "a worker":
        chosen = [worker for rank in chosen for worker in descendants(rank)] or chosen
    return [chosen[int(fault.pick * len(chosen))]] if chosen else []


def _fill(disk, room):
    if not disk.is_mount():
        raise ValueError(f"{disk} is not a file system of its own, so it will not be filled.")
    ballast = disk / "ballast"
    with ballast.open("ab", buffering=0) as file:
        try:
            while True:
                file.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        file.truncate(max(0, file.tell() - room))
    return lambda: ballast.unlink(missing_ok=True)
