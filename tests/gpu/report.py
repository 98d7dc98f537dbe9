"""Test and measure tk on one GPU, in at most ten minutes, and write one report.

It runs from a bare checkout: it installs nothing and needs no network.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parents[2]
TK_NEEDS = ["torch", "numpy", "safetensors", "xxhash", "psutil", "tqdm"]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpus"]
RESNET, OWN_TEST = "tests/gpu/test_gpu_resnet.py", "tests/gpu/test_gpu_report.py"
BENCHMARK = "tests/benchmarks/bench_gpu.py"
DESCRIBE = """
import platform, torch
names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
print(f"Python {platform.python_version()}, torch {torch.__version__}, GPUs: {names}")
raise SystemExit(not names)
"""


class Part(NamedTuple):
    seconds: int  # What a part leaves over goes to the next.
    needs: list[str]
    arguments: list[str]


PARTS = {
    "meters": Part(25, ["torchmetrics"], [BENCHMARK, "meters"]),
    "ema": Part(25, ["timm"], [BENCHMARK, "ema"]),
    "loader": Part(70, ["torchvision"], [BENCHMARK, "loader"]),
    "checkpoint": Part(120, [], [BENCHMARK, "checkpoint"]),
    "checks": Part(60, ["torchvision"], [BENCHMARK, "checks"]),
    "resume": Part(70, ["pytest", "torchvision"], [*PYTEST, RESNET]),
    "tests": Part(
        210, ["pytest"], [*PYTEST, "tests/gpu", f"--ignore={RESNET}", f"--ignore={OWN_TEST}"]
    ),
}


def python(arguments, seconds):
    """Return the exit code, or None if time ran out, and the output."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=REPOSITORY,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
        finally:
            code = process.returncode
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return code, output.read().strip()


def run_part(part, seconds, has_gpu):
    """Return the verdict and the output."""
    lacking = [name for name in [*TK_NEEDS, *part.needs] if not importlib.util.find_spec(name)]
    if lacking or not has_gpu:
        return f"not run: this machine lacks {', '.join(lacking) or 'a GPU'}", ""
    code, output = python(part.arguments, seconds)
    if code != 0:
        return "FAILED: out of time" if code is None else "FAILED", output
    if BENCHMARK not in part.arguments:
        return "passed", output
    if "TK_SIMULATED_GPUS" in os.environ:
        return "ran; simulated times mean nothing", output
    return "target MISSED" if "MISSED" in output else "target met", output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {list(PARTS)}")
    chosen = {name: PARTS[name] for name in options.parts or PARTS}

    paths = [*REPOSITORY.glob("packages/*/src"), REPOSITORY / "tests/support"]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    simulated = "TK_SIMULATED_GPUS" in os.environ
    # The time of the parts that were not chosen is free. A simulator has no deadline to meet.
    spare = 3600 if simulated else sum(PARTS[name].seconds for name in PARTS if name not in chosen)
    deadline = time.monotonic() + 10 + spare
    code, machine = python(["-c", DESCRIBE], 60)

    title = "tk on simulated GPUs: no result here is a GPU result" if simulated else "tk on a GPU"
    table = [f"# {title}", "", machine, "", "| Part | Result | Seconds |", "|---|---|---|"]
    details, verdicts = [], []
    for name, part in chosen.items():
        start, deadline = time.monotonic(), deadline + part.seconds
        verdict, output = run_part(part, deadline - start, has_gpu=code == 0)
        print(f"{name}: {verdict}", flush=True)
        verdicts.append(verdict)
        table.append(f"| {name} | {verdict} | {time.monotonic() - start:.0f} |")
        details += ["", f"## {name}", "", "````text", output, "````"] if output else []
        # Written after each part, so that a kill keeps the results so far.
        options.out.write_text("\n".join([*table, *details, ""]), "utf-8")
    print(f"The report is in {options.out}.")
    none_ran = all(verdict.startswith("not run") for verdict in verdicts)
    return none_ran or any(verdict.startswith("FAILED") for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
