"""`head.json`, which says which folders in a bucket are a run's checkpoints, and who may write."""

import json
import re
from dataclasses import asdict, dataclass, field

from tk_ckpt._format.manifest import NewerFormatError, checksum

HEAD = "head.json"
MAX_BYTES = 64 << 20
# A save's own prefix: the writer's number, the save's number, and random digits.
SAVE = re.compile(r"save-([0-9]{6,19})-[0-9]{6,19}-[0-9a-f]{8}")

_VERSION = 1
_FOLDER = re.compile(rf"(?:{SAVE.pattern}/)?step-([0-9]{{9,19}})")


@dataclass(frozen=True)
class Writer:
    number: int = 0  # One more than that of the writer before it.
    id: str = ""
    started: int = 0  # Nanoseconds by its own clock. It only decides between overlapping starts.


@dataclass(frozen=True)
class BucketHead:
    """Folders are relative to the head, and end in their step's name."""

    serial: int = 0  # Counts the changes, so that no two heads have the same ETag.
    writer: Writer = field(default_factory=Writer)
    checkpoints: list[str] = field(default_factory=list)
    superseded: list[list[str]] = field(default_factory=list)  # One list for each going back.
    dropped: list[str] = field(default_factory=list)  # Folders that may not be deleted yet.

    def kept(self) -> set[str]:
        return {folder for group in (self.checkpoints, *self.superseded) for folder in group}

    def to_bytes(self) -> bytes:
        fields = {"format": "tk-ckpt head", "format_version": _VERSION, **asdict(self)}
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1).encode() + b"\n"


def by_step(folders: list[str]) -> dict[int, str]:
    return dict(sorted((int(folder.rpartition("-")[2]), folder) for folder in folders))


def parse_head(raw: bytes, where: object) -> BucketHead | None:
    """Return None unless these are the bytes of a sound head."""
    try:
        fields = json.loads(raw)
        if fields.pop("checksum") != _checksum(fields) or fields.pop("format") != "tk-ckpt head":
            return None
        if (version := fields.pop("format_version")) == _VERSION:
            head = BucketHead(**fields | {"writer": Writer(**fields["writer"])})
            numbers = head.serial, head.writer.number, head.writer.started
            # A writer deletes these folders, so none may lie outside the run's prefix.
            inside = all(map(_FOLDER.fullmatch, [*head.kept(), *head.dropped]))
            return head if inside and all(type(number) is int for number in numbers) else None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None
    raise NewerFormatError(
        f"{where} has format version {version!r:.20}, and this release reads version {_VERSION}. "
        "Use a newer tk-ckpt."
    )


def _checksum(fields: dict[str, object]) -> str:
    return checksum(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
