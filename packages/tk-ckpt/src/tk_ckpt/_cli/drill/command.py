"""The drill's course: an unbroken run, a run that is killed and restarted, and a verdict."""

import argparse
import math
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tk_ckpt._cli.drill.attempt import Attempt, DrillError, run_attempt
from tk_ckpt._cli.drill.diagnosis import Reference, explain
from tk_ckpt._probe.trace import Plan, Record, saves

_GOLDEN = (math.sqrt(5) - 1) / 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kills", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument(
        "script",
        nargs="+",
        metavar="COMMAND",
        help="after --, a short training run that writes its checkpoints below {dir}",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.kills < 1:
        return _give_up(f"--kills must be at least 1, not {arguments.kills}.")
    if not any("{dir}" in word for word in arguments.script):
        return _give_up(
            "The command has no {dir}, which stands for a fresh run folder. For example:\n"
            "  tk-ckpt drill -- python train.py --out {dir}"
        )
    for number in (signal.SIGTERM, signal.SIGHUP):  # Unwind, so that the script is killed too.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    scratch = Path(tempfile.mkdtemp(prefix="tk-drill-")).resolve()
    keep = False
    try:
        try:
            code = _Drill(arguments.script, scratch).judge(arguments.kills)
        except DrillError as error:
            code = _give_up(str(error))
        if keep := code != 0:
            print(f"The runs and their output are kept in {scratch}")
        return code
    finally:
        if not keep:
            shutil.rmtree(scratch, ignore_errors=True)


def _give_up(message: str) -> int:
    print(f"tk-ckpt drill: {message}", file=sys.stderr)
    return 2


class _Drill:
    def __init__(self, command: list[str], scratch: Path) -> None:
        self._scratch = scratch
        # Every run gets the same path, since a config in `state` may well hold it.
        self._root = scratch / "run"
        self._root.mkdir()
        self._command = [word.replace("{dir}", str(self._root)) for word in command]
        self._started = 0
        self._limit = math.inf

    def judge(self, kills: int) -> int:
        first = self._run_unbroken("unbroken")
        self._limit = 10 * first.seconds + 120
        reference = Reference(first.trace)
        attempts = self._run_broken(self._plan_kills(first.trace, kills))
        trace = [record for attempt in attempts for record in attempt]
        if not reference.ending(trace):
            names = ", ".join(dict.fromkeys(name for record in trace for name in record.entries))
            print(f"PASSED: the killed run ends with the same bits of {names}.")
            return 0
        if reference.parting(attempts[:1]):
            print(explain(reference, attempts, repeatable=False))
        elif reference.ending(second := self._run_unbroken("unbroken-again").trace):
            print(explain(reference, [second], repeatable=False))
        else:
            reference.acquit(second)
            print(explain(reference, attempts, repeatable=True))
        return 1

    def _start(self, plan: Plan | None = None) -> Attempt:
        self._started += 1
        folder = self._scratch / f"attempt-{self._started}"
        return run_attempt(self._command, folder, plan or Plan(str(self._root)), self._limit)

    def _set_aside(self, name: str) -> None:
        self._root.rename(self._scratch / name)
        self._root.mkdir()

    def _run_unbroken(self, name: str) -> Attempt:
        print("Running unbroken.", flush=True)
        attempt = self._start()
        if attempt.failure:
            raise DrillError(attempt.failure)
        self._set_aside(name)
        return attempt

    def _run_broken(self, plans: list[Plan]) -> list[list[Record]]:
        traces: list[list[Record]] = []
        for plan in [*plans, None]:
            course = "to the end"
            if plan:
                moment = "during the next write" if plan.during_write else "one step later"
                course = f"to a checkpoint at step {plan.step}, and killing it {moment}"
            print(f"{'Restarting' if traces else 'Running again'} {course}.", flush=True)
            attempt = self._start(plan)
            resumed = any(record.call == "restore" and record.step for record in attempt.trace)
            # A script that starts afresh also fails, when it saves below its newest step.
            if traces and not resumed and (saves(attempt.trace) or not attempt.failure):
                raise DrillError(
                    "Nothing was resumed: the restarted script began again from step 0. Call "
                    "`step = checkpoints.restore()` before the loop, and give the Checkpointer "
                    "the same folder in every attempt."
                )
            if attempt.failure:
                raise DrillError(attempt.failure)
            traces.append(attempt.trace)
            if not attempt.killed:
                break
        if len(traces) == 1:
            raise DrillError(
                "Nothing was resumed: the second run ended without reaching the checkpoint at "
                f"step {plans[0].step} in {plans[0].folder}. Give the Checkpointer the same "
                "folder, and the run the same length, every time."
            )
        self._set_aside("killed")
        return traces

    def _plan_kills(self, trace: list[Record], kills: int) -> list[Plan]:
        points = saves(trace)
        if not points:
            raise DrillError(
                f"No checkpoint was made, so nothing can be resumed. {self._why(trace)}"
            )
        folder = Counter(record.folder for record in points).most_common(1)[0][0]
        steps = sorted({r.step for r in points if r.folder == folder and r.step > 0})[:-1]
        if not steps:
            raise DrillError(
                "No checkpoint can be made before the last step, so nothing can be resumed. "
                "Call `checkpoints.maybe_save(step)` after every step."
            )
        # Evenly spaced kills could all fall on the ends of epochs.
        chosen = []
        for number in range(1, min(kills, len(steps)) + 1):
            chosen.append(steps.pop(int(len(steps) * (-number * _GOLDEN % 1))))
        return [
            Plan(str(self._root), folder, step, during_write=number % 2 == 1)
            for number, step in enumerate(sorted(chosen))
        ]

    def _why(self, trace: list[Record]) -> str:
        if not trace:
            return "The script never creates a tk_ckpt.Checkpointer."
        if not any(Path(record.folder).is_relative_to(self._root) for record in trace):
            return f"Its Checkpointer uses {trace[0].folder}; make it use a folder below {{dir}}."
        return "Call `checkpoints.maybe_save(step)` after every step."
