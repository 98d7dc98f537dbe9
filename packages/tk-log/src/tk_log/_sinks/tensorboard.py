"""TensorBoard's event files, kept as a mirror of metrics.jsonl with one event for each row.

TensorBoard's readers disagree on how a restart purges old events, and none can purge half a
step. So replaced events are cut from the files, and missing ones are written again.
"""

import bisect
import io
import struct
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from tk_log._base.append import AppendFile
from tk_log._base.files import read_file
from tk_log._format.media import histogram_of, image_path, png_size
from tk_log._format.rows import Row, decode_all
from tk_log._sinks.sink import Sink, curves

_NAME = "events.out.tfevents.{}.tk"
_PREAMBLE = 2  # The events that open each file: its version and the restart.
_LENGTH = struct.Struct("<Q")
_HEAD, _TAIL = 12, 4  # A record is its length, a checksum, the event and a checksum.


class TensorBoard(Sink):
    runs_foreign_code = False

    def __init__(self, run_directory: Path) -> None:
        self._run_directory, self._directory = run_directory, run_directory / "tensorboard"
        self._directory.mkdir(exist_ok=True)
        self._writer: RecordWriter | None = None

    def rewind(self, lines: list[bytes], is_restored: bool) -> None:
        self.close(failed=False)
        # Not held as dicts, which take several times the memory.
        stamps = [(row["step"], _time(row), line) for line, row in decode_all(lines) if row]
        paths = sorted(self._directory.glob(_NAME.format("*")))
        times = [time for _, time, _ in stamps]
        mirrored = 0
        for path in paths:
            mirrored += _cut(path, times, mirrored)

        # A new file, as a running TensorBoard would not reread an old one. It reads them in
        # the order of their names, so they are numbered, not dated.
        number = int(paths[-1].name.split(".")[-2]) + 1 if paths else 1
        self._writer = RecordWriter(AppendFile(self._directory / _NAME.format(f"{number:010}")))
        self._add(event_pb2.Event(file_version="brain.Event:2"))
        next_step = max((step + 1 for step, _, _ in stamps[:mirrored]), default=0)
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._add(event_pb2.Event(step=next_step, session_log=restart))
        for _, row in decode_all(line for _, _, line in stamps[mirrored:]):
            self.write(row or {})

    def write(self, row: Row) -> None:
        event = event_pb2.Event(step=row["step"], wall_time=_time(row))
        for key, value in curves(row):
            entry = summary_pb2.Summary.Value(tag=key.encode(errors="backslashreplace"))
            if self._fill(entry, value):
                event.summary.value.append(entry)
        self._add(event)

    def _fill(self, entry: Any, value: object) -> bool:
        """Put a value in a summary's entry, and return whether TensorBoard can show it."""
        if isinstance(value, int | float):
            entry.simple_value = _float(value)
        elif isinstance(value, str):
            entry.metadata.plugin_data.plugin_name = "text"
            entry.tensor.dtype = types_pb2.DT_STRING
            entry.tensor.string_val.append(value.encode(errors="backslashreplace"))
        elif isinstance(value, list):  # A long array, as a bar for each index.
            _fill_histogram(entry.histo, value, [index - 0.5 for index in range(len(value) + 1)])
        elif histogram := histogram_of(value):
            _fill_histogram(entry.histo, *histogram)
        elif (path := image_path(self._run_directory, value)) and (png := read_file(path)):
            entry.image.encoded_image_string = png
            entry.image.width, entry.image.height = png_size(png)
        else:
            return False
        return True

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


def _fill_histogram(histogram: Any, heights: list[Any], edges: list[float]) -> None:
    histogram.bucket.extend(map(_float, heights))
    histogram.bucket_limit.extend(edges[1:])
    histogram.min, histogram.max, histogram.num = edges[0], edges[-1], sum(histogram.bucket)


def _cut(path: Path, times: list[float], first: int) -> int:
    """Cut a file after its events for the rows from `first` on, and return how many it has."""
    data = read_file(path)
    ends = [0]
    while ends[-1] + _HEAD < len(data):
        (length,) = _LENGTH.unpack_from(data, ends[-1])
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
        return bool(event_pb2.Event.FromString(event).wall_time != times[first + index])

    count = bisect.bisect(range(min(len(ends) - 1, len(times) - first)), False, key=is_replaced)
    size = ends[count] if count else 0
    if size < len(data):
        with AppendFile(path) as file:
            file.truncate(size)
    return count
