"""The examples of docs/porting.md pass the drill, and fail it without the edit that they show."""

import runpy
import sys

import pytest
from pages import snippets
from strictness import warnings_are_errors

import forked
from ranks import run_ranks
from scripts import REPOSITORY

BEGINNING, *EXAMPLES = (code.strip() for _, code in snippets(REPOSITORY / "docs/porting.md"))


def write_script(folder, *examples):
    text = "\n".join(["import sys", BEGINNING, *examples])
    (folder / "port.py").write_text(text.replace('"runs/', 'sys.argv[1] + "/'))
    return folder / "port.py"


@pytest.fixture
def drill(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def run(name, *edits):
        [code] = [code for code in EXAMPLES if f'"runs/{name}"' in code]
        for old, new in edits:
            assert old in code
            code = code.replace(old, new)
        script = [sys.executable, write_script(tmp_path, code), "{dir}"]
        command = [sys.executable, "-m", "tk_ckpt", "drill", "--kills", 1, "--", *script]
        result = forked.run(command, keep=forked.DRILL)
        return result.stdout + result.stderr

    return run


@pytest.mark.parametrize("name", ["ahead", "prefetch", "sampler", "enumerate"])
def test_example_passes_the_drill(drill, name):
    output = drill(name)
    assert "PASSED" in output, output


def test_enumerate_from_zero_fails_and_its_count_is_named(drill):
    output = drill("enumerate", ("loader, loader.batch", "loader"))
    assert "next step first:\n  `index` is 0, not " in output, output


WRAPPER = """
class Ahead:
    def __init__(self, source):
        self.source = source
        self.waiting = next(source, None)

    def __iter__(self):
        while (batch := self.waiting) is not None:
            self.waiting = next(self.source, None)
            yield batch


loader = tk"""


def test_wrapper_that_reads_ahead_fails_and_is_named(drill):
    output = drill("prefetch", ("loader = tk", WRAPPER), ("tk.prefetch", "Ahead"))
    assert "next step first:\n  `Ahead.__iter__` (an iterator): self/waiting" in output, output


def test_progress_bar_is_not_blamed_for_the_batch_that_it_last_gave(drill):
    output = drill(
        "sampler",
        ("loader = tk", "from tqdm import tqdm\nreplay = []\nloader = tk"),
        ("in loader.steps(10):", "in tqdm(loader.steps(10)):\n        replay.append(x)"),
        ("update(x)", "update(replay[-2:][0])"),
    )
    assert "next step first:\n  `replay` (list)" in output, output
    assert "tqdm" not in output


def test_one_verdict_names_a_batch_in_a_variable_and_a_loop_that_ends_at_its_bottom(drill):
    loop = "for step in range(checkpoints.restore() + 1, 11):"
    output = drill(
        "ahead",
        (loop, "step = checkpoints.restore()\n    x = get_batch()\n    while step := step + 1:"),
        ('state["batch"]', "x"),
        ("maybe_save(step)", "maybe_save(step)\n        if step >= 10:\n            break"),
    )
    assert "next step first:\n  `x` differs. At the save it held" in output, output
    assert "It ends at step 11, and the unbroken run at step 10." in output


def run_twice(script, out):
    sys.argv = [str(script), str(out)]
    for _ in range(2):
        with warnings_are_errors():
            runpy.run_path(str(script), run_name="__main__")


def test_examples_run_on_three_ranks(tmp_path):
    run_ranks(run_twice, 3, write_script(tmp_path, *EXAMPLES), tmp_path / "out")
