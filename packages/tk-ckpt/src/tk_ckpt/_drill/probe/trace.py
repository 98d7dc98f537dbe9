"""What the drill and the probe inside the script tell each other, through files in one folder."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self

from tk_ckpt._drill.probe.digests import Parts

VARIABLE = "TK_CKPT_DRILL"  # Holds the attempt's folder.
KILL_ME = "kill-me"

Call = Literal["create", "restore", "save", "maybe_save", "forward"]
Moment = Literal["at once", "at the next forward pass", "during the next write"]


@dataclass
class Kill:
    """Make a checkpoint at one call of a Checkpointer, and die at `moment` after it is durable."""

    folder: str
    call: Call
    step: int
    earlier: int  # How many calls with the same three values come first.
    moment: Moment
    place: str  # For messages only: ranks may make the same call from different lines.


@dataclass
class Plan:
    root: str  # What stands for {dir}.
    drill_pid: int
    kill: Kill | None
    watched: list[int]  # Steps whose next forward pass is recorded, as that after a restore is.

    def write(self, attempt: Path) -> None:
        (attempt / "plan.json").write_text(json.dumps(asdict(self)), "utf-8")

    @classmethod
    def read(cls, attempt: Path) -> Self:
        fields = json.loads((attempt / "plan.json").read_text("utf-8"))
        return cls(**fields | {"kill": fields["kill"] and Kill(**fields["kill"])})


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

    # On rank 0 only.
    metrics: dict[str, float | str] = field(default_factory=dict)  # As given to `save`.
    files: dict[str, list[int]] = field(default_factory=dict)  # Each output's size and mtime.

    # Of "forward" only: its arguments, and what the iterators that ran before it held at the call.
    inputs: Parts = field(default_factory=dict)
    iterators: dict[str, Parts] = field(default_factory=dict)

    @property
    def stream(self) -> tuple[str, int]:
        return self.folder, self.rank

    def append_to(self, attempt: Path) -> None:
        with (attempt / f"rank-{self.rank}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(vars(self)) + "\n")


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
