"""Timing and reporting shared by the benchmarks."""

import logging
import os
import statistics
import time

import torch

logging.getLogger("tk").addHandler(logging.NullHandler())  # Or each restore prints a line.


def describe_machine():
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"torch {torch.__version__}, {os.cpu_count()} cores, {device}", flush=True)


def measure(contenders, *, rounds=5, calls=1, setup=None):
    """Return the median seconds a call of each function in `contenders`.

    They take turns, so that a drifting machine slows all alike. A first round only warms up.
    `setup` runs, untimed, before each turn.
    """
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, function in contenders.items():
            if setup:
                setup()
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            synchronize()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"


def report(title, seconds, *, peer, target=None, ours="tk"):
    """Print each time as a ratio to the peer's, and whether ours is at most `target`."""
    print(f"\n{title}")
    for name, value in seconds.items():
        print(f"  {name:52}{duration(value):>12}{value / seconds[peer]:8.2f}")
    if target is not None:
        verdict = "met" if seconds[ours] <= target * seconds[peer] else "MISSED"
        print(f"  target, at most {target} of {peer}: {verdict}")
    print(end="", flush=True)
