"""Every example is a sound script: it passes the drill, and gives no warning."""

import logging
import runpy
import sys
import threading
import warnings

import pytest
from strictness import warnings_are_errors

from ranks import run_ranks
from scripts import EXAMPLES, Kill, succeed, tiny_finetuning, train

SHORT = {
    "digits.py": lambda folder: ["--epochs", 2, "--workers", 1],
    "finetune.py": tiny_finetuning,
    "language_model.py": lambda folder: ["--steps", 12, "--width", 32, "--eval-batches", 1],
}
ELSEWHERE = {
    "demo.py",  # It trains nothing itself, but starts digits.py.
    "dqn.py",  # test_dqn.py kills it and compares the bits.
    "pretrain.py",  # test_pretrain.py makes the same checks, and imports transformers only once.
    "pretrain_data.py",
    "vision.py",  # So does test_vision.py, for timm and albumentations.
    "vision_data.py",
}
SCRIPTS = sorted(path.name for path in EXAMPLES.glob("*.py") if path.name not in ELSEWHERE)


@pytest.mark.parametrize("script", SCRIPTS)
def test_example_passes_the_drill(tmp_path, script):
    training = [sys.executable, EXAMPLES / script, "--out", "{dir}", *SHORT[script](tmp_path)]
    output = succeed(sys.executable, "-m", "tk_ckpt", "drill", "--kills", 1, "--", *training)
    assert "PASSED" in output


def run_strictly(script, folders, options):
    for folder in folders:
        sys.argv = [str(word) for word in (EXAMPLES / script, "--out", folder, *options)]
        with warnings_are_errors():
            runpy.run_path(sys.argv[0], run_name="__main__")


@pytest.mark.parametrize(("script", "ranks"), [*((name, 1) for name in SCRIPTS), ("digits.py", 3)])
def test_example_starts_resumes_and_runs_again_with_no_warning(tmp_path, script, ranks):
    options, fresh, killed = SHORT[script](tmp_path), tmp_path / "fresh", tmp_path / "killed"
    train(script, killed, *options, ranks=ranks, kill=Kill(7, "durable"))
    backend = "gloo" if ranks > 1 else None
    run_ranks(run_strictly, ranks, script, [fresh, killed, killed], options, backend=backend)


@pytest.mark.parametrize("warn", [warnings.warn, logging.getLogger("tk.data").warning])
def test_either_kind_of_warning_is_an_error_even_in_a_thread(warn):
    def warn_in_a_thread():
        thread = threading.Thread(target=warn, args=["mind the gap"])
        thread.start()
        thread.join(60)

    with pytest.raises(AssertionError, match="mind the gap"), warnings_are_errors():
        warn_in_a_thread()
    with warnings_are_errors(["the gap"]):
        warn_in_a_thread()
    with pytest.raises(AssertionError, match="No warning says"), warnings_are_errors(["the gap"]):
        pass
