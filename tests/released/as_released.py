"""Runs the tests of release 0.1.0 against today's code: `nox -s released`.

As a script it copies those tests out of git, into the folder that it is given. As a pytest plugin
it marks the few whose result has changed on purpose.
"""

import io
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

RELEASE = "0ba996d"

# The tests use a few private modules, which have moved.
MOVED = {
    r"tk_data\._transfer": "tk_data._device.transfer",
    r"tk_dist\._(beacon|devices|hostlist|launchers)": r"tk_dist._launch.\1",
    r"tk_dist\._tree": "tk_dist._sums.tree",
    r"tk_log\._run\b": "tk_log._run.run",
    r", _shares\n": "\nfrom tk_ckpt._save import sharing as _shares\n",
    r", _streams\n": "\nfrom tk_data._reading import global_generators as _streams\n",
}

# The start of a test's name, and why it fails now.
CHANGED = {
    "test_resuming_from_any_step_gives_the_same_rates_and_state": "the state has steps_per_epoch",
    "test_a_bad_row_is_named_and_changes_nothing[2-values1": "a list is a valid value",
    "test_a_folder_of_a_later_format_is_refused_untouched": "format 2 is not a later one",
}


def pytest_collection_modifyitems(items):
    for item in items:
        for start, reason in CHANGED.items():
            if item.name.startswith(start):
                item.add_marker(pytest.mark.xfail(reason=reason))


def extract(folder):
    command = ["git", "archive", RELEASE, "pyproject.toml", "packages/*/tests/*", "tests/support"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command, timeout=60))) as archive:
        archive.extractall(folder, filter="data")
    for file in folder.rglob("*.py"):
        text = file.read_text("utf-8")
        for old, new in MOVED.items():
            text = re.sub(old, new, text)
        file.write_text(text, "utf-8")


if __name__ == "__main__":
    extract(Path(sys.argv[1]))
