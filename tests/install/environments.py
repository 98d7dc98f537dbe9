"""Fresh environments that hold what was asked for and no more, without copying any library.

pip gets no index, so an install that asked one for a tk name would fail. It is shown this Python's
third-party libraries instead, and reports those that it needs as already satisfied.
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import uv
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ranks import run_alone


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


def stock(folder):
    """Fill `folder` with all third-party libraries, and the pip that a new user of Python has."""
    [pip] = Path(importlib.util.find_spec("ensurepip").origin).parent.glob("_bundled/pip-*.whl")
    with zipfile.ZipFile(pip) as archive:
        archive.extractall(folder)
    sites = [Path(path) for path in sys.path if path.endswith("site-packages")]
    # Where two of those have a library, the first one's version counts, as it does for an import.
    entries = {
        re.sub(r"-.*\.dist-info$", "-", path.name): path
        for site in reversed(sites)
        for path in site.iterdir()
        if not path.name.startswith(("tk_", "pip"))
    }
    _link(entries.values(), folder)
    return folder


class Environment:
    def __init__(self, folder, stock):
        self.folder, self._stock = folder, stock
        self.libraries = set()  # The third-party ones that were asked for.
        venv.create(folder, symlinks=True)
        self.python = folder / "bin/python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (self.site / "quick.pth").symlink_to(Path(__file__).parents[1] / "support/quick_start.pth")

    @property
    def packages(self):
        found = self.site.glob("tk_*.dist-info")
        return sorted(canonicalize_name(path.name.split("-")[0]) for path in found)

    def install(self, *arguments):
        """Run `pip install`, and return the tk packages that are installed afterwards."""
        options = ["--no-index", "--no-build-isolation", "--no-compile", "--no-warn-conflicts"]
        pip = [self.python, "-m", "pip", "--isolated", "--cache-dir", self._stock.parent / "cache"]
        output = run(*pip, "install", *options, *arguments, PYTHONPATH=str(self._stock))
        needed = re.findall(r"^Requirement already satisfied: (?!tk.)([\w.-]+)", output, re.M)
        self.libraries |= set(map(canonicalize_name, needed))
        return self.packages

    def install_with_uv(self, *requirements):
        """Name them in a file, as a lock or a dependency would, so that uv trusts its cache."""
        (file := self.folder / "requirements.txt").write_text("\n".join(requirements))
        options = ["--offline", "--no-index", "--no-deps", "--no-build-isolation", "--no-config"]
        options += ["--python", self.python, "--cache-dir", self.folder / "uv-cache", "-r", file]
        run(uv.find_uv_bin(), "pip", "install", *options, PYTHONPATH=str(self._stock))
        return self.packages

    def borrow(self, source, *requirements, without=()):
        """Link in what the requirements bring: tk from `source`, and the rest from the stock.

        This follows the installed metadata as pip does, which takes seconds for torch's alone.
        """
        waiting, seen = list(map(Requirement, requirements)), set()
        while waiting:
            wanted = waiting.pop()
            name = canonicalize_name(wanted.name)
            if name in without or (name, *sorted(wanted.extras)) in seen:
                continue
            seen.add((name, *sorted(wanted.extras)))
            entries, needs = _installed(name, source.site, self._stock)
            _link(entries, self.site)
            extras = [{"extra": extra} for extra in wanted.extras or [""]]
            waiting += [n for n in needs if not n.marker or any(map(n.marker.evaluate, extras))]
        self.libraries |= {name for name, *_ in seen if not name.startswith("tk-")}
        _link(source.folder.glob("bin/tk-*"), self.folder / "bin")
        return self

    def call(self, function, *args):
        """Return `function(*args)` from a process that can import only what is installed here."""
        everything = {path.name.partition(".")[0] for path in self._stock.iterdir()}
        hidden = everything - {path.name.partition(".")[0] for path in self.site.iterdir()}
        return run_alone(_inside, self.folder, self.site, hidden, function, args)


@functools.cache
def _installed(name, *folders):
    """Return a distribution's files and folders at the top of site-packages, and its needs."""
    [found] = importlib.metadata.distributions(name=name, path=list(map(str, folders)))
    tops = {re.split("[/,]", line)[0] for line in found.read_text("RECORD").splitlines()}
    entries = [found.locate_file(top) for top in tops - {"..", "__pycache__"}]
    return entries, list(map(Requirement, found.requires or []))


def _link(paths, folder):
    for path in paths:
        if not os.path.lexists(folder / path.name) and path.suffix != ".pth":
            (folder / path.name).symlink_to(path)


def _inside(folder, site, hidden, function, args):
    """This fork has imported torch already, which would take seconds in a new interpreter."""
    os.chdir(folder)
    standard = Path(sysconfig.get_path("stdlib"))
    editable = [path.read_text().strip() for path in site.glob("*tk_*.pth")]
    sys.path[:] = map(str, [standard, standard / "lib-dynload", site, *editable])
    sys.meta_path[:] = [each for each in sys.meta_path if "pytest" not in type(each).__module__]
    for name in list(sys.modules):
        if name.startswith("tk_") or name.partition(".")[0] in hidden:
            del sys.modules[name]
    importlib.invalidate_caches()
    return function(*args)
