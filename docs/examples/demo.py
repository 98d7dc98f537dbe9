"""Train digits.py, then kill it, resume it, move it to three ranks, and compare the bits.

python demo.py [FOLDER]    keeps the runs in FOLDER, which must be new
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tk_all as tk

SCRIPT = Path(__file__).with_name("digits.py")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "3"]
STEPS_PER_EPOCH = 15
PATIENCE = 600  # Seconds.


def training(out, *options, launcher=()):
    return [sys.executable, *launcher, SCRIPT, "--out", out, "--micro-batch", "16", *options]


def run_quietly(command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)


def kill_in_mid_epoch(out):
    """Start a run, and send it SIGKILL in the first half of an epoch after the fifth."""
    process = subprocess.Popen(training(out), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    deadline = time.monotonic() + PATIENCE
    try:
        while process.poll() is None and time.monotonic() < deadline:
            rows = tk.read_metrics(out) if (out / "metrics.jsonl").exists() else []
            step = rows[-1]["step"] if rows else 0
            if step > 5 * STEPS_PER_EPOCH and 0 < step % STEPS_PER_EPOCH < 8:
                return step
            time.sleep(0.005)
        sys.exit(f"The run ended before it could be killed; see {out / 'train.log'}")
    finally:
        process.kill()
        process.wait(PATIENCE)


def same_bits(first, second, *options):
    command = [sys.executable, "-m", "tk_ckpt", "diff", first / "checkpoints"]
    result = subprocess.run(
        [*command, second / "checkpoints", *options],
        stdout=subprocess.PIPE,
        text=True,
        timeout=PATIENCE,
    )
    if result.returncode:
        print(result.stdout)
    return result.returncode == 0


def history(out):
    return [{**row, "time": None} for row in tk.read_metrics(out)]


def act(text):
    print(f"\n{text}", flush=True)


def check(claim, holds):
    print(f"   {claim}: {'yes' if holds else 'NO'}", flush=True)
    return holds


def main(folder):
    unbroken, resumed, moved = folder / "unbroken", folder / "resumed", folder / "moved"
    act("1. Train without a break.")
    subprocess.run(training(unbroken), check=True, timeout=PATIENCE)
    accuracy = [row["accuracy"] for row in history(unbroken) if "accuracy" in row][-1]
    checks = [check(f"Held-out accuracy of {accuracy:.1%} is at least 95%", accuracy >= 0.95)]

    act("2. Train again, and kill the process in mid-epoch.")
    step = kill_in_mid_epoch(resumed)
    newest = max(path.name for path in (resumed / "checkpoints").glob("step-*"))
    print(f"   SIGKILL just after step {step}. The newest checkpoint is {newest}.")
    shutil.copytree(resumed, moved)

    act("3. Start it again, now with two loader workers.")
    run_quietly(training(resumed, "--workers", "2"))
    checks.append(check("Same bits in the whole last checkpoint", same_bits(unbroken, resumed)))
    rows = history(unbroken)
    checks.append(check(f"Same {len(rows)} rows of metrics", rows == history(resumed)))

    act("4. Go on from the same kill on three ranks instead of one.")
    run_quietly(training(moved, launcher=TORCHRUN))
    same = same_bits(unbroken, moved, "--only", "model", "optimizer")
    checks.append(check("Same bits of weights, buffers and optimizer", same))
    return 0 if all(checks) else 1


if __name__ == "__main__":
    if len(sys.argv) > 1:
        Path(sys.argv[1]).mkdir(parents=True)
        sys.exit(main(Path(sys.argv[1])))
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
