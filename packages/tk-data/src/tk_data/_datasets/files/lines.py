"""JSON Lines, and JSON arrays of objects. A record is a line without the white space around it."""

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tk_data._datasets.files import limits
from tk_data._datasets.files.compression import peek
from tk_data._datasets.files.format import Index
from tk_data._datasets.files.sequential import Sequential
from tk_data._storage.store import DataError, File

_parse = json.JSONDecoder().raw_decode
_scan = json.JSONDecoder().scan_once  # type: ignore[attr-defined]  # The same, less the errors.
_OPEN, _CLOSE = b"{}"
# A BOM may start any line, as it does after `cat a.jsonl b.jsonl`.
_BLANK = re.compile(rb"(?:\s+|\xef\xbb\xbf)*")
_ARRAY = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[")
_MOST_KEYS = 2**12  # That are noted, since some files use ids as keys.


class Lines(Sequential):
    def contents(
        self, file: File, raw: Iterable[bytes], measure: bool
    ) -> tuple[Iterable[bytes], bool]:
        data, is_plain = super().contents(file, raw, measure)
        head, data = peek(data)
        return (_as_lines(file, data), False) if _ARRAY.match(head) else (data, is_plain)

    def split(
        self, data: Iterable[bytes], url: str, index: Index | None
    ) -> Iterator[tuple[int, bytes]]:
        pending: list[bytes] = []  # The start of a line.
        offset, size, number = 0, 0, 1
        for chunk in itertools.chain(data, [b"\n"]):
            pending.append(chunk)
            size += len(chunk)
            if b"\n" not in chunk:
                if size > limits.SAMPLE_BYTES:
                    raise limits.sample_too_large(f"Line {number} of {url}")
                continue
            text, start = b"".join(pending), 0
            last = text.rindex(b"\n")
            while start <= last:
                if text[start] != _OPEN:
                    after = min(_BLANK.match(text, start).end(), last + 1)  # type: ignore[union-attr]
                    number, start = number + text.count(b"\n", start, after), after
                    if start > last:
                        break
                end = text.index(b"\n", start)
                line = text[start:end]
                if not line or line[-1] != _CLOSE:
                    line = line.rstrip()
                if index is not None:
                    self._check(line, url, number, index)
                yield offset + start, line
                number, start = number + 1, end + 1
            pending, offset, size = [text[start:]], offset + start, len(text) - start

    def decode(self, record: bytes) -> dict[str, Any]:
        row: dict[str, Any] = _scan(record.decode(), 0)[0]
        return row if self._columns is None else {name: row.get(name) for name in self._columns}

    def _check(self, line: bytes, url: str, number: int, index: Index) -> None:
        """Parse every line now, so that a bad one stops the run at its start."""
        if len(line) > limits.SAMPLE_BYTES:
            raise limits.sample_too_large(f"Line {number} of {url}")
        try:
            row, end = _parse(text := line.decode())
        except UnicodeDecodeError as error:
            fault = f"is not UTF-8 at its byte {error.start + 1}"
        except json.JSONDecodeError as error:
            fault = f"is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        except RecursionError:
            fault = "is nested too deeply"
        except ValueError as error:
            fault = f"cannot be read: {error}"
        else:
            if end == len(text) and type(row) is dict:
                if not row.keys() <= index.types.keys():
                    has_room = len(index.types) < _MOST_KEYS
                    names = row if has_room else row.keys() & (self._columns or ())
                    index.types.update(dict.fromkeys(names, ""))
                return
            fault = "is not a JSON object" if end == len(text) else f"goes on after column {end}"
        raise DataError(f"Line {number} of {url} {fault}. It starts {line[:60]!r}.{_hint(line)}")


def _as_lines(file: File, data: Iterable[bytes]) -> Iterator[bytes]:
    if file.size > limits.BLOCK_BYTES:
        raise limits.block_too_large(file.url, "Write it as JSON Lines, as `jq -c '.[]'` does.")
    try:
        rows = json.loads(b"".join(data))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(
            f"{file.url} is neither one JSON array nor a line for each object: {error}."
        ) from None
    for number, row in enumerate(rows):
        if type(row) is not dict:
            raise DataError(f"Item {number} of the array in {file.url} is not a JSON object.")
        yield json.dumps(row).encode() + b"\n"


def _hint(line: bytes) -> str:
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or line[:2] == b"{\0":
        return " The file seems to be UTF-16; save it as UTF-8."
    if line == b"{":
        return " JSON Lines has one whole object on each line; `jq -c` converts other JSON."
    if b"}\r{" in line:
        return " The file ends its lines with CR alone; save it with LF or CRLF."
    return ""
