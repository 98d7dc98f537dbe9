"""JSON Lines, and JSON arrays of objects. A record is a line without the white space around it."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tk_data._datasets.files.compression import peek
from tk_data._datasets.files.format import Index, check_block, check_sample
from tk_data._datasets.files.sequential import Sequential
from tk_data._storage.store import CHUNK, DataError, File

_parse = json.JSONDecoder().decode
_scan = json.JSONDecoder().scan_once  # type: ignore[attr-defined]  # Faster, for checked lines.
# A BOM may start any line, as it does after `cat a.jsonl b.jsonl`.
_strip_start = re.compile(rb"\A(?:\s|\xef\xbb\xbf)+").sub
_ARRAY = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[")
_MOST_KEYS = 2**12  # That are noted, since some files use ids as keys.


class Lines(Sequential):
    def contents(self, file: File, raw: Iterable[bytes]) -> tuple[Iterable[bytes], bool]:
        data, is_plain = super().contents(file, raw)
        head, data = peek(data)
        return (_as_lines(file, data), False) if _ARRAY.match(head) else (data, is_plain)

    def split(
        self, data: Iterable[bytes], url: str, index: Index | None
    ) -> Iterator[tuple[int, bytes]]:
        rest, end, number = bytearray(), -1, 0  # The start of a line, and where the last ended.
        for chunk in itertools.chain(data, [b"\n"]):
            *lines, last = chunk.split(b"\n")
            if lines:
                lines[0], rest = b"".join([rest, lines[0]]), bytearray()
            for line in lines:
                end, number = end + len(line) + 1, number + 1
                text = line if line[:1] == b"{" else _strip_start(b"", line)
                if record := text.rstrip():
                    if index is not None:
                        self._check(record, url, number, index)
                    yield end - len(text), record
            rest += last
            check_sample(len(rest), f"Line {number + 1} of {url}")

    def decode(self, record: bytes) -> dict[str, Any]:
        row: dict[str, Any] = _scan(record.decode(), 0)[0]
        return row if self._columns is None else {name: row.get(name) for name in self._columns}

    def _check(self, line: bytes, url: str, number: int, index: Index) -> None:
        """Parse every line now, so that a bad one stops the run at its start."""
        if len(line) > CHUNK:
            check_sample(len(line), f"Line {number} of {url}")
        try:
            if type(row := _parse(line.decode())) is not dict:
                raise ValueError("it is another kind of value")
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"Line {number} of {url} is no JSON object: {str(error).replace('line 1 ', '')}. "
                f"It starts {line[:60]!r}. JSON Lines is UTF-8, with one whole object on each line "
                "and LF or CRLF after it. `jq -c` converts other JSON."
            ) from None
        if not row.keys() <= index.types.keys():
            names = row if len(index.types) < _MOST_KEYS else row.keys() & (self._columns or ())
            index.types.update(dict.fromkeys(names, ""))


def _as_lines(file: File, data: Iterable[bytes]) -> Iterator[bytes]:
    check_block(file.size, 0, file.url, "Write it as JSON Lines, as `jq -c '.[]'` does.")
    try:
        rows = json.loads(b"".join(data))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        fault = f"{file.url} is neither one JSON array nor a line for each object: {error}."
        raise DataError(fault) from None
    for number, row in enumerate(rows):
        if type(row) is not dict:
            raise DataError(f"Item {number} of the array in {file.url} is not a JSON object.")
        yield json.dumps(row).encode() + b"\n"
