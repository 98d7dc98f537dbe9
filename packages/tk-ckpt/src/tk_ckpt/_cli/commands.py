"""The `tk-ckpt` command."""

import argparse
import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tk_ckpt._base.tree import ATOMS, Place, children, label, leaves, listing
from tk_ckpt._cli.diff import diff
from tk_ckpt._cli.export import command as export
from tk_ckpt._cli.health import examine
from tk_ckpt._cli.rollback import rollback
from tk_ckpt._common.text import printable
from tk_ckpt._drill import command as drill
from tk_ckpt._format.compare import summary
from tk_ckpt._format.manifest import DamagedError, Manifest, NewerFormatError
from tk_ckpt._format.stages import JoinedEntry
from tk_ckpt._format.tensor_info import Stored, is_tensor
from tk_ckpt._read.reader import Reader, with_newest
from tk_ckpt._storage import LockedError, exists, find_checkpoints, is_file

_LINES = 20  # Per entry, unless --all is given.
_NUMBERS = r"torch\.(u?int(8|16|32|64)|b?float(8|16|32|64)|complex)"  # Others are packed bits.


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `tk-ckpt show ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, ImportError, LockedError) as error:
        print(f"tk-ckpt: {printable(str(error))}", file=sys.stderr)
        return 1 if isinstance(error, DamagedError) else 2
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tk-ckpt",
        description="Inspect, export and roll back checkpoints. A folder of checkpoints or a "
        "run's folder stands for its newest. Any of them may be an s3:// URL.",
        epilog="Exit status: 0 for sound or equal, 1 for damaged, NaN or different, 2 for misuse.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Any, text: str, *paths: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(run=run)
        for path in paths:
            command.add_argument(path.lower(), metavar=path)
        return command

    add("ls", _ls, "list the checkpoints in a folder", "DIR")
    command = add("show", _show, "show what a checkpoint holds, with each tensor's norm", "CKPT")
    command.add_argument("--all", action="store_true", help="list every value")
    add("verify", _verify, "check every byte of a checkpoint, or of all in a folder", "PATH")
    command = add("diff", _diff, "compare two checkpoints bit by bit", "A", "B")
    command.add_argument("--only", nargs="+", action="extend", default=[], metavar="ENTRY")
    command.add_argument("--all", action="store_true", help="list every difference")
    export.add_arguments(add("export", export.run, "write an entry as safetensors", "CKPT"))
    command = add("rollback", _rollback, "make a stopped run go on from an earlier step", "DIR")
    command.add_argument("step", metavar="STEP")
    drill.add_arguments(add("drill", drill.run, "kill and resume a script, and compare the bits"))
    return parser


def _say(text: str) -> None:
    print(printable(text))


def _say_some(lines: Iterable[str], count: int, everything: bool) -> None:
    for line in itertools.islice(lines, None if everything else _LINES):
        _say(f"  {line}")
    if not everything and count > _LINES:
        _say(f"  and {count - _LINES} more (--all lists them)")


def _size(nbytes: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def _overview(manifest: Manifest) -> str:
    size = len(manifest.raw) + sum(file["size"] for file in manifest.files.values())
    metrics = "  ".join(
        f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={summary(value)}"
        for name, value in manifest.metrics.items()
    )
    return f"{_size(size):>9}  world size {manifest.world_size}  {metrics}".rstrip()


def _each(path: str, describe: Callable[[Reader], tuple[str, bool]]) -> int:
    """Print a line for each checkpoint. One that a writer removes meanwhile is left out."""
    status = 0
    for folder in find_checkpoints(path):
        try:
            text, is_faulty = with_newest(folder, describe)
            status = max(status, int(is_faulty))
        except FileNotFoundError:
            continue
        except (DamagedError, NewerFormatError) as error:
            text, status = str(error), max(status, 1 if isinstance(error, DamagedError) else 2)
        _say(f"{folder.path.name}  {text}")
    return status


def _ls(arguments: argparse.Namespace) -> int:
    try:
        return _each(arguments.dir, lambda reader: (_overview(reader.manifest), False))
    except FileNotFoundError:
        if not exists(arguments.dir) or is_file(arguments.dir):
            raise
        _say(f"{arguments.dir} holds no checkpoint.")
        return 0


def _verify(arguments: argparse.Namespace) -> int:
    def verify(reader: Reader) -> tuple[str, bool]:
        findings = examine(reader)
        reader.verify_rest()
        is_faulty = any(findings.values())
        return "; ".join(["sound"] * (not is_faulty) + [*findings]), is_faulty

    return _each(arguments.path, verify)


def _lines(value: Any, place: Place) -> list[tuple[str, Any]]:
    """Return a line for each value, along with that value."""
    items = children(value)
    flat = isinstance(value, list | tuple) and all(type(item) in ATOMS for item in value)
    if flat and len(value) <= 6:
        return [(f"{label(place)}: {', '.join(map(summary, value)) or summary(value)}", value)]
    if items is None or flat or not value:
        return [(f"{label(place)}: {summary(value)}", value)]
    return [line for key, item in items for line in _lines(item, (*place, key))]


def _norm(reader: Reader, value: Any) -> str:
    if not is_tensor(value) or value.generator or not re.match(_NUMBERS, str(value.dtype)):
        return ""
    wide = torch.complex128 if value.dtype.is_complex else torch.float64
    chunks = reader.load(value).reshape(-1).split(1 << 20)
    return f", norm {math.hypot(*(float(chunk.to(wide).norm()) for chunk in chunks)):.6g}"


def _show(arguments: argparse.Namespace) -> int:
    with_newest(arguments.ckpt, lambda reader: _show_open(reader, arguments.all))
    return 0


def _show_open(reader: Reader, everything: bool) -> None:
    path, manifest = reader.folder.real_path(), reader.manifest
    _say(f"{path}: step {manifest.step}, {_overview(manifest).lstrip()}")
    _say("torch {torch_version}, device {device}, threads {threads}".format(**manifest.setting))
    if manifest.forked_from:
        _say("forked from {path} at step {step}".format_map(manifest.forked_from))
    for reason, steps in (manifest.kept or {}).items():
        _say(f"kept for {reason}: step{'s' * (len(steps) > 1)} {listing(steps, 10)}")
    for finding in examine(reader):
        _say(finding)
    for name, entry in manifest.entries.items():
        value = (joined := JoinedEntry(manifest, name)).value
        tensors = {leaf.name: leaf.record for _, leaf in leaves(value) if isinstance(leaf, Stored)}
        notes = []
        if tensors:
            nbytes = sum(record.nbytes for record in tensors.values())
            notes.append(f"{len(tensors)} tensor{'s' * (len(tensors) > 1)}, {_size(nbytes)}")
        if any(record.sharding for record in tensors.values()):
            notes.append("sharded")
        if joined.has_stages:
            notes.append("pipeline stages")
        elif entry["per_rank"] or manifest.varies(name):
            notes.append("per rank (the first is shown)")
        _say(f"{name}: {', '.join(notes) or 'plain data'}")
        lines = _lines(value, (name,))
        _say_some((text + _norm(reader, item) for text, item in lines), len(lines), everything)


def _diff(arguments: argparse.Namespace) -> int:
    first, second, found = diff(arguments.a, arguments.b, arguments.only)
    steps = f"step {first}" if first == second else f"steps {first} and {second}"
    _say(f"{'different' if found else 'equal'} ({steps})")
    for entry in dict.fromkeys(difference.entry for difference in found):
        lines = [f"{one.place}: {one.how}" for one in found if one.entry == entry]
        _say_some(lines, len(lines), arguments.all)
    return 1 if found else 0


def _rollback(arguments: argparse.Namespace) -> int:
    if not (digits := arguments.step.removeprefix("step-")).isdecimal():  # As `ls` prints it.
        raise ValueError(f"{arguments.step!r} is not a step, such as 1000.")
    moved, aside = rollback(arguments.dir, step := int(digits))
    done = f"Moved the later steps ({listing(moved, 10)}) to {aside}"
    _say(f"{done if moved else 'No step is later'}. The next start goes on from step {step}.")
    return 0
