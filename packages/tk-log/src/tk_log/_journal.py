"""Records what a script logs between a save and its next step, which a restart would lose.

In `maybe_save(step); run.log(step, meters.flush())` the checkpoint has neither the row nor the
flush, and a restart goes on with the next step. So a Run or a Table writes such *late* rows and
calls to a journal, and a restart keeps those that it does not repeat.

A Checkpointer calls `_on_checkpoint(name, event, step)` on the entries of its state. The events
are "step" at each `maybe_save`, "save" before a snapshot, "finish" before the one on leaving its
block, and "resume" or "fork" after loading from its own folder or from another. For "step", a true
result puts off a stop for SIGTERM until the next step, since this step's row may be yet to come.

A rerun of a finished job may repeat what followed the last step, such as a final evaluation. So at
"finish" the entries give the state that they had at that step, and the rest counts as late.
"""

import contextlib
import dataclasses
import json
import weakref
from pathlib import Path
from typing import Any

from tk_log._base.append import AppendFile
from tk_log._base.files import read_file
from tk_log._common.files import status
from tk_log._common.groups import rank_and_size

EVENTS = ("step", "save", "finish", "resume", "fork")  # Any other is not meant for tk-log.

journals = weakref.WeakSet["Journal"]()


@dataclasses.dataclass
class AfterSave:
    """What followed one save, up to the next step."""

    step: int
    rows: dict[int, bytes] = dataclasses.field(default_factory=dict)  # By number, from 1.
    meters: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # Calls, by name.
    has_ended: bool = False  # Whether the job lived to begin the next step.
    logs_late: bool | None = None

    def lines_after(self, count: int) -> list[bytes]:
        """Return the rows that follow the first `count` of the file."""
        lines: list[bytes] = []
        while line := self.rows.get(count + len(lines) + 1):
            lines.append(line)
        return lines


class Journal:
    """The journal of one metrics.jsonl or table.

    Args:
        output: That file.
        owner: The rank whose rows go to it. Other ranks only read the journal.

    Attributes:
        step: The last step that a Checkpointer announced.
        past: What followed the restored checkpoint in earlier attempts. None if no Checkpointer
            announced a restore, or it was saved without a journal.
        logs_late: Whether the script has ever logged a step's row after that step's `maybe_save`.
            None until it has logged one.
    """

    def __init__(self, output: Path, owner: int) -> None:
        self.step: int | None = None
        self.past: AfterSave | None = None
        self.logs_late: bool | None = None
        self.has_resumed = False
        self._output, self._owner = output, owner
        self._is_writer = owner == rank_and_size()[0]
        self._file: AppendFile | None = None
        self._is_after_save = False
        self._unwritten: list[dict[str, Any]] = []
        journals.add(self)

    def forget_restore(self) -> None:
        self.past, self._is_after_save = None, False

    def restore(self, event: str, step: int) -> None:
        self.step, self.has_resumed, self._unwritten = step, event == "resume", []
        self.past = self.read(self._owner, step) if self.has_resumed else None
        self._is_after_save = self.past is not None
        self.logs_late = self.past.logs_late if self.past else None

    def advance(self, event: str, step: int) -> None:
        """Take note of a step or a save."""
        if step != self.step:
            self._end_step()
            self.step = step
        if self._is_after_save:
            return
        late, self._unwritten = self._unwritten if event == "finish" else [], []
        if event != "step":
            self._is_after_save = True
            self._unwritten = [{"save": True, "logs_late": self.logs_late}, *late]
            # Other ranks seldom log to their tables, and need no journal until they do.
            if late or not self._owner or status(self._path(self._owner)):
                self._write()

    def note_row(self, number: int, line: bytes) -> None:
        if self.step is not None:
            self._unwritten.append({"row": number, "line": line.decode()})
            if self._is_after_save:
                self._write()

    def note_meter(self, name: str, call: str, step: int) -> None:
        if self._is_after_save and step == self.step and not self._owner:
            self._write({"meter": name, "call": call})

    def read(self, rank: int, step: int) -> AfterSave | None:
        """Return what followed the latest save of `step`, if that rank's journal knows of one."""
        data, prefix = read_file(self._path(rank)), b'{"step": %d, ' % step
        # In format 2, a save's line had the key "rhythms".
        if (start := max(data.rfind(prefix + key) for key in (b'"save"', b'"rhythms"'))) < 0:
            return None
        past = AfterSave(step)
        for line in data[start:].splitlines():
            with contextlib.suppress(ValueError, RecursionError):  # A kill may tear a line.
                match json.loads(line) if line.startswith(prefix) else None:
                    case {"logs_late": bool(logs_late)}:
                        past.logs_late = logs_late
                    case {"row": int(number), "line": str(text)}:
                        while past.rows and next(reversed(past.rows)) >= number:
                            past.rows.popitem()  # A later attempt has logged these again.
                        past.rows[number] = text.encode(errors="backslashreplace")
                    case {"meter": str(name), "call": str(call)}:
                        past.meters.setdefault(name, []).append(call)
                    case {"end": True}:
                        past.has_ended = True
        return past

    def close(self, has_finished: bool) -> None:
        journals.discard(self)
        if has_finished:
            self._end_step()
        file, self._file, self._is_writer = self._file, None, False
        if file:
            file.close()

    def _end_step(self) -> None:
        if self._is_after_save and not self._unwritten:
            self._write({"end": True})
        self._is_after_save, self._unwritten = False, []

    def _path(self, rank: int) -> Path:
        suffix = f".rank{rank}" if rank else ""
        return self._output.with_name(f".{self._output.name}.after-save{suffix}")

    def _write(self, *records: dict[str, Any]) -> None:
        records, self._unwritten = (*self._unwritten, *records), []
        if self._is_writer and self._owner == rank_and_size()[0]:  # The group may start late.
            text = "".join(json.dumps({"step": self.step, **record}) + "\n" for record in records)
            if self._file is None:
                self._file = AppendFile(self._path(self._owner))
                text = "\n" + text  # Ends a line that a kill has torn.
            self._file.write(text.encode())
