"""A TSV file that a spreadsheet can open, and that restarts keep true."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from tk_log._base.append import AppendFile, set_aside
from tk_log._base.files import local_path, read_file, read_json, write_json
from tk_log._base.values import require_mapping, scalar
from tk_log._common import files, logger
from tk_log._common.groups import rank_and_size
from tk_log._format import tsv
from tk_log._journal import EVENTS, Journal


class Table:
    """A TSV file in UTF-8, quoted as the `csv` module does, written by the process that makes it.

    Text that a spreadsheet would take for a formula gets an apostrophe in front. The class is
    also a context manager that closes the file.

    Args:
        path: The file. If it exists, it must have the same header.
        header: The names of the columns.
        append: True adds to the rows that the file has. Pass False for a table in a checkpoint's
            state: a restart then moves the rows that it will log again, or all rows if nothing
            was restored, from `name.tsv` to `name.superseded.tsv`.

    Attributes:
        path: The file, as an absolute path.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "epochs.tsv")
        ...     with Table(path, ["epoch", "note"]) as table:
        ...         table.log({"epoch": 0, "note": "=1+1"})
        ...     path.read_text().split()
        ['epoch', 'note', '0', "'=1+1"]
    """

    def __init__(
        self, path: str | os.PathLike[str], header: Iterable[str], *, append: bool = True
    ) -> None:
        self.path = local_path(path).absolute()
        self._header = names = [] if isinstance(header, str | set | frozenset) else list(header)
        if not names or len({name for name in names if isinstance(name, str)}) < len(names):
            raise ValueError(f"header must be a list of distinct column names; got {header!r}.")
        self._header_line = tsv.encode({name: name for name in self._header}) + b"\n"
        self._file: AppendFile | None = None  # Opened by the first log after a start or a restore.
        self._is_closed = False
        files.refuse_dangling_link(self.path)
        files.make_folder(self.path.parent)
        self._write_header()
        _, ends = tsv.read(self.path, self._header)
        self._rows = self._rows_at_step = len(ends) - 1 if append else 0
        self._is_cut_due, self._has_finished = not append, False
        self._newline = "\n"
        self._note = self.path.with_name(f".{self.path.name}.json")
        self._journal = Journal(self.path, owner=rank_and_size()[0])

    def log(self, values: Mapping[str, Any]) -> None:
        """Append a row. Each column needs a number, a tensor of one element, text or None."""
        if self._is_closed:
            raise RuntimeError(f"The Table for {self.path} is closed; make a new one.")
        require_mapping(values)
        missing = [name for name in self._header if name not in values]
        extra = [name for name in values if name not in self._header]
        if missing or extra:
            raise ValueError(f"A row of {self.path} is missing: {missing}, and has extra: {extra}.")
        line = tsv.encode({name: scalar(name, values[name], "Table.log") for name in self._header})
        if not self._file:
            self._file = self._open(self._late_rows(line))
        self._journal.note_row(self._rows + 1, line)
        self._file.write(line + self._newline.encode())
        self._rows, self._has_finished = self._rows + 1, False

    def close(self) -> None:
        """Flush the rows to disk and close the file."""
        self.__exit__()

    def state_dict(self) -> dict[str, Any]:
        """Return the row count, after flushing any new rows to disk."""
        if self._file:
            self._file.put_back_if_replaced()
            self._file.sync()
        return {"rows": self._rows_at_step if self._has_finished else self._rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to that row count. The file does not change before the next `log` or step."""
        self._rows, self._is_cut_due, self._has_finished = state["rows"], True, False
        self._journal.forget_restore()
        self._release()

    def reshard_state(
        self, states: Sequence[Mapping[str, Any] | None], rank: int, world_size: int
    ) -> dict[str, Any]:
        """Return this rank's old count. A new rank gets rank 0's, as it may share its file."""
        return dict((states[rank] if rank < len(states) else states[0]) or {"rows": 0})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_closed = True
        self._release()
        self._journal.close(has_finished=not any(exception))

    def _on_checkpoint(self, name: str, event: str, step: int) -> bool:
        """Learn from a Checkpointer where the steps fall. See `tk_log._journal`."""
        if self._is_closed or event not in EVENTS:
            return False
        if event in ("resume", "fork"):
            self._journal.restore(event, step)
            if event == "fork" and self._rows and len(tsv.read(self.path, self._header)[1]) == 1:
                write_json(self._note, {"absent_rows": self._rows})
            return False
        # Only a rank that has logged may cut the file: the others may share it, and count 0 rows.
        if step != self._journal.step and not self._file and (late := self._late_rows(None)):
            self._file = self._open(late)
        self._journal.advance(event, step)
        self._has_finished = event == "finish"
        if not self._has_finished:
            self._rows_at_step = self._rows
        return True  # A row has no step that would show whether this step's is yet to come.

    def _late_rows(self, first: bytes | None) -> list[bytes]:
        """Return the rows that followed the restored save and precede the restart's `first`."""
        past = self._journal.past
        lines = past.lines_after(self._rows) if past and self._is_cut_due else []
        if past is None or first is None or not lines:
            return lines
        # A row has no step, and may hold times, so it is known again by most cells being equal.
        likeness = [sum(map(operator.eq, tsv.decode(line), tsv.decode(first))) for line in lines]
        if any(likeness):
            return lines[: likeness.index(max(likeness))]
        return [] if past.has_ended else lines

    def _release(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _write_header(self) -> None:
        def write() -> None:
            # Written in place, not appended: several ranks may be doing this at once.
            with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.write(self._header_line)
                file.flush()
                files.fsync(file.fileno())

        if self._header_line.startswith(data := read_file(self.path)) and data[-1:] != b"\n":
            files.retry(self.path, write)  # The file is new, or a full disk tore its header.
            files.sync_folder(self.path.parent)

    def _open(self, late: list[bytes]) -> AppendFile:
        """Open the file, cut to the restored rows and the `late` ones, and ending in a newline."""
        self._write_header()
        data, ends = tsv.read(self.path, self._header)
        self._newline = "\r\n" if data[: ends[0]].endswith(b"\r\n") else "\n"
        present = len(ends) - 1
        keep = self._rows_to_keep(present) if self._is_cut_due else present
        missing = late[present - keep :]  # A kill came between the journal's write and ours.
        end = ends[min(keep + len(late), present)]
        if (replaced := data[end:]).strip():
            aside = self.path.with_suffix(f".superseded{self.path.suffix}")
            if data[ends[-1] :].strip():
                logger.warning("The last row of %s was torn; moved it to %s.", self.path, aside)
            if not files.status(aside):
                set_aside(aside, self._header_line)
            set_aside(aside, replaced if replaced.endswith(b"\n") else replaced + b"\n")
        file = AppendFile(self.path)
        if end < len(data):
            file.truncate(end)
        if data[end - 1] not in b"\r\n":
            file.write(self._newline.encode())
        file.write(b"".join(line + self._newline.encode() for line in missing))
        self._rows += len(late)
        return file

    def _rows_to_keep(self, present: int) -> int:
        # A state from another folder counts rows that this file never had. Their number is
        # noted, so that this state and those after it find their place at the next restart.
        absent = read_json(self._note).get("absent_rows", 0)
        keep = min(max(self._rows - absent, 0), present)
        if self._rows - keep != absent:
            write_json(self._note, {"absent_rows": self._rows - keep})
            if keep < self._rows:
                logger.warning("%s has %d of the %d restored rows.", self.path, keep, self._rows)
        return keep
