"""What the drill and the probe inside the script tell each other."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from tk_ckpt._drill.probe.digests import Parts

VARIABLE = "TK_CKPT_DRILL"  # Holds the Plan, as JSON.
KILL_ME = "kill-me"  # The file by which the script says that it is at the kill's moment.

Call = Literal["create", "restore", "save", "maybe_save", "forward"]
Moment = Literal["at once", "at the next forward pass", "at the next save"]


class Kill(NamedTuple):
    """Make a checkpoint at one call of a Checkpointer, and die at `moment` after it is durable."""

    folder: str
    call: Call
    step: int
    earlier: int  # How many calls with the same three values come first.
    moment: Moment
    place: str  # For messages only: ranks may make the same call from different lines.


class Plan(NamedTuple):
    root: str  # What stands for {dir}.
    attempt: str  # The folder for the trace.
    drill_pid: int
    kill: Kill | None
    watched: list[int]  # Steps whose next forward pass is recorded, as that after a restore is.


@dataclass
class Record:
    """One rank's view at one call of a Checkpointer. `fork` counts as `restore`.

    A "forward" record is the view at the next forward pass, under that call's step and place.
    """

    call: Call
    folder: str
    rank: int
    step: int = 0
    place: str = ""  # The script's lines that led to the call, such as "train.py:41".
    entries: dict[str, Parts] = field(default_factory=dict)
    variables: dict[str, Parts] = field(default_factory=dict)
    arguments: Parts = field(default_factory=dict)  # A save's metrics, or a forward pass's inputs.
    files: dict[str, list[int]] = field(default_factory=dict)  # Sizes and times, on rank 0.
    iterators: dict[str, Parts] = field(default_factory=dict)  # As they were before a forward pass.

    @property
    def stream(self) -> tuple[str, int]:
        return self.folder, self.rank


def read_trace(attempt: Path) -> list[Record]:
    """Return all ranks' records, each rank's in order."""
    return [
        Record(**json.loads(line))
        for path in sorted(attempt.glob("rank-*.jsonl"))
        # What follows the last newline was torn by the kill, or is being written.
        for line in path.read_text("utf-8").split("\n")[:-1]
    ]


def saves(trace: list[Record]) -> list[Record]:
    """Return the records of the calls at which a checkpoint can be made."""
    return [record for record in trace if record.call in ("save", "maybe_save")]
