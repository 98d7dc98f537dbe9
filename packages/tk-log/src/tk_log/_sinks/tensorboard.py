"""TensorBoard's event files, kept as a mirror of metrics.jsonl with one event for each row.

TensorBoard's readers disagree on how a restart purges old events, and none can purge half a
step. So replaced events are cut from the files, and missing ones are written again.
"""

import bisect
import functools
import io
import os
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from tk_log._base.append import AppendFile
from tk_log._base.files import read_file
from tk_log._format.media import histogram_of, image_file, png_size
from tk_log._format.rows import Row, decode
from tk_log._sinks.sink import Sink, curves

_NAME = "events.out.tfevents.{}.tk"
_PREAMBLE = 2  # The events that open each file: its version and the restart.
_HEAD, _TAIL = 12, 4  # A record is its length, a checksum, the event and a checksum.


class TensorBoard(Sink):
    runs_foreign_code = False

    def __init__(self, run_directory: Path) -> None:
        self._directory = run_directory / "tensorboard"
        self._directory.mkdir(exist_ok=True)
        self._writer: RecordWriter | None = None

    def rewind(self, lines: list[bytes], is_restored: bool) -> None:
        self.close(failed=False)
        rows = list(filter(None, map(decode, lines)))
        paths = sorted(self._directory.glob(_NAME.format("*")))
        mirrored = 0
        for path in paths:
            mirrored += _cut(path, rows, mirrored)

        # A new file, as a running TensorBoard would not reread an old one. It reads them in
        # the order of their names, so they are numbered, not dated.
        number = int(paths[-1].name.split(".")[-2]) + 1 if paths else 1
        self._writer = RecordWriter(AppendFile(self._directory / _NAME.format(f"{number:010}")))
        self._add(event_pb2.Event(file_version="brain.Event:2"))
        next_step = max((row["step"] + 1 for row in rows[:mirrored]), default=0)
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._add(event_pb2.Event(step=next_step, session_log=restart))
        for row in rows[mirrored:]:
            self.write(row)

    def write(self, row: Row) -> None:
        event = event_pb2.Event(step=row["step"], wall_time=_time(row))
        for key, value in curves(row):
            self._fill(event, key.encode(errors="backslashreplace"), value)
        self._add(event)

    def _fill(self, event: Any, tag: bytes, value: object) -> None:
        """Add a value to an event, if TensorBoard can show it."""
        add = functools.partial(event.summary.value.add, tag=tag)
        if isinstance(value, int | float):
            add(simple_value=_float(value))
        elif isinstance(value, str):
            text = {"dtype": "DT_STRING", "string_val": [value.encode(errors="backslashreplace")]}
            add(tensor=text, metadata={"plugin_data": {"plugin_name": "text"}})
        elif isinstance(value, list):  # A long array, as a bar for each index.
            add(histo=_histogram(value, [index - 0.5 for index in range(len(value) + 1)]))
        elif histogram := histogram_of(value):
            add(histo=_histogram(*histogram))
        elif (name := image_file(value)) and (png := read_file(self._directory.parent / name)):
            width, height = png_size(png)
            add(image={"encoded_image_string": png, "width": width, "height": height})

    def close(self, failed: bool) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _add(self, event: event_pb2.Event) -> None:
        if self._writer:
            self._writer.write(event.SerializeToString())


def _time(row: Row) -> float:
    return time if isinstance(time := row.get("time"), int | float) and time == time else 0


def _float(number: float) -> float:
    return float(str(number + 0))  # Via text, a huge int is inf.


def _histogram(heights: list[Any], edges: list[float]) -> dict[str, Any]:
    bars, ends = list(map(_float, heights)), {"min": edges[0], "max": edges[-1]}
    return {"bucket": bars, "bucket_limit": edges[1:], "num": sum(bars), **ends}


def _cut(path: Path, rows: list[Row], first: int) -> int:
    """Cut a file after its events for the rows from `first` on, and return how many it has."""
    data = read_file(path)
    ends = [0]
    while ends[-1] + _HEAD < len(data):
        length = int.from_bytes(data[ends[-1] : ends[-1] + 8], "little")
        end = ends[-1] + _HEAD + length + _TAIL
        if not length or end > len(data):  # Torn by a kill or a power cut.
            break
        ends.append(end)
    ends = ends[_PREAMBLE:]

    def is_replaced(index: int) -> bool:
        record = data[ends[index] : ends[index + 1]]
        event, sound = record[_HEAD:-_TAIL], io.BytesIO()
        RecordWriter(sound).write(event)  # Gives the checksums that it should have.
        if record != sound.getvalue():
            return True
        return bool(event_pb2.Event.FromString(event).wall_time != _time(rows[first + index]))

    count = bisect.bisect(range(min(len(ends) - 1, len(rows) - first)), False, key=is_replaced)
    if (size := ends[count] if count else 0) < len(data):
        os.truncate(path, size)
    return count
