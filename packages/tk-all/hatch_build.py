"""Depend on sibling packages by location, because some of their names on PyPI are not ours."""

import os
import re
import subprocess
import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

REPOSITORY = Path(__file__).resolve().parents[2]


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=REPOSITORY, text=True).strip()


def _is_temporary_clone() -> bool:
    """pip deletes its clone but caches the wheel, which therefore must not point into it."""
    made_by_pip = re.search(r"/pip-(req-build|install|wheel|download)-", REPOSITORY.as_posix())
    return made_by_pip is not None and (REPOSITORY / ".git").exists()


def _project(folder: Path) -> Any:
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]


def _extras() -> dict[str, list[str]]:
    """Return every extra of the six packages. One name, such as `s3`, may come from several."""
    extras: dict[str, set[str]] = {}
    for folder in REPOSITORY.glob("packages/tk-*"):
        for name, requirements in _project(folder).get("optional-dependencies", {}).items():
            extras.setdefault(name, set()).update(requirements)
    return {name: sorted(extras[name]) for name in sorted(extras)}


def _locate(name: str) -> str:
    folder = REPOSITORY / "packages" / name
    if os.environ.get("TK_PINS") == "1":
        return f"{name}=={_project(folder)['version']}"
    if _is_temporary_clone():
        # pip 23.2 rejects a dependency whose URL has no host.
        origin = _git("config", "remote.origin.url").replace("file:///", "file://localhost/")
        return f"{name} @ git+{origin}@{_git('rev-parse', 'HEAD')}#subdirectory=packages/{name}"
    # The final "/." keeps pip 23.2 from reusing a wheel of older sources.
    return f"{name} @ {folder.as_uri()}/."


class SiblingHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["dependencies"] = [_locate(name) for name in self.config["siblings"]]
        metadata["optional-dependencies"] = _extras()
