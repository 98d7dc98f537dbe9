"""Today's code runs a program of release 0.1.0, and continues its runs, to that release's bits.

The release's own code made `samples/`, on 1 and on 3 ranks. `killed-on-N` is the folder that
`program.py run 9` left: checkpoints of steps 4 (the best) and 5, in mid-epoch, and rows up to step
9. Only the paths in its logs were replaced. `result-on-N.json` is from an unbroken run.
"""

import json
import runpy
import shutil
import sys
import warnings
from pathlib import Path

import pytest

from ranks import run_ranks

HERE = Path(__file__).parent


def program(*arguments):
    warnings.filterwarnings("error", module="tk_|__main__")
    sys.argv = ["program.py", *map(str, arguments)]
    runpy.run_path(str(HERE / "program.py"), run_name="__main__")


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("first_step", [0, 5])
def test_a_program_of_the_release_ends_with_the_same_bits_and_rows(ranks, first_step, tmp_path):
    run = tmp_path / "run"
    if first_step:
        shutil.copytree(HERE / f"samples/killed-on-{ranks}", run)
    run_ranks(program, ranks, run, backend="gloo" if ranks > 1 else None)

    expected = json.loads((HERE / f"samples/result-on-{ranks}.json").read_text())
    assert json.loads((run / "result.json").read_text()) == expected | {"first_step": first_step}
    # Another torch than the sample's is rightly announced.
    lines = [line for log in run.glob("train*.log") for line in log.read_text().splitlines()]
    assert lines
    assert [line for line in lines if "WARNING" in line and "bit for bit" not in line] == []
