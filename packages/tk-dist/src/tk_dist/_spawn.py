"""Running a function on local ranks."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch

from tk_dist._common.attendance import name_ranks
from tk_dist._common.waiting import Wait
from tk_dist._group import dumps, has_group
from tk_dist._launch.closing import close
from tk_dist._launch.launchers import Launch
from tk_dist._world import start

T = TypeVar("T")

_GRACE = 5.0  # Seconds between SIGTERM and SIGKILL.


def spawn(fn: Callable[..., T], nprocs: int, *args: Any) -> list[T]:
    """Run `fn(*args)` on `nprocs` local ranks, and return their results in rank order.

    Each rank is a new interpreter whose group is started already; `init()` there returns its
    `World`. The back end is NCCL if there is a GPU for each rank, else gloo. A rank has one CPU
    thread unless `OMP_NUM_THREADS` is set.

    `fn`, `args` and the results are pickled, so each rank has its own copy. Define `fn` at the top
    level of a module, and in a script call `spawn` under `if __name__ == "__main__":`.

    If a rank fails the others are stopped, and its exception is raised here with its traceback as
    a note. A rank that dies without one gives a `RuntimeError`. No rank outlives the caller.
    """
    if not isinstance(nprocs, int) or nprocs < 1:
        raise ValueError(f"nprocs={nprocs!r} must be a whole number of at least 1.")
    try:
        # Not multiprocessing's pickler, with which all ranks would share each tensor's memory.
        call = dumps((fn, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"spawn cannot send {fn!r} and its arguments to the ranks: {error}. Use a function "
            "from the top level of a module, and arguments that can be pickled."
        ) from error

    with tempfile.TemporaryDirectory(prefix="tk-spawn-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(call)
        context = multiprocessing.get_context("spawn")
        ranks: list[BaseProcess] = []
        try:
            for rank in range(nprocs):
                ranks.append(context.Process(target=_main, args=(folder, rank, nprocs)))
                ranks[-1].start()
            _watch(ranks, folder, until=any)
            # Logged only from the first rank's end. Until then they may simply have much to do.
            with Wait(lambda: _still_running(ranks)).watched():
                _watch(ranks, folder, until=all)
        finally:
            _stop([process for process in ranks if process.pid is not None])
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(nprocs)]


def _still_running(ranks: Sequence[BaseProcess]) -> str:
    # Not `is_alive`, with which two threads could race to collect an exit code.
    ended = multiprocessing.connection.wait([process.sentinel for process in ranks], timeout=0)
    running = [rank for rank, process in enumerate(ranks) if process.sentinel not in ended]
    return f"{name_ranks(running)} of spawn() to end. The other ranks have ended"


def _watch(
    ranks: Sequence[BaseProcess], folder: Path, until: Callable[[Iterable[bool]], bool]
) -> None:
    """Return when `any` or `all` ranks have ended well, or raise the first failure."""
    while True:
        reported = (folder / "failure").exists()
        if reported:
            # A killed rank makes its peers fail, a moment before its own death can be seen.
            time.sleep(0.1)
        codes = [process.exitcode for process in ranks]
        for rank, code in enumerate(codes):
            if code is not None and not any(folder.glob(f"{rank}.*")):
                how = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
                raise RuntimeError(f"Rank {rank} ended with {how} before it returned a result.")
        if reported:
            raise _load_failure(folder / "failure")
        if until(code is not None for code in codes) and not (folder / "failure").exists():
            return
        alive = [process.sentinel for process in ranks if process.is_alive()]
        multiprocessing.connection.wait(alive, timeout=0.1)


def _load_failure(path: Path) -> Exception:
    rank, text, pickled = pickle.loads(path.read_bytes())
    # Not every exception survives pickling, and a SystemExit would end the caller in silence.
    with contextlib.suppress(Exception):
        error = pickle.loads(pickled)
        if isinstance(error, Exception):
            error.add_note(f"Raised on rank {rank}:\n{text}")
            return error
    return RuntimeError(f"Rank {rank} failed:\n{text}")


def _stop(ranks: Sequence[BaseProcess]) -> None:
    for process in ranks:
        process.terminate()
    deadline = time.monotonic() + _GRACE
    for process in ranks:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def _main(folder: Path, rank: int, size: int) -> None:
    threading.Thread(target=_die_with_parent, name="tk-dist-parent", daemon=True).start()
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(1)  # Whatever `size` is, since the thread count changes bits.
    try:
        backend = "nccl" if torch.cuda.device_count() >= size else "gloo"
        start(Launch("python", rank, size, rank), backend, (folder / "store").as_uri())
        fn, args = pickle.loads((folder / "call").read_bytes())
        result = pickle.dumps(fn(*args))
        (folder / f"{rank}.result").write_bytes(result)
    except BaseException as error:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        report = folder / f"{rank}.failure"
        report.write_bytes(pickle.dumps((rank, traceback.format_exc(), pickled)))
        # Only the first link succeeds: later failures are mostly caused by the first.
        with contextlib.suppress(FileExistsError):
            (folder / "failure").hardlink_to(report)
        sys.exit(1)
    if has_group():
        close(failing=False)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
