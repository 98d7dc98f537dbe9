"""Every documented way to install, into a fresh environment, and used outside the checkout.

The environments borrow third-party packages from this one. They get no index at all, so an
install that asked one for a tk name would fail.
"""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
SIX = ["tk-ckpt", "tk-data", "tk-dist", "tk-log", "tk-optim", "tk-seed"]
SEVEN = ["tk-all", *SIX]
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

ALONE = {
    "tk-seed": "assert tk.seed_everything(3) == 3",
    "tk-dist": "assert tk.init().size == 1 and tk.all_reduce(2) == 2",
    "tk-data": "assert [b.tolist() for b in tk.Loader(range(3), 2)] == [[0, 1], [2]]",
    "tk-optim": "assert tk.build_optimizer(torch.nn.Linear(1, 1), {'name': 'lion'}).param_groups",
    "tk-log": "with tk.Run('run') as run: run.log(1, {'x': 2})\nassert tk.read_metrics('run')",
    "tk-ckpt": "with tk.Checkpointer('c', {'x': 1}) as c: c.save(5); c.wait(); assert c.restore()",
}


def run(*command, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=inherited | variables,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    def __init__(self, folder):
        self.folder = folder
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.python = folder / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        # The pip that comes with this Python is the one that a new user has.
        [pip] = Path(importlib.util.find_spec("ensurepip").origin).parent.glob("_bundled/pip-*.whl")
        borrowed = [path for path in sys.path if path.endswith("site-packages")]
        (self.site / "borrowed.pth").write_text("\n".join(borrowed))
        shutil.copy(REPOSITORY / "tests/support/quick_start.pth", self.site)
        self.pip = pip / "pip"

    def install(self, *arguments):
        options = [
            "--no-index",
            "--no-build-isolation",
            "--cache-dir",
            self.folder.parent / "cache",
        ]
        run(self.python, self.pip, "install", *options, *arguments, cwd=self.folder)
        found = self.site.glob("tk_*.dist-info")
        return sorted(path.name.split("-")[0].replace("_", "-") for path in found)

    def check_training(self):
        shutil.copy(REPOSITORY / "docs/examples/digits.py", self.folder)
        run(self.python, "digits.py", "--epochs", 1, "--out", "run", cwd=self.folder)
        assert "15" in run("bin/tk-ckpt", "ls", "run/checkpoints", cwd=self.folder)
        assert "accuracy" in run("bin/tk-log", "show", "run", cwd=self.folder)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture
def checkout(tmp_path):
    """A copy of the working tree, which a test may edit or delete."""
    copy = tmp_path / "checkout"
    unneeded = shutil.ignore_patterns("tests", "__pycache__", ".*")
    shutil.copytree(REPOSITORY / "packages", copy / "packages", ignore=unneeded)
    shutil.copy(REPOSITORY / "pyproject.toml", copy)
    return copy


@pytest.fixture
def url(checkout):
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*GIT, *command, cwd=checkout)
    return f"git+file://localhost{checkout}@{run('git', 'rev-parse', 'HEAD', cwd=checkout).strip()}"


def test_path_brings_all_seven_and_a_reinstall_shows_an_edit(environment, checkout):
    assert environment.install(checkout) == sorted([*SEVEN, "tk-repo"])
    (checkout / "packages/tk-log/src/tk_log/_edit.py").touch()
    environment.install(checkout)
    assert (environment.site / "tk_log/_edit.py").exists()


def extras_of(wheel):
    [distribution] = importlib.metadata.distributions(path=[str(wheel)])
    return {requirement for requirement in distribution.requires if "extra ==" in requirement}


def test_released_wheels_hold_no_path_and_train(environment, checkout, tmp_path):
    dist = tmp_path / "dist"
    for name in SEVEN:
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", dist]
        run(*build, cwd=checkout / "packages" / name, TK_PINS="1")
    shutil.rmtree(checkout)
    for wheel in dist.iterdir():
        module, version = wheel.name.split("-")[:2]
        with zipfile.ZipFile(wheel) as archive:
            assert f"{module}/py.typed" in archive.namelist()
            assert b"file:" not in archive.read(f"{module}-{version}.dist-info/METADATA")
    extras = {wheel.name.split("-")[0]: extras_of(wheel) for wheel in dist.iterdir()}
    assert extras.pop("tk_all") == set().union(*extras.values()) > {"boto3>=1.36; extra == 's3'"}
    assert environment.install("--find-links", dist, "tk-all") == SEVEN
    environment.check_training()


@needs_git
def test_git_url_installs_twice_from_one_cache_and_trains(environment, url, tmp_path):
    requirement = f"tk-all @ {url}#subdirectory=packages/tk-all"
    assert Environment(tmp_path / "first").install(requirement) == SEVEN
    assert environment.install(requirement) == SEVEN
    environment.check_training()


@needs_git
def test_git_url_of_one_package_brings_no_other(environment, url):
    assert environment.install(f"tk-log @ {url}#subdirectory=packages/tk-log") == ["tk-log"]


@pytest.mark.parametrize("name", SIX)
def test_package_installs_and_works_alone(environment, checkout, name):
    assert environment.install(checkout / "packages" / name) == [name]
    code = f"import torch, {name.replace('-', '_')} as tk\n{ALONE[name]}"
    run(environment.python, "-c", code, cwd=environment.folder)
