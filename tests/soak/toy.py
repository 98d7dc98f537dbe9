"""A tiny job for the soak's own tests. It meets each fault at a known step, and may have a flaw."""

import argparse
import os
import signal
import time
from pathlib import Path

import torch

import tk_ckpt
import tk_log

parser = argparse.ArgumentParser()
parser.add_argument("--out")
parser.add_argument("--checkpoints")
parser.add_argument("--flaw")
parser.add_argument("--log", type=Path, help="the soak's; the job waits for a fault in it")
parser.add_argument("--faults", type=int, default=0)
args = parser.parse_args()


def count_faults():
    return args.log.read_text().count("soak: Fault")


def meet_a_fault():
    if (before := count_faults()) < args.faults:
        print(" INFO tk" * 100, flush=True)  # Its fault is due after 100 lines.
        while count_faults() == before:
            time.sleep(0.01)


if args.flaw == "hangs":
    signal.pause()
if args.flaw == "fails":
    raise SystemExit(1)
if args.flaw == "leaves a process" and os.fork() == 0:
    os.setsid()
    time.sleep(600)
    os._exit(0)

weights, steps_here = torch.zeros(3, requires_grad=True), 0
with tk_log.Run(args.out, carry_rows=True) as run:
    state = {"weights": weights, "run": run}
    with tk_ckpt.Checkpointer(args.checkpoints, state, every_steps=2) as checkpoints:
        for step in range(checkpoints.restore() + 1, 21):
            steps_here += 1
            weights.data += steps_here if args.flaw == "other bits" else step
            if args.flaw == "other bits for a while":
                weights.data[0] = steps_here * (step < 20)
            run.log(step, {"count": steps_here if args.flaw == "other rows" else step})
            checkpoints.maybe_save(step)
            if steps_here == 3:
                checkpoints.wait()
                meet_a_fault()
