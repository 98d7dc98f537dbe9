"""What the drill and the probe inside the script tell each other, through files in one folder."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

VARIABLE = "TK_CKPT_DRILL"  # Holds the attempt's folder.
KILL_ME = "kill-me"

Call = Literal["create", "restore", "save", "maybe_save"]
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
    kill: Kill | None = None

    def write(self, attempt: Path) -> None:
        (attempt / "plan.json").write_text(json.dumps(asdict(self)), "utf-8")

    @classmethod
    def read(cls, attempt: Path) -> Self:
        fields = json.loads((attempt / "plan.json").read_text("utf-8"))
        return cls(**fields | {"kill": fields["kill"] and Kill(**fields["kill"])})


@dataclass
class Record:
    """One rank's view at one call of a Checkpointer. `fork` counts as `restore`."""

    call: Call
    folder: str
    rank: int
    step: int = 0
    place: str = ""  # The script's lines that led to the call, such as "train.py:41".

    # Of "create" only.
    best: list[Any] | None = None  # The Checkpointer's `best` argument.
    sources: list[str] = field(default_factory=list)  # The script's own Python files.

    # On rank 0 only.
    metrics: dict[str, str] = field(default_factory=dict)  # As given to `save`.
    files: dict[str, list[int]] = field(default_factory=dict)  # Each output's size and mtime.

    # For each entry of `state`, a digest of each of its parts.
    entries: dict[str, dict[str, str]] = field(default_factory=dict)
    unsettled: list[str] = field(default_factory=list)  # Entries that may rightly differ here.

    # Digests of what the script holds beside `state`, by the script's names.
    generators: dict[str, str] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)  # Shaped like the weights, as an EMA is.
    objects: dict[str, str] = field(default_factory=dict)  # All else that has a `state_dict`.
    variables: dict[str, str] = field(default_factory=dict)  # Numbers, tensors, lists of numbers.
    modes: dict[str, str] = field(default_factory=dict)  # Train mode and requires_grad.

    object_parts: dict[str, list[str]] = field(default_factory=dict)  # As "/sums/loss".
    # Digests of one parameter and its gradient, which show whether an update was made.
    update: list[str] = field(default_factory=list)
    steering: list[str] = field(default_factory=list)  # Optimizers, schedulers, gradient scalers.
    hazards: list[str] = field(default_factory=list)  # Sentences about stock parts.
    warnings: list[str] = field(default_factory=list)  # tk's, since the last record.

    @property
    def stream(self) -> tuple[str, int]:
        return self.folder, self.rank

    @property
    def outside(self) -> dict[str, str]:
        return self.generators | self.weights | self.objects | self.variables | self.modes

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
