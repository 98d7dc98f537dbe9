"""What the drill and the probe inside the script tell each other, through files in one folder."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self

VARIABLE = "TK_CKPT_DRILL"  # Holds the attempt's folder.
KILL_ME = "kill-me"


@dataclass
class Plan:
    """An attempt is to save `folder` at `step`, go on to its next call, and be killed there."""

    root: str
    folder: str | None = None
    step: int | None = None
    during_write: bool = False

    def write(self, attempt: Path) -> None:
        (attempt / "plan.json").write_text(json.dumps(asdict(self)), "utf-8")

    @classmethod
    def read(cls, attempt: Path) -> Self:
        return cls(**json.loads((attempt / "plan.json").read_text("utf-8")))


@dataclass
class Record:
    """One rank's view at one call of a Checkpointer. Dicts map a name to a digest."""

    call: Literal["create", "restore", "save", "maybe_save"]
    folder: str
    rank: int
    step: int = 0
    entries: dict[str, str] = field(default_factory=dict)
    # The rest is what the script holds beside `state`.
    generators: dict[str, str] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)
    objects: dict[str, str] = field(default_factory=dict)
    hazards: list[str] = field(default_factory=list)

    @property
    def stream(self) -> tuple[str, int]:
        return self.folder, self.rank

    @property
    def outside(self) -> dict[str, str]:
        return self.generators | self.weights | self.objects

    def append_to(self, attempt: Path) -> None:
        with (attempt / f"rank-{self.rank}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(self)) + "\n")


def read_trace(attempt: Path) -> list[Record]:
    """Return all ranks' records, each rank's in order."""
    return [
        Record(**json.loads(line))
        for path in sorted(attempt.glob("rank-*.jsonl"))
        # What follows the last newline was torn by the kill.
        for line in path.read_text("utf-8").split("\n")[:-1]
    ]


def saves(trace: list[Record]) -> list[Record]:
    """Return the records of the calls at which a checkpoint can be made."""
    return [record for record in trace if record.call in ("save", "maybe_save")]
