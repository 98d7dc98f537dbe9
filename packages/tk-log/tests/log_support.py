"""What several test files share."""

import json
import subprocess
import sys
import textwrap

from tk_log import Run, read_metrics


def history(folder):
    """Return the rows without their times."""
    return [{k: v for k, v in row.items() if k != "time"} for row in read_metrics(folder)]


def steps(folder):
    return [row["step"] for row in read_metrics(folder)]


def strict_rows(path):
    """Read a file as any other JSON parser would."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line, parse_constant=refuse) for line in lines]


def superseded_steps(folder):
    return [row["step"] for row in strict_rows(folder / "metrics.superseded.jsonl")]


def attempt(folder, logged, state=None, config=None, **options):
    """Log a loss at each of these steps, and return the state after each."""
    states = {}
    with Run(folder, config, **options) as run:
        if state is not None:
            run.load_state_dict(state)
        for step in logged:
            run.log(step, {"loss": step / 8})
            states[step] = run.state_dict()
    return states


def python(folder, source, *arguments, **options):
    """Run a script in a new interpreter. That is quick, as tk_log imports no torch."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    return subprocess.run(
        [sys.executable, script, *arguments],
        **{"cwd": folder, "capture_output": True, "text": True, "timeout": 120, **options},
    )


def second_job(folder):
    """Start another job on `folder / "run"`, which soon gives up waiting for the lock."""
    source = """
        import tk_log._common.lock
        tk_log._common.lock.PATIENCE = 0.05
        tk_log.Run("run", {"lr": 2}).log(0, {})
    """
    return python(folder, source)


def warned(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
