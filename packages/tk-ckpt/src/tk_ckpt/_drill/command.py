"""The drill's course: an unbroken run, a run that is killed and restarted, and a verdict."""

import argparse
import math
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tk_ckpt._common.text import printable
from tk_ckpt._drill.attempt import Attempt, DrillError, run_attempt
from tk_ckpt._drill.comparison import Reference, Run
from tk_ckpt._drill.kills import EXTRA_KILLS, choose_kills, main_folder
from tk_ckpt._drill.outputs import read_outputs
from tk_ckpt._drill.probe.trace import Kill, Plan, Record, saves
from tk_ckpt._drill.report import Report
from tk_ckpt._drill.variables import restarts

# A restarted attempt counts as hung after this many times the unbroken run, plus these seconds.
_HUNG_FACTOR, _HUNG_SECONDS = 10, 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kills",
        type=int,
        default=3,
        metavar="N",
        help=f"kill it N times (default: 3), up to {EXTRA_KILLS} more times where that tries "
        "something new, and at least once after each place that saves",
    )
    parser.add_argument(
        "--ignore",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="do not compare this entry, key, column or file; * matches any text",
    )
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
            verdict = _judge(_Starter(arguments.script, scratch), arguments.kills, arguments.ignore)
            print(*map(printable, verdict.split("\n")), sep="\n")
            code = 0 if verdict.startswith("PASSED") else 1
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


class _Starter:
    """Starts the command, again and again."""

    def __init__(self, command: list[str], scratch: Path) -> None:
        self._scratch = scratch
        # Every run gets the same path, since a config in `state` may well hold it.
        self.root = scratch / "run"
        self.root.mkdir()
        self._command = [word.replace("{dir}", str(self.root)) for word in command]
        self._started = 0
        self._limit = math.inf

    def start(self, announcement: str, kill: Kill | None, watched: Iterable[int] = ()) -> Attempt:
        print(announcement, flush=True)
        self._started += 1
        folder = self._scratch / f"attempt-{self._started}"
        plan = Plan(str(self.root), os.getpid(), kill, list(watched))
        attempt = run_attempt(self._command, folder, plan, self._limit)
        if self._started == 1:
            self._limit = _HUNG_FACTOR * attempt.seconds + _HUNG_SECONDS
        return attempt

    def result(self, attempts: list[list[Record]]) -> Run:
        return Run(attempts, read_outputs(self.root, Run(attempts).trace))

    def unbroken(self, announcement: str, watched: Iterable[int] = ()) -> Run:
        attempt = self.start(announcement, None, watched)
        if attempt.failure:
            raise DrillError(attempt.failure)
        return self.result([attempt.trace])

    def set_aside(self, name: str) -> None:
        self.root.rename(self._scratch / name)
        self.root.mkdir()


def _judge(starter: _Starter, count: int, ignored: list[str]) -> str:
    reference = Reference(starter.unbroken("Running unbroken."))
    if not saves(trace := reference.run.trace):
        why = _why_no_checkpoint(trace, starter.root)
        raise DrillError(f"No checkpoint was made, so nothing can be resumed. {why}")
    kills = choose_kills(trace, starter.root, count)
    starter.set_aside("unbroken")
    report = Report(reference, ignored)
    killed = _run_killed(starter, reference, report, kills)
    after_kills = report.counted(reference.compare(killed))

    rerun, after_rerun, crash = killed, [], None
    if all(difference.may_vary for difference in after_kills):
        attempt = starter.start("Running the finished job once more.", None)
        rerun, crash = starter.result([*killed.attempts, attempt.trace]), attempt.failure
        after_rerun = report.counted(reference.compare(rerun))
    starter.set_aside("killed")

    # The first attempt is an unbroken run too, until its kill.
    early = [difference for difference in after_kills if difference.attempt == 0]
    if not all(difference.may_vary for difference in early):
        return report.not_repeatable(killed, [d for d in early if not d.may_vary])
    if after_kills or after_rerun:
        watched = {restart.saved.step for restart in restarts(rerun)}
        second = starter.unbroken("Running unbroken again, to see what never repeats.", watched)
        starter.set_aside("unbroken-again")
        if unlike := report.learn_noise(second, killed):
            return report.not_repeatable(second, unlike)
        if early := report.counted(early):
            return report.not_repeatable(killed, early)
    if left := report.counted(after_kills):
        return report.failed("the run is not the same after a kill.", killed, left, 1)
    if (left := report.counted(after_rerun)) or crash:
        how = f"fails. {crash}" if crash else "changes it."
        headline = f"running the finished job once more {how}"
        return report.failed(headline, rerun, left, len(killed.attempts))
    return report.passed(killed)


def _run_killed(starter: _Starter, reference: Reference, report: Report, plan: list[Kill]) -> Run:
    attempts: list[list[Record]] = []
    folder, is_resumable = main_folder(reference.run.trace), False
    while True:
        kill = plan.pop(0) if plan else None
        course = "to the end"
        if kill:
            course = (
                f"to a checkpoint at step {kill.step} ({kill.place}), and killing it {kill.moment}"
            )
        attempt = starter.start(f"{'Restarting' if attempts else 'Running again'} {course}.", kill)
        resumed = any(record.call == "restore" and record.step for record in attempt.trace)
        # A script that starts afresh also fails, when it saves below its newest step.
        if is_resumable and not resumed and (saves(attempt.trace) or not attempt.failure):
            raise DrillError(
                "Nothing was resumed: the restarted script began again from step 0. Call "
                "`step = checkpoints.restore()` before the loop, and give the Checkpointer "
                "the same folder in every attempt."
            )
        if attempt.failure:
            raise DrillError(attempt.failure)
        if kill and not attempt.killed and not attempts:
            raise DrillError(
                "Nothing was resumed: the second run ended without reaching the checkpoint at "
                f"step {kill.step} in {kill.folder}. Give the Checkpointer the same folder, and "
                "the run the same length, every time."
            )
        attempts.append(attempt.trace)
        if not kill or not attempt.killed:
            return starter.result(attempts)
        is_resumable |= kill.folder == folder and kill.step > 0
        if not all(d.may_vary for d in report.counted(reference.compare_traces([attempt.trace]))):
            plan = []  # It has failed already, and more kills would only blur the evidence.


def _why_no_checkpoint(trace: list[Record], root: Path) -> str:
    if not trace:
        return "The script never creates a tk_ckpt.Checkpointer."
    if not any(Path(record.folder).is_relative_to(root) for record in trace):
        return f"Its Checkpointer uses {trace[0].folder}; make it use a folder below {{dir}}."
    return "Call `checkpoints.maybe_save(step)` after every step."
