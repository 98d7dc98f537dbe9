"""What a folder records of its latest attempt: run.json, config.json and environment.json."""

import contextlib
import importlib.metadata
import platform
import shlex
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Any

from tk_log._base.files import read_file, read_json, write_json
from tk_log._base.secrets import mask, mask_arguments
from tk_log._common import logger
from tk_log._common.files import replace_file
from tk_log._common.groups import rank_and_size
from tk_log._format import folder
from tk_log._format.config import differences, plain_config

_PACKAGES = "torch torchvision numpy timm tk-seed tk-dist tk-ckpt tk-optim tk-log tk-data"


class Attempt:
    """Writes the three files, and keeps config.json to what has really run.

    Args:
        config: As the user gave it. None keeps the last attempt's.

    Attributes:
        changes: The old and the new value of each key that differs from the last attempt's.
    """

    def __init__(self, directory: Path, config: object) -> None:
        self._directory, self._given, self._has_worked = directory, config, False
        identity = {"format": folder.FORMAT, "id": uuid.uuid4().hex[:16], "attempts": 0}
        identity |= folder.read_identity(directory)
        try:
            self._previous = plain_config(read_json(directory / folder.CONFIG))
        except ValueError as error:
            self._previous, copy = {}, "config.damaged.txt"
            _copy_masked(directory / folder.CONFIG, directory / copy)
            logger.warning("Cannot compare configs, and kept the last as %s: %s", copy, error)
        self.config = self._previous if config is None else plain_config(config)
        changes = differences([self._previous, self.config]) if self._previous else {}
        # For `${oc.env:NAME}`, release 0.2.0 stored the variable's value, which must not be logged.
        self.changes = {k: (a, b) for k, (a, b) in changes.items() if "${" in a or "${" not in b}
        if listed := "".join(f"\n  {key}: {a} -> {b}" for key, (a, b) in self.changes.items()):
            logger.warning("The config differs from the last attempt's:%s", listed)
        write_json(directory / folder.CONFIG, self.config)
        if identity["format"] in (1, 2):  # Earlier releases logged secrets.
            _copy_masked(directory / folder.LOG, directory / folder.LOG)
        self._environment = describe_environment()
        write_json(directory / folder.ENVIRONMENT, self._environment)
        attempts = identity["attempts"]
        identity["attempts"] = attempts + 1 if isinstance(attempts, int | float) else 1
        write_json(directory / folder.IDENTITY, identity | {"format": folder.FORMAT})
        self.run_id = str(identity["id"])

    def note_resume(self) -> None:
        """If the config is in the checkpoint too, the restore has just undone its changes."""
        if self.changes:
            remaining = differences([self._previous, plain_config(self._given)])
            if remaining.keys().isdisjoint(self.changes):
                logger.warning("The config is in `state`, so the restore has undone its changes.")
                self._restore_config()

    def note_work(self) -> None:
        """Take note of a row or a step. The device and the process group are set up by now."""
        if not self._has_worked:
            if (environment := self._environment | describe_hardware()) != self._environment:
                write_json(self._directory / folder.ENVIRONMENT, environment)
            self._has_worked = True

    def end(self, was_to_train: bool) -> None:
        """Take back a changed config if the restart was refused, or had nothing left to do."""
        if self.changes and was_to_train and not self._has_worked:
            self._restore_config()

    def _restore_config(self) -> None:
        write_json(self._directory / folder.CONFIG, self._previous)
        self.changes = {}


def _copy_masked(source: Path, target: Path) -> None:
    text = mask(read_file(source).decode(errors="surrogateescape"))
    replace_file(target, text.encode(errors="surrogateescape"))


def describe_environment() -> dict[str, Any]:
    """Describe this process, but never its environment variables: they hold secrets."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {
        "command": shlex.join(mask_arguments([sys.executable, *sys.argv])),
        "directory": str(Path.cwd()),
        "host": platform.node(),
        "versions": versions,
        **describe_hardware(),
        "git": _git(),
    }


def describe_hardware() -> dict[str, Any]:
    """Describe what is in use now. This never starts CUDA, after which a fork is unsafe."""
    torch = sys.modules.get("torch")
    hardware = {"device": "cpu", "threads": torch and torch.get_num_threads()}
    if torch and torch.cuda.is_initialized():
        hardware["device"] = torch.cuda.get_device_name()
        hardware["cuda"] = torch.version.cuda
    return {**hardware, "world_size": rank_and_size()[1]}


def _git() -> dict[str, Any] | None:
    """Describe the repository of the script, else that of the working directory."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "none").resolve()
    is_installed = script.is_relative_to(Path(sys.prefix).resolve())
    # Untracked files don't count, as the run folder itself is usually one.
    status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    for place in [Path.cwd()] if is_installed else [script.parent, Path.cwd()]:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            result = subprocess.run(status, cwd=place, capture_output=True, check=True, timeout=20)
            lines = result.stdout.splitlines()
            commit = next(line for line in lines if line.startswith(b"# branch.oid")).split()[-1]
            dirty = any(not line.startswith(b"#") for line in lines)
            return {"commit": None if commit == b"(initial)" else commit.decode(), "dirty": dirty}
    return None
