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

# A pattern for a test's name, and why it fails now.
CHANGED = {
    "any_step_gives_the_same_rates_and_state": "a scheduler's state also holds steps_per_epoch",
    "a_bad_row_is_named.*of type list": "a list is a valid value",
    "a_folder_of_a_later_format": "run-folder format 2 is today's",
    "a_state_that_does_not_fit.*global batch size": "a Loader may change its batch size",
    "a_state_that_does_not_fit.*version 2": "version 2 is today's",
    "misuse_exits_2": "the commands take a run's folder",
    r"bit_in_the_version|a_newer_format_raises.*\[2-": "checkpoint format 2 is today's",
    "the_specification_(covers|is_enough.*fresh)": "new checkpoints have format 2",
    "an_error_at_any_file_system_step.*_fail": "a passing EIO is retried",
    "other_types_fail_at_save.*(Path|Colour|Namespace|Pair|Tensor0)": "these are saved now",
    "a_prefix_that_matches_no_key": "the report's sentence was false",
    "a_second_job_may_read_but_not_write": "a held lock is waited for, for two minutes",
    "sound_script_passes|outlives_a_drill_under": "the drill makes more attempts",
    "only_calls_save|forgotten_state_is_named": "the drill chooses other steps for its kills",
}


def pytest_collection_modifyitems(items):
    for item in items:
        for pattern, reason in CHANGED.items():
            if re.search(pattern, item.name):
                item.add_marker(pytest.mark.xfail(reason=reason, run=False))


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
