"""Finding the store when the launcher names no port.

A port computed from the job's id may be taken by another program or job. So the leader computes a
few ports and listens on the first free one. To whoever connects, it sends the job's token and the
port of its store. The other ranks try each port and only read, so another program is sent nothing.
"""

import contextlib
import hashlib
import socket
import threading
from collections.abc import Iterator

# Below the ports that Linux hands out by itself, and below torchrun's 29400 and 29500.
_PORTS = range(20000, 29000)
_TRIES = 8
_CONNECT_SECONDS = 1.0  # For one attempt. The caller tries again.


def listens(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), _CONNECT_SECONDS):
        return True
    return False


class Beacon:
    def __init__(self, job: str, world_size: int, preferred_port: int | None) -> None:
        self._token = hashlib.sha256(f"{job} {world_size} {preferred_port}".encode()).digest()
        ports = [] if preferred_port is None else [preferred_port]
        for n in range(_TRIES):
            ports.append(_PORTS[int.from_bytes(self._token[4 * n : 4 * n + 4]) % len(_PORTS)])
        # Two jobs without an id have the same token. With one port, the second fails at once.
        self.ports = ports if job else ports[:1]

    @contextlib.contextmanager
    def announce(self, store_port: int) -> Iterator[None]:
        done = threading.Event()

        def answer() -> None:
            while not done.is_set():
                with contextlib.suppress(OSError), server.accept()[0] as connection:
                    connection.sendall(self._token + store_port.to_bytes(2))

        with self._listen() as server:
            server.settimeout(0.05)
            thread = threading.Thread(target=answer, name="tk-dist-beacon")
            thread.start()
            try:
                yield
            finally:
                done.set()
                thread.join()

    def _listen(self) -> socket.socket:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        for port in self.ports:
            with contextlib.suppress(OSError):
                return socket.create_server(
                    ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
                )
        raise OSError(f"The ports {self.ports} are taken. Set MASTER_PORT to a free one.")

    def find(self, host: str) -> int | None:
        """Return the port of this job's store, if its leader is listening yet."""
        for port in self.ports:
            try:
                with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
                    answer = connection.recv(len(self._token) + 2)
            except socket.gaierror:  # Look-ups can be slow, and no other port would fare better.
                return None
            except OSError:
                continue
            if answer[:-2] == self._token:
                return int.from_bytes(answer[-2:])
        return None
