"""How the ranks find each other: they all end up connected to one key-value store."""

# torch re-exports what this uses in a way that mypy does not follow.
# mypy: disable-error-code="attr-defined, name-defined"

import concurrent.futures
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar
from urllib.parse import unquote, urlsplit

import torch.distributed as dist

from tk_dist._common.attendance import RollCall, name_ranks
from tk_dist._common.groups import ask_store
from tk_dist._common.waiting import Wait, in_thread
from tk_dist._launch.beacon import Beacon, listens
from tk_dist._launch.launchers import Launch, integer, variable

T = TypeVar("T")

_SILENT_STORE = "the store there does not answer"
_LAST_ANSWER_SECONDS = 5.0  # After the timeout, for a store that works to tell who is missing.

# Kept open: a peer that starts a second group may connect before rank 0 has left the first.
_servers: dict[int, dist.Store] = {}


class Rendezvous(Wait):
    """One rank's attempt to meet the others before a deadline."""

    store: dist.Store  # After `meet`, a part of the job's store that was never used before.

    def __init__(self, launch: Launch, timeout: timedelta) -> None:
        super().__init__()
        self._launch, self._timeout = launch, timeout
        self.address = "this process"
        self._obstacle: Callable[[], str] = lambda: _SILENT_STORE
        self._roll: RollCall | None = None
        self._abandoned = threading.Event()

    def meet(self, url: str | None) -> None:
        """Connect to the store, and wait until all ranks have."""
        self.store = self.call(lambda: self._connect(url))

    def exchange(self, topic: str, text: str) -> list[str]:
        """Return every rank's `text`, in rank order."""
        keys = [f"{topic}/{rank}" for rank in range(self._launch.size)]

        def absent() -> str:
            ranks = [r for r, key in enumerate(keys) if not self.store.check([key])]
            return f"{name_ranks(ranks)} never came"

        def exchange() -> list[str]:
            self.store.set(keys[self._launch.rank], text)
            self.store.add(topic, 1)
            self._poll(lambda: self.store.add(topic, 0) == len(keys) or None, absent)
            return [value.decode() for value in self.store.multi_get(keys)]

        return self.call(exchange)

    def call(self, function: Callable[[], T], obstacle: str = _SILENT_STORE) -> T:
        """Call `function`, which may block in C++, so that Ctrl-C and the deadline still work."""
        self._obstacle = lambda: obstacle
        future = in_thread(function)
        try:
            future.exception(self._timeout.total_seconds() - self.seconds + _LAST_ANSWER_SECONDS)
        except TimeoutError:
            raise self._failure(obstacle) from None
        except BaseException:
            self._abandoned.set()
            # Python aborts if a thread comes back from C++ while the interpreter shuts down.
            concurrent.futures.wait([future], timeout=1)
            raise
        return future.result()

    def describe(self) -> str | None:
        obstacle = ask_store(self._obstacle)
        if obstacle is not None and self._roll and not self._roll.speaks:
            return None
        return (
            f"the other ranks in init(), at {self.address}: {obstacle or _SILENT_STORE}. The "
            f"timeout is {self._timeout.total_seconds():g} s"
        )

    def _failure(self, obstacle: str) -> TimeoutError:
        launch = self._launch
        return TimeoutError(
            f"Rank {launch.rank} waited up to {self._timeout.total_seconds():g} s at "
            f"{self.address} for a world size of {launch.size}, but {obstacle}. Check that "
            f"{launch.launcher} started {launch.size} processes, that each calls init(), and that "
            "they can reach that address."
        )

    def _poll(self, attempt: Callable[[], T | None], obstacle: Callable[[], str]) -> T:
        self._obstacle, pause = obstacle, 0.005
        while (result := attempt()) is None:
            if self.seconds > self._timeout.total_seconds() or self._abandoned.wait(pause):
                raise self._failure(obstacle())
            pause = min(1.2 * pause, 0.5)
        self._obstacle = lambda: _SILENT_STORE
        return result

    def _roll_call(self, store: dist.Store) -> dist.Store:
        """Wait for all ranks, and return a part of the store that was never used before."""
        try:
            roll = self._roll = RollCall(store, self._launch.rank, self._launch.size)
            self._poll(
                lambda: roll.is_complete() or None,
                lambda: f"{name_ranks(roll.absent())} never came",
            )
        except RuntimeError as error:
            raise self._failure("the process that listened there gave up or died") from error
        return roll.store

    def _connect(self, url: str | None) -> dist.Store:
        launch = self._launch
        port = integer("MASTER_PORT", 1, 65535) if variable("MASTER_PORT") else None
        if launch.size == 1:
            return dist.HashStore()
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme == "file":
                self.address = url
                return self._roll_call(dist.FileStore(unquote(parts.path), launch.size))
            assert parts.hostname is not None
            assert parts.port is not None
            return self._at_port(parts.hostname, parts.port)

        host = variable("MASTER_ADDR") or launch.host
        if host is None:
            raise ValueError(
                f"MASTER_ADDR is not set, so the {launch.size} ranks cannot find each other. Set "
                "it to rank 0's host on every rank (Open MPI: `mpirun -x MASTER_ADDR=...`)."
            )
        if launch.launcher != "torchrun":
            return self._by_beacon(host, port)
        if port is None:
            raise ValueError("MASTER_PORT is not set. Set it to one free port on every rank.")
        return self._at_port(host, port)

    def _at_port(self, host: str, port: int) -> dist.Store:
        self.address = f"{host}:{port}"
        agent_listens = variable("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if self._launch.rank == 0 and not (agent_listens and str(port) == variable("MASTER_PORT")):
            try:
                store = _servers[port] = _serve(port, self._timeout)
            except RuntimeError as error:
                raise OSError(
                    f"Rank 0 cannot listen at {self.address}. Choose a free port, in MASTER_PORT "
                    "or init_method."
                ) from error
        else:
            # TCPStore would wait too, but for twice the timeout and with pages of C++ traces.
            self._poll(lambda: listens(host, port) or None, lambda: "nothing answered there")
            store = dist.TCPStore(host, port, timeout=self._timeout)
        return self._roll_call(store)

    def _by_beacon(self, host: str, port: int | None) -> dist.Store:
        launch = self._launch
        beacon = Beacon(launch.job, launch.size, port)
        self.address = f"{host}:{beacon.ports[0]}"
        # A host other than the launcher's came from MASTER_ADDR, which names rank 0's.
        if launch.rank == 0 if launch.leader is None or host != launch.host else launch.leader:
            store = _serve(0, self._timeout)
            with beacon.announce(store.port):
                return self._roll_call(store)
        store_port = self._poll(lambda: beacon.find(host), lambda: "this job did not answer there")
        return self._roll_call(dist.TCPStore(host, store_port, timeout=self._timeout))


def _serve(port: int, timeout: timedelta) -> dist.TCPStore:
    return dist.TCPStore(
        "localhost",
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
    )
