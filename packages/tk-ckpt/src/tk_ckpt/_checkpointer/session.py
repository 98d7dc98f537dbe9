"""What an open Checkpointer holds: connections, signal handlers, threads, the lock and a buffer."""

import contextlib
import os

from tk_ckpt._base.waiting import Hurry
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._job.signals import Listener
from tk_ckpt._job.watchdog import Watchdog
from tk_ckpt._save.retention import Retention
from tk_ckpt._save.writer import Writer
from tk_ckpt._storage import Store


class Session:
    """Making one takes hold of nothing, and `close` is safe however far `open` got."""

    def __init__(self, store: Store, retention: Retention, timeout: float) -> None:
        self._pid = os.getpid()
        self.hurry = Hurry()
        self.ranks = Ranks(timeout, self.hurry)
        self.writer = Writer(store, retention, self.ranks, timeout, self.hurry)
        self.listener = Listener()
        self.watchdog = Watchdog(self.ranks.rank)
        self.polled = False  # Whether `maybe_save` has been called.
        self.stop_after: int | None = None  # A step that was saved for a signal.

    def open(self) -> None:
        self.listener.open()
        self.ranks.connect()
        self.watchdog.open()

    def close(self) -> None:
        if os.getpid() == self._pid:  # A forked child has a copy, and owns none of it.
            with contextlib.ExitStack() as stack:
                stack.callback(self.listener.close)
                stack.callback(self.ranks.close)
                stack.callback(self.writer.close)
                self.watchdog.close()
