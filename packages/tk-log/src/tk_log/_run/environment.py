"""What environment.json records. Never environment variables: they hold secrets."""

import contextlib
import importlib.metadata
import platform
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from tk_log._base.ranks import rank_and_size
from tk_log._base.text import without_secrets

_PACKAGES = (
    *("torch", "torchvision", "numpy", "timm"),
    *("tk-seed", "tk-dist", "tk-ckpt", "tk-optim", "tk-log", "tk-data"),
)


def describe_environment() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {
        "command": shlex.join(map(without_secrets, [sys.executable, *sys.argv])),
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
    for folder in [Path.cwd()] if is_installed else [script.parent, Path.cwd()]:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            lines = subprocess.run(
                status, cwd=folder, capture_output=True, check=True, timeout=20
            ).stdout.splitlines()
            commit = next(line for line in lines if line.startswith(b"# branch.oid")).split()[-1]
            return {
                "commit": None if commit == b"(initial)" else commit.decode(),
                "dirty": any(not line.startswith(b"#") for line in lines),
            }
    return None
