"""What runs inside a worker process."""

import contextlib
import pickle
import traceback
from collections import deque
from multiprocessing.connection import Connection
from typing import Any

import torch

from tk_data._workers.handles import OpenFile, reopen
from tk_data._workers.packing import Payload, pack
from tk_data._workers.process import set_up_child
from tk_data._workers.slots import Slot, Writer


def work(
    connection: Connection, payload: Payload, files: list[OpenFile], slots: list[Slot], parent: int
) -> None:
    """Answer each `(batch, slot)` with the spans that were written or an error, until `None`."""
    set_up_child(parent)
    reopen(files)
    torch.set_num_threads(1)

    writers = [Writer(slot) for slot in slots]
    reader = None
    tasks: deque[Any] = deque()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            while not tasks or connection.poll():  # Reads on, to see a dismissal early.
                if (task := connection.recv()) is None:
                    return
                tasks.append(task)
            batch, slot = tasks.popleft()
            writer = writers[slot]
            answer: Any
            try:
                progress = writer.reserve_progress()
                reader = reader or payload.open()
                answer = pack(reader.read(batch, writer.allocate, progress), writer)
            except Exception as error:
                answer = _portable(error)
            writer.reset()
            connection.send(answer)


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
