"""The file that notes what happens from each save to the next step."""

import contextlib
import dataclasses
import json
import logging
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tk_log._after_save.rhythms import Rhythms, sample_of
from tk_log._base.append import AppendFile
from tk_log._base.files import read_file, status
from tk_log._base.ranks import rank_and_size

logger = logging.getLogger("tk.log")

_MAX_ROWS = 100  # Noted after one save. A loop that saves once an epoch logs many more.

_journals = weakref.WeakSet["Journal"]()


@dataclasses.dataclass
class Sequel:
    """What followed one save, up to the next step."""

    step: int
    rhythms: dict[str, Any] = dataclasses.field(default_factory=dict)  # At the time of the save.
    rows: dict[int, str] = dataclasses.field(default_factory=dict)  # By number, from 1.
    keys: set[str] = dataclasses.field(default_factory=set)  # Of those rows.
    meters: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # Calls, by name.
    has_ended: bool = False  # Whether the job lived to begin the next step.
    is_cut_short: bool = False  # Whether there were more rows than were noted.

    def lines_after(self, count: int) -> list[bytes]:
        """Return the rows that follow the first `count` of the file."""
        lines: list[bytes] = []
        while line := self.rows.get(count + len(lines) + 1):
            lines.append(line.encode(errors="backslashreplace"))
        return lines


def _path_for(output: Path, rank: int) -> Path:
    return output.with_name(f".{output.name}.after-save{f'.rank{rank}' if rank else ''}")


def _read(path: Path, step: int) -> Sequel | None:
    """Return what followed the latest save of `step`, if the journal knows of one."""
    data, prefix = read_file(path), b'{"step": %d, ' % step
    if (start := data.rfind(prefix + b'"rhythms"')) < 0:
        return None
    sequel = Sequel(step)
    for line in data[start:].splitlines():
        with contextlib.suppress(ValueError, RecursionError):  # A kill may tear a line.
            match json.loads(line) if line.startswith(prefix) else None:
                case {"rhythms": {"steps": dict(), "early": list()} as rhythms}:
                    sequel.rhythms = dict(rhythms)
                case {"row": int(number), "keys": list(keys), "line": str(text)}:
                    sequel.rows = {n: row for n, row in sequel.rows.items() if n < number}
                    sequel.rows[number] = text
                    sequel.keys.update(keys)
                case {"meter": str(name), "call": str(call)}:
                    sequel.meters.setdefault(name, []).append(call)
                case {"more_rows": True}:
                    sequel.is_cut_short = True
                case {"end": True}:
                    sequel.has_ended = True
    return sequel if sequel.rhythms else None


class Journal:
    """The journal of one metrics.jsonl or table.

    Args:
        output: That file.
        owner: The rank whose rows go to it. Other ranks only read the journal.

    Attributes:
        step: The last step that a Checkpointer announced.
        past: What followed the restored checkpoint in earlier attempts. None if no Checkpointer
            announced a restore, or it was saved without a journal.
        past_of_rank_0: The same from rank 0's journal, which has the calls of the meters.
    """

    def __init__(self, output: Path, owner: int) -> None:
        self.step: int | None = None
        self.past: Sequel | None = None
        self.past_of_rank_0: Sequel | None = None
        self.has_resumed = False
        self._output, self._owner = output, owner
        self._path = _path_for(output, owner)
        self._is_writer = owner == rank_and_size()[0]
        self._file: AppendFile | None = None
        self._restored_step: int | None = None
        self._is_after_save = False
        self._unwritten: list[dict[str, Any]] = []
        self._noted = 0
        self._stride = 1  # Between the last two steps.
        self._has_begun = False  # Whether the run has taken a step in this folder.
        self._rhythms = Rhythms(output)
        _journals.add(self)

    def forget_restore(self) -> None:
        self.past = self.past_of_rank_0 = self._restored_step = None
        self._is_after_save = False

    def restore(self, event: str, step: int) -> None:
        self.forget_restore()
        self.step, self._rhythms = step, Rhythms(self._output)
        self._has_begun = self.has_resumed = event == "resume"
        if event != "resume":
            return
        self.past = _read(self._path, step)
        self._restored_step = step if self.past else None
        self.past_of_rank_0 = _read(_path_for(self._output, 0), step) if self._owner else self.past
        self._is_after_save, self._noted, self._unwritten = self.past is not None, 0, []
        if self.past and self._is_writer:
            self._rhythms.resume(
                self.past.rhythms, sorted(self.past.keys), step, self.past.has_ended
            )

    def is_first_step(self, step: int) -> bool:
        """Tell whether `step` is the first after the restored one."""
        return self._restored_step is not None and step != self._restored_step

    def advance(self, event: str, step: int) -> bool:
        """Take note of a step or a save, and return whether a row is due before the next step."""
        if step != self.step:
            if self._restored_step is not None:
                self._restored_step = None
                self._rhythms.report_losses(is_last_step=False)
            if self._is_after_save and not self._unwritten:
                self._write({"end": True})
            self._stride = step - (self.step or 0)
            self.step, self._is_after_save, self._has_begun = step, False, True
        if event == "save" and not self._is_after_save:
            self._is_after_save, self._noted = True, 0
            self._unwritten = [{"rhythms": self._rhythms.state()}]
            # Other ranks seldom log to their tables, and need no journal until they do.
            if not self._owner or status(self._path):
                self._write()
        return self._rhythms.is_due(step)

    def warn_if_cut_short(self) -> None:
        if self.past and self.past.is_cut_short and self._is_writer:
            logger.warning(
                "Over %d rows of %s were logged after the save of step %d, and the restart keeps "
                "only that many. Log them before save or maybe_save.",
                _MAX_ROWS,
                self._output,
                self.step,
            )

    def note_row(self, number: int, line: bytes, keys: Iterable[str], step: int | None) -> None:
        """Note a row before it is written, with its own step if it has one."""
        if not self._is_writer:
            return
        keys = sample_of(keys)
        if not self._has_begun:
            self._rhythms.add_early(keys)
        if self.step is None:
            return
        # A row of the coming step precedes that step's save, so it is safe. One that is further
        # ahead is in other units, such as batches where the Checkpointer counts epochs.
        if step is not None and 0 < step - self.step <= self._stride:
            keys = [key for key in keys if key in self._rhythms]
        if keys:
            self._rhythms.add(keys, self.step)
        if self._is_after_save and self._noted <= _MAX_ROWS:
            self._noted += 1
            row = {"row": number, "keys": keys, "line": line.decode()}
            self._write(row if self._noted <= _MAX_ROWS else {"more_rows": True})

    def note_meter(self, name: str, call: str, step: int) -> None:
        if self._is_after_save and step == self.step and not self._owner:
            self._write({"meter": name, "call": call})

    def close(self, has_finished: bool) -> None:
        _journals.discard(self)
        if has_finished and self._restored_step is not None:
            self._rhythms.report_losses(is_last_step=True)
        if has_finished and self._is_after_save and not self._unwritten:
            self._write({"end": True})
        self._is_writer = False
        file, self._file = self._file, None
        if file:
            file.close()

    def _write(self, *records: dict[str, Any]) -> None:
        records, self._unwritten = (*self._unwritten, *records), []
        if self._is_writer and self._owner == rank_and_size()[0]:  # The group may start late.
            text = "".join(json.dumps({"step": self.step, **record}) + "\n" for record in records)
            if self._file is None:
                self._file, text = AppendFile(self._path), "\n" + text  # Ends a torn line.
            self._file.write(text.encode())


def has_resumed() -> bool:
    """Tell whether a Checkpointer has resumed an open Run or Table of this process."""
    return any(journal.has_resumed for journal in list(_journals))


def note_meter_call(name: str, call: str, step: int) -> None:
    for journal in list(_journals):
        journal.note_meter(name, call, step)


def past_meter_calls(name: str, step: int) -> list[str] | None:
    """Return what earlier attempts asked of a meter after they saved `step`, if that is known."""
    pasts = [journal.past_of_rank_0 for journal in list(_journals)]
    calls = [past.meters.get(name, []) for past in pasts if past and past.step == step]
    return max(calls, key=len, default=None)
