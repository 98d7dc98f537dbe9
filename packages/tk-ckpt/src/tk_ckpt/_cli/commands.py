"""The `tk-ckpt` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from tk_ckpt._base.tree import ATOMS, Place, children, label, leaves, listing
from tk_ckpt._cli import export
from tk_ckpt._cli.diff import diff
from tk_ckpt._cli.rollback import rollback
from tk_ckpt._common.text import printable
from tk_ckpt._drill import command as drill
from tk_ckpt._format.manifest import DamagedError, Manifest, NewerFormatError
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._read.reader import Reader, joined_entry, with_newest
from tk_ckpt._state.compare import summary
from tk_ckpt._storage import LockedError, exists, find_checkpoints, is_file

_LINES = 20  # Per entry, unless --all is given.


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
        epilog="Exit status: 0 for sound or equal, 1 for damaged or different, 2 for misuse.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Any, text: str, *paths: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(run=run)
        for path in paths:
            command.add_argument(path.lower(), metavar=path)
        return command

    add("ls", _ls, "list the checkpoints in a folder", "DIR")
    command = add("show", _show, "show what a checkpoint holds", "CKPT")
    command.add_argument("--all", action="store_true", help="list every value")
    add("verify", _verify, "check every byte of a checkpoint, or of all in a folder", "PATH")
    command = add("diff", _diff, "compare two checkpoints bit by bit", "A", "B")
    command.add_argument("--only", nargs="+", action="extend", default=[], metavar="ENTRY")
    command.add_argument("--all", action="store_true", help="list every difference")
    export.add_arguments(add("export", export.run, "write an entry as safetensors", "CKPT"))
    command = add("rollback", _rollback, "make a stopped run go on from an earlier step", "DIR")
    command.add_argument("step", metavar="STEP", type=_parse_step)
    drill.add_arguments(add("drill", drill.run, "kill and resume a script, and compare the bits"))
    return parser


def _parse_step(text: str) -> int:
    try:
        return int(text.removeprefix("step-"))  # As `ls` prints it.
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a step, such as 1000") from None


def _say(text: str) -> None:
    print(printable(text))


def _say_some(lines: list[str], everything: bool) -> None:
    for line in lines if everything else lines[:_LINES]:
        _say(f"  {line}")
    if not everything and len(lines) > _LINES:
        _say(f"  and {len(lines) - _LINES} more (--all lists them)")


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


def _each(path: str, describe: Any) -> int:
    """Print a line for each checkpoint. One that a writer removes meanwhile is left out."""
    status = 0
    for folder in find_checkpoints(path):
        try:
            text = with_newest(folder, describe)
        except FileNotFoundError:
            continue
        except (DamagedError, NewerFormatError) as error:
            text, status = str(error), max(status, 1 if isinstance(error, DamagedError) else 2)
        _say(f"{folder.path.name}  {text}")
    return status


def _ls(arguments: argparse.Namespace) -> int:
    try:
        return _each(arguments.dir, lambda reader: _overview(reader.manifest))
    except FileNotFoundError:
        if not exists(arguments.dir) or is_file(arguments.dir):
            raise
        _say(f"{arguments.dir} holds no checkpoint.")
        return 0


def _verify(arguments: argparse.Namespace) -> int:
    def verify(reader: Reader) -> str:
        reader.verify_rest()
        return "sound"

    return _each(arguments.path, verify)


def _lines(value: Any, place: Place) -> list[str]:
    items = children(value)
    flat = isinstance(value, list | tuple) and all(type(item) in ATOMS for item in value)
    if flat and len(value) <= 6:
        return [f"{label(place)}: {', '.join(map(summary, value)) or summary(value)}"]
    if items is None or flat or not value:
        return [f"{label(place)}: {summary(value)}"]
    return [line for key, item in items for line in _lines(item, (*place, key))]


def _show(arguments: argparse.Namespace) -> int:
    path, manifest = with_newest(arguments.ckpt, lambda r: (r.folder.real_path(), r.manifest))
    _say(f"{path}: step {manifest.step}, {_overview(manifest).lstrip()}")
    _say("torch {torch_version}, device {device}, threads {threads}".format(**manifest.setting))
    if manifest.forked_from:
        _say("forked from {path} at step {step}".format_map(manifest.forked_from))
    for name, entry in manifest.entries.items():
        value = (joined := joined_entry(manifest, name)).value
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
        _say_some(_lines(value, (name,)), arguments.all)
    return 0


def _diff(arguments: argparse.Namespace) -> int:
    (first, second), found = diff(arguments.a, arguments.b, arguments.only)
    steps = f"step {first}" if first == second else f"steps {first} and {second}"
    _say(f"{'different' if found else 'equal'} ({steps})")
    for entry in dict.fromkeys(difference.entry for difference in found):
        _say_some([f"{d.place}: {d.how}" for d in found if d.entry == entry], arguments.all)
    return 1 if found else 0


def _rollback(arguments: argparse.Namespace) -> int:
    moved, aside = rollback(arguments.dir, arguments.step)
    done = (
        f"Moved the later steps ({listing(moved, 10)}) to {aside}" if moved else "No step is later"
    )
    _say(f"{done}. The next start goes on from step {arguments.step}.")
    return 0
