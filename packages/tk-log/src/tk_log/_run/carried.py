"""The rows that travel in a Run's state, for a job that comes back with an empty disk."""

import re
import time
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

from tk_log._format.rows import decode, encode

_CHUNK_BYTES = 256 << 10
_STEP = re.compile(rb'\{"step": -?[0-9]+(?=[,}])')
_STEP_AND_TIME = re.compile(rb'(\{"step": -?[0-9]+), "time": [0-9.]+(?=[,}])')


class Carried:
    """Rows without their times. Each is compressed once, so a save costs no work for old rows.

    The chunks depend on the rows alone, so a resumed run has the same state as an unbroken one.

    Attributes:
        late: How many of the rows came after a finished job's last step.
    """

    def __init__(self, lines: Iterable[bytes] = ()) -> None:
        self.late = 0
        self._chunks: list[bytes] = []
        self._rest = bytearray()
        for line in lines:
            self.add(line)

    def add(self, line: bytes) -> None:
        self._rest += without_time(line)
        if len(self._rest) >= _CHUNK_BYTES:
            self._chunks, self._rest = [*self._chunks, zlib.compress(self._rest, 1)], bytearray()

    def state(self) -> dict[str, Any]:
        late = {"late": self.late} if self.late else {}
        return {"chunks": list(self._chunks), "rest": bytes(self._rest), **late}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        carried = cls()
        carried.late = state.get("late", 0)
        carried._chunks, carried._rest = list(state["chunks"]), bytearray(state["rest"])
        return carried

    def lines(self) -> list[bytes]:
        # The limit refuses a chunk that no Run made; one row is far smaller.
        texts = [zlib.decompressobj().decompress(chunk, 1 << 30) for chunk in self._chunks]
        return b"".join([*texts, self._rest]).splitlines(keepends=True)


def without_time(line: bytes) -> bytes:
    if (found := _STEP_AND_TIME.match(line)) and line.endswith(b"}\n"):
        return found[1] + line[found.end() :]
    if row := decode(line):  # An editor has rewritten it.
        return encode({"step": row["step"]} | {k: v for k, v in row.items() if k != "time"})
    return line.rstrip() + b"\n"


def with_times(lines: list[bytes]) -> list[bytes]:
    """Date rows a microsecond apart up to now, since readers expect rising times."""
    start, dated = time.time() - len(lines) * 1e-6, []
    for index, line in enumerate(lines):
        found = _STEP.match(line)
        stamp = b', "time": %.6f' % (start + index * 1e-6)
        dated.append(found[0] + stamp + line[found.end() :] if found else line)
    return dated
