"""Real processes for tests, without paying for `import torch` in each of them."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
# Optimizers and DDP import torch._dynamo on first use, which takes as long as torch itself.
TORCH = ["torch", "torch._dynamo", "torch.distributed.fsdp"]
# Each rank imports the test's module, and so these. The server skips those that are not installed.
PRELOADED = [*TORCH, "pytest", "hypothesis.strategies", "psutil"]
PRELOADED += ["tk_seed", "tk_dist", "tk_ckpt", "tk_optim", "tk_log", "tk_data", "tk_all"]
CONTEXT.set_forkserver_preload(PRELOADED)


@dataclass
class Outcome:
    exit_code: int  # Negative for a signal.
    value: object = None
    error: str | None = None  # The traceback, if the function raised.


def _main(function, args, rank, size, backend, folder, environment):
    os.setpgid(0, 0)
    gc.freeze()  # Or a collection would walk, and so copy, all that the server has imported.
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # It caches TMPDIR.
    multiprocessing.set_start_method(None, force=True)  # As in a fresh interpreter.
    torch.set_num_threads(1)
    code, value, error = 0, None, None
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        if backend:
            dist.init_process_group(
                backend,
                init_method=(folder / "store").as_uri(),
                rank=rank,
                world_size=size,
                timeout=timedelta(seconds=90),
            )
        value = function(*args)
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        code, error = 1, traceback.format_exc()
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps((value, error)))
    if backend and code == 0:
        # gloo fails a slower peer's last collective if this rank's sockets close first.
        (folder / f"{rank}.done").touch()
        while not (folder / "leave").exists() and multiprocessing.parent_process().is_alive():
            time.sleep(0.005)
    os._exit(code)


def outcomes(function, size, *args, backend="gloo", timeout=240):
    """Run `function(*args)` on `size` ranks, and tell how each one ended.

    With `backend=None` there is no process group. Each rank leads a process group of the
    operating system, which is killed afterwards.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ}
        ranks = [
            CONTEXT.Process(
                target=_main, args=(function, args, rank, size, backend, folder, environment)
            )
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            while alive := [rank for rank, process in enumerate(ranks) if process.is_alive()]:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"ranks {alive} still ran after {timeout} s")
                if all((folder / f"{rank}.done").exists() for rank in alive):
                    (folder / "leave").touch()
                time.sleep(0.01)
        finally:
            for process in ranks:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join(10)
        results = [folder / f"{rank}.pickle" for rank in range(size)]
        return [
            Outcome(process.exitcode, *(pickle.loads(path.read_bytes()) if path.exists() else ()))
            for process, path in zip(ranks, results, strict=True)
        ]


def run_ranks(function, size, *args, **options):
    """Return each rank's result of `function(*args)`, or fail with every rank's traceback."""
    ended = outcomes(function, size, *args, **options)
    failures = [
        f"rank {rank} ended with code {outcome.exit_code}\n{outcome.error or ''}"
        for rank, outcome in enumerate(ended)
        if outcome.exit_code
    ]
    assert not failures, "\n".join(failures)
    return [outcome.value for outcome in ended]


def run_alone(function, *args, **options):
    """Return the result of `function(*args)` in a new process with no process group."""
    return run_ranks(function, 1, *args, backend=None, **options)[0]
