"""Reads byte ranges of token files, and checks that the files are as the run found them."""

import functools
import os
from collections.abc import Iterable
from typing import Any

from tk_data._datasets.tokens.headers import WHOLE_UP_TO, Header, checksum, sample
from tk_data._storage.local import Descriptor, version_of
from tk_data._storage.paths import look_up
from tk_data._storage.reading import read
from tk_data._storage.store import DataError, File, changed
from tk_data._storage.threads import SMALL, Fetches

Range = tuple[int, int, int]  # The file's number, the first byte, and the size.

# These stores refuse to read any other version of a file than the one that was listed.
_CHECKED_STORES = ("s3://", "hf://")


class Ranges:
    def __init__(self, files: list[File], headers: list[Header]) -> None:
        self._files, self._headers, self._fetches = files, headers, Fetches()
        self._open: dict[int, Descriptor] = {}
        self._fetched: dict[Range, bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranges, (self._files, self._headers)

    def read(self, wanted: Range) -> bytes:
        number, start, size = wanted
        if (file := self._files[number]).is_remote:
            self._fetches.wait(wanted)
            return self._fetched.pop(wanted, None) or read(file, start, start + size)
        descriptor = self._open.get(number) or Descriptor(file.url)
        if number not in self._open and descriptor.may_stay_open():
            self._open[number] = descriptor
        data = descriptor.read_at(size, start)
        # After the read, since a write changes a file's time before its bytes.
        if len(data) == size and version_of(os.fstat(descriptor.fileno())) == file.version:
            return data
        self._open.pop(number, None)
        self._adopt(number, look_up([file.url])[file.url])
        return self.read(wanted)

    def expect(self, ranges: Iterable[Range]) -> None:
        for wanted in ranges:
            number, start, size = wanted
            if self._files[number].is_remote:
                self._fetches.request(wanted, functools.partial(self._fetch, wanted), SMALL)
            elif descriptor := self._open.get(number):
                descriptor.will_need(start, size)

    def stop(self) -> None:
        self._fetches.stop()
        self._fetched.clear()

    def check_unchanged(self) -> None:
        """Look at the files whose reads would not have shown a change."""
        urls = {f.url for f in self._files if f.is_remote and not f.url.startswith(_CHECKED_STORES)}
        found = look_up(urls)
        for number, file in enumerate(self._files):
            if (current := found.get(file.url, file)) != file:
                self._adopt(number, current)

    def _fetch(self, wanted: Range) -> None:
        number, start, size = wanted
        self._fetched[wanted] = read(self._files[number], start, start + size)

    def _adopt(self, number: int, current: File | None) -> None:
        """Go on with a file that was only linked, or touched to escape a scratch disk's purge."""
        file, header = self._files[number], self._headers[number]
        if current is None or current.size != file.size:
            raise changed(file)
        pieces = sample(current, header.start)
        if checksum(current, header.start, header.dtype, pieces) != header.checksum:
            raise changed(file)
        was_written = current.version.partition(" ")[0] != file.version.partition(" ")[0]
        if was_written and file.size - header.start > WHOLE_UP_TO:
            raise DataError(
                f"{file.url} has changed its time since this run first read it, and is too large "
                "to have been checked in full. If it was edited, put the old file back. Then, or "
                "if it was only touched, run the same command again."
            )
        self._files[number] = current
