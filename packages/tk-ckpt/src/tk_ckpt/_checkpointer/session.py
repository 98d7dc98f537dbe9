"""What an open Checkpointer holds: connections, signal handlers, threads, the lock and a buffer."""

import contextlib
import os

from tk_ckpt._base.waiting import InterruptDeadline
from tk_ckpt._checkpointer.last_step import LastStep
from tk_ckpt._checkpointer.optimizers import OptimizerWatch
from tk_ckpt._checkpointer.restart_check import RestartCheck
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._job.signals import Listener
from tk_ckpt._job.watchdog import Watchdog
from tk_ckpt._save.retention import Retention
from tk_ckpt._save.writer import Writer
from tk_ckpt._storage import Store


class Session:
    """`close` is safe however far `open` got."""

    def __init__(self, store: Store, retention: Retention, timeout: float) -> None:
        self._pid = os.getpid()
        self.interrupt = InterruptDeadline()
        self.ranks = Ranks(timeout, self.interrupt)
        self.writer = Writer(store, retention, self.ranks, self.interrupt)
        self.listener = Listener()
        self.watchdog = Watchdog(self.ranks.rank)
        self.restart_check = RestartCheck(store, self.ranks.rank)
        self.optimizers = OptimizerWatch()
        self.last: LastStep | None = None  # None until `maybe_save` is called, as after a restore.
        self.stop_after: int | None = None  # A step that was saved for a signal.

    def open(self) -> None:
        self.listener.open()
        self.watchdog.open()
        self.ranks.connect()

    def close(self) -> None:
        if os.getpid() == self._pid:  # A forked child has a copy, and owns none of it.
            with contextlib.ExitStack() as stack:  # It closes them from the last to the first.
                for part in (self.listener, self.ranks, self.writer, self.restart_check):
                    stack.callback(part.close)
                self.optimizers.close()
                self.watchdog.close()
