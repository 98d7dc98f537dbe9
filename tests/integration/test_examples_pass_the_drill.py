import sys

import pytest

from scripts import EXAMPLES, succeed, tiny_finetuning

SHORT = {
    "digits.py": lambda folder: ["--epochs", 2, "--workers", 1],
    "finetune.py": tiny_finetuning,
    "language_model.py": lambda folder: ["--steps", 12, "--width", 32, "--eval-batches", 1],
}
# demo.py trains nothing itself: it starts digits.py.
SCRIPTS = sorted(path.name for path in EXAMPLES.glob("*.py") if path.name != "demo.py")


@pytest.mark.parametrize("script", SCRIPTS)
def test_example_passes_the_drill(tmp_path, script):
    training = [sys.executable, EXAMPLES / script, "--out", "{dir}", *SHORT[script](tmp_path)]
    output = succeed(sys.executable, "-m", "tk_ckpt", "drill", "--kills", 1, "--", *training)
    assert "PASSED" in output
