"""The rows that travel in a Run's state, for a job that comes back with an empty disk."""

import dataclasses
import re
import time
import zlib

from tk_log._format.rows import decode, encode

_CHUNK_BYTES = 256 << 10
# A row as `Run.log` writes it, which need not be parsed: its step, any time, and the rest.
_OWN_ROW = re.compile(rb'(\{"step": -?\d+)(?:, "time": [\d.]+)?(\}\n|, "(?!time").*\}\n)')


@dataclasses.dataclass
class Carried:
    """Rows without their times. Each is compressed once, so a save costs no work for old rows.

    The chunks depend on the rows alone, so a resumed run has the same state as an unbroken one.
    """

    chunks: list[bytes] = dataclasses.field(default_factory=list)
    rest: bytearray = dataclasses.field(default_factory=bytearray)
    late: int = 0  # How many of the rows came after a finished job's last step.

    def __post_init__(self) -> None:
        self.rest = bytearray(self.rest)  # A state holds bytes.

    def add(self, lines: list[bytes]) -> "Carried":
        for line in lines:
            self.rest += without_time(line)
            if len(self.rest) >= _CHUNK_BYTES:
                self.chunks, self.rest = [*self.chunks, zlib.compress(self.rest, 1)], bytearray()
        return self

    def state(self) -> dict[str, object]:
        late = {"late": self.late} if self.late else {}
        return {"chunks": list(self.chunks), "rest": bytes(self.rest), **late}

    def lines(self) -> list[bytes]:
        # The limit refuses a chunk that no Run made; one row is far smaller.
        texts = [zlib.decompressobj().decompress(chunk, 1 << 30) for chunk in self.chunks]
        return b"".join([*texts, self.rest]).splitlines(keepends=True)


def without_time(line: bytes) -> bytes:
    if own := _OWN_ROW.fullmatch(line):
        return own[1] + own[2]
    if row := decode(line):
        return encode({"step": row["step"]} | {k: v for k, v in row.items() if k != "time"})
    return line.rstrip() + b"\n"


def with_times(lines: list[bytes]) -> list[bytes]:
    """Date rows a microsecond apart up to now, since readers expect rising times."""
    start = time.time() - len(lines) * 1e-6
    return [
        b'%b, "time": %.6f%b' % (own[1], start + index * 1e-6, own[2])
        if (own := _OWN_ROW.fullmatch(line))
        else line
        for index, line in enumerate(lines)
    ]
