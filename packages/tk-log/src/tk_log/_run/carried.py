"""The rows that travel in a Run's state, for a job that comes back with an empty disk."""

import logging
import re
import time
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

from tk_log._format.rows import Row, decode, decode_all, encode

logger = logging.getLogger("tk.log")

_CHUNK_BYTES = 256 << 10
_STEP = re.compile(rb'\{"step": -?[0-9]+(?=[,}])')
_STEP_AND_TIME = re.compile(rb'(\{"step": -?[0-9]+), "time": [0-9.]+(?=[,}])')
_SEARCHED_ROWS = 50_000  # For the periods at which rows come.


class Carried:
    """Rows without their times. Each is compressed once, so a save costs no work for old rows.

    The chunks depend on the rows alone, so a resumed run has the same state as an unbroken one.
    """

    def __init__(self, lines: Iterable[bytes] = ()) -> None:
        self._chunks: list[bytes] = []
        self._rest = bytearray()
        for line in lines:
            self.add(line)

    def add(self, line: bytes) -> None:
        self._rest += without_time(line)
        if len(self._rest) >= _CHUNK_BYTES:
            self._chunks, self._rest = [*self._chunks, zlib.compress(self._rest, 1)], bytearray()

    def state(self) -> dict[str, Any]:
        return {"chunks": list(self._chunks), "rest": bytes(self._rest)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        carried = cls()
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


class DueRows:
    """The rows that were due at the restored step, going by their periods, but are not carried.

    A script that logs after it saves will not log them again, and they went with the disk.
    """

    def __init__(self, lines: list[bytes], step: int) -> None:
        seen: dict[str, list[int]] = {}
        for _, row in decode_all(lines[-_SEARCHED_ROWS:]):
            for key in row or ():
                assert row is not None
                steps = seen.setdefault(key, [0])
                if steps[-1] != row["step"]:
                    steps[:] = steps[-1], row["step"]
        seen.pop("step", None)
        self._step = step
        self._keys = [k for k, s in seen.items() if len(s) == 2 and 2 * s[1] - s[0] == step]

    def see(self, row: Row) -> bool:
        """Take note of a new row. Return whether there is still something to watch for."""
        if row["step"] <= self._step:
            self._keys = [key for key in self._keys if key not in row]
            return bool(self._keys)
        if self._keys:
            logger.warning(
                "The row of step %d with %s is missing: it was logged after that step's save, so "
                "the checkpoint did not carry it. With carry_rows, log before save or maybe_save.",
                self._step,
                ", ".join(map(repr, self._keys[:5])),
            )
        return False
