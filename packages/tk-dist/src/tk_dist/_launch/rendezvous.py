"""How the ranks find each other: they all end up connected to one key-value store."""

# torch re-exports what this uses in a way that mypy does not follow.
# mypy: disable-error-code="attr-defined, name-defined"

import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar
from urllib.parse import unquote, urlsplit

import torch.distributed as dist

from tk_dist._launch.beacon import Beacon, listens
from tk_dist._launch.launchers import Launch, integer, variable

T = TypeVar("T")

# Kept open: a peer that starts a second group may connect before rank 0 has left the first.
_servers: dict[int, dist.Store] = {}


class _Meeting:
    """One rank's attempt to meet the others at `address` before a deadline."""

    def __init__(self, launch: Launch, address: str, timeout: timedelta) -> None:
        self._launch, self._address, self._timeout = launch, address, timeout
        self._deadline = time.monotonic() + timeout.total_seconds()

    def failure(self, reason: str) -> TimeoutError:
        launch = self._launch
        return TimeoutError(
            f"Rank {launch.rank} waited up to {self._timeout.total_seconds():g} s at "
            f"{self._address} for a world size of {launch.size}, but {reason}. Check that "
            f"{launch.launcher} started {launch.size} processes, that each calls init(), and that "
            "they can reach that address."
        )

    def poll(self, attempt: Callable[[], T | None], reason: Callable[[], str]) -> T:
        pause = 0.005
        while (result := attempt()) is None:
            if time.monotonic() > self._deadline:
                raise self.failure(reason())
            time.sleep(pause)
            pause = min(1.2 * pause, 0.5)
        return result

    def roll_call(self, store: dist.Store) -> dist.Store:
        """Wait for all ranks, and return a part of the store that was never used before.

        torchrun keeps its store when it restarts the workers, with the dead ones' addresses in it,
        and its nodes may disagree on the number of restarts. So each rank draws a ticket, and
        believes only an announcement that rank 0 made after that ticket was drawn.
        """
        rank, size = self._launch.rank, self._launch.size
        ticket = store.add("tk/tickets", 1)

        def listen() -> int | None:
            if not store.check(["tk/announcement"]):
                return None
            name, tickets = map(int, store.get("tk/announcement").split())
            return name if tickets >= ticket else None

        def count() -> bool | None:
            if rank == 0:
                store.set("tk/announcement", f"{ticket} {store.add('tk/tickets', 0)}")
            return fresh.add("present", 0) >= size or None

        def absent() -> str:
            ranks = [other for other in range(size) if not fresh.add(f"present/{other}", 0)]
            return f"ranks {ranks} never came"

        try:
            name = ticket if rank == 0 else self.poll(listen, lambda: "rank 0 never came")
            fresh = dist.PrefixStore(f"tk/{name}", store)
            if fresh.add(f"present/{rank}", 1) > 1:
                raise ValueError(
                    f"Two processes came to {self._address} as rank {rank}. Give each its own "
                    "rank, and each job its own MASTER_PORT."
                )
            fresh.add("present", 1)
            self.poll(count, absent)
        except RuntimeError as error:
            raise self.failure("the process that listened there gave up or died") from error
        return fresh


def meet(launch: Launch, url: str | None, timeout: timedelta) -> tuple[dist.Store, str]:
    """Return a store that all ranks have reached, and its address."""
    port = integer("MASTER_PORT", 1, 65535) if variable("MASTER_PORT") else None
    if launch.size == 1:
        return dist.HashStore(), "this process"
    if url is not None:
        parts = urlsplit(url)
        if parts.scheme == "file":
            store = dist.FileStore(unquote(parts.path), launch.size)
            return _Meeting(launch, url, timeout).roll_call(store), url
        assert parts.hostname is not None
        assert parts.port is not None
        return _at_port(launch, parts.hostname, parts.port, timeout)

    host = variable("MASTER_ADDR") or launch.host
    if host is None:
        raise ValueError(
            f"MASTER_ADDR is not set, so the {launch.size} ranks cannot find each other. Set it to "
            "rank 0's host on every rank (Open MPI: `mpirun -x MASTER_ADDR=...`)."
        )
    if launch.launcher != "torchrun":
        return _by_beacon(launch, host, port, timeout)
    if port is None:
        raise ValueError("MASTER_PORT is not set. Set it to one free port on every rank.")
    return _at_port(launch, host, port, timeout)


def _at_port(launch: Launch, host: str, port: int, timeout: timedelta) -> tuple[dist.Store, str]:
    address = f"{host}:{port}"
    meeting = _Meeting(launch, address, timeout)
    agent_listens = variable("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if launch.rank == 0 and not (agent_listens and str(port) == variable("MASTER_PORT")):
        try:
            store = _servers[port] = _serve(port, timeout)
        except RuntimeError as error:
            raise OSError(
                f"Rank 0 cannot listen at {address}. Choose a free port, in MASTER_PORT or "
                "init_method."
            ) from error
    else:
        # TCPStore would wait too, but for twice the timeout and with pages of C++ traces.
        meeting.poll(lambda: listens(host, port) or None, lambda: "nothing answered there")
        store = dist.TCPStore(host, port, timeout=timeout)
    return meeting.roll_call(store), address


def _by_beacon(
    launch: Launch, host: str, port: int | None, timeout: timedelta
) -> tuple[dist.Store, str]:
    beacon = Beacon(launch.job, launch.size, port)
    address = f"{host}:{beacon.ports[0]}"
    meeting = _Meeting(launch, address, timeout)
    # A MASTER_ADDR means rank 0's host.
    if launch.rank == 0 if launch.leader is None or host != launch.host else launch.leader:
        store = _serve(0, timeout)
        with beacon.announce(store.port):
            return meeting.roll_call(store), address
    store_port = meeting.poll(lambda: beacon.find(host), lambda: "this job did not answer there")
    return meeting.roll_call(dist.TCPStore(host, store_port, timeout=timeout)), address


def _serve(port: int, timeout: timedelta) -> dist.TCPStore:
    return dist.TCPStore(
        "localhost",
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
    )
