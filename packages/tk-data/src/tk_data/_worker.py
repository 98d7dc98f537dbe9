"""What runs inside a worker process."""

import contextlib
import ctypes
import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import deque
from multiprocessing.connection import Connection
from typing import Any

import torch

from tk_data._packing import Shipment, pack
from tk_data._reading import Reader
from tk_data._slots import Slot, Writer

_PR_SET_PDEATHSIG = 1


def ignored_signals() -> set[signal.Signals]:
    """Return what is sent to a whole process group, but is for the training process to act on."""
    return {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT}


def work(
    connection: Connection, shipment: Shipment, slots: list[Slot], parent: int, from_main: bool
) -> None:
    """Answer each `(batch, slot)` with the spans that were written or an error, until `None`."""
    gc.freeze()  # Collecting the parent's garbage would copy its pages and free its GPU tensors.
    _die_with(parent, from_main)
    for number in ignored_signals():
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ignored_signals())
    torch.set_num_threads(1)

    writers = [Writer(slot) for slot in slots]
    reader = None
    tasks: deque[Any] = deque()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            while not tasks or connection.poll():
                if (task := connection.recv()) is None:
                    return
                tasks.append(task)
            batch, slot = tasks.popleft()
            writer = writers[slot]
            answer: Any
            try:
                reader = reader or Reader(*shipment.value)
                answer = pack(reader.read(batch, writer.allocate), writer)
            except Exception as error:
                answer = _portable(error)
            writer.reset()
            connection.send(answer)


def _die_with(parent: int, from_main: bool) -> None:
    # The kernel's signal also ends a worker that is stuck in C code. But it comes when the thread
    # that started the worker ends, which only for the main thread is the end of the process.
    if from_main and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)


def _portable(error: Exception) -> Exception:
    """Return the error, or a stand-in if it cannot be pickled, with its traceback as a note."""
    summary = "".join(traceback.format_exception_only(error)).strip()
    trace = "".join(traceback.format_exception(error)).strip()
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(summary)
    copy.add_note(f"In the loader's worker:\n{trace}")
    return copy
