"""The drill's course: an unbroken run, a run that is killed and restarted, and a verdict."""

import argparse
import math
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tk_ckpt._drill.attempt import Attempt, DrillError, run_attempt
from tk_ckpt._drill.clocks import could_be_a_time, is_named_as_a_time
from tk_ckpt._drill.comparison import Difference, Reference, Run
from tk_ckpt._drill.diagnosis import Diagnosis
from tk_ckpt._drill.kills import EXTRA_KILLS, choose_kills, main_folder
from tk_ckpt._drill.outputs import read_outputs
from tk_ckpt._drill.probe.trace import Kill, Plan, Record, saves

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
            verdict = _Drill(_Starter(arguments.script, scratch)).judge(arguments.kills)
            print(verdict)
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

    def start(self, announcement: str, kill: Kill | None = None) -> Attempt:
        print(announcement, flush=True)
        self._started += 1
        folder = self._scratch / f"attempt-{self._started}"
        plan = Plan(str(self.root), os.getpid(), kill)
        attempt = run_attempt(self._command, folder, plan, self._limit)
        if self._started == 1:
            self._limit = _HUNG_FACTOR * attempt.seconds + _HUNG_SECONDS
        return attempt

    def result(self, attempts: list[list[Record]]) -> Run:
        return Run(attempts, read_outputs(self.root, Run(attempts).trace))

    def unbroken(self, announcement: str) -> Run:
        attempt = self.start(announcement)
        if attempt.failure:
            raise DrillError(attempt.failure)
        return self.result([attempt.trace])

    def set_aside(self, name: str) -> None:
        self.root.rename(self._scratch / name)
        self.root.mkdir()


class _Drill:
    """Makes the unbroken run, against which `judge` holds the others."""

    def __init__(self, starter: _Starter) -> None:
        self._starter = starter
        self._reference = Reference(starter.unbroken("Running unbroken."))
        self._diagnosis = Diagnosis(self._reference)
        self._times: list[Difference] = []  # Those that were excused.

    def judge(self, count: int) -> str:
        starter, reference, diagnosis = self._starter, self._reference, self._diagnosis
        if not saves(reference.run.trace):
            raise DrillError(f"No checkpoint was made, so nothing can be resumed. {self._why()}")
        kills = choose_kills(reference.run.trace, starter.root, count)
        starter.set_aside("unbroken")
        killed, kills = self._run_killed(kills)
        after_kills = self._without_times(reference.compare(killed))

        repeated, after_repeat, crash = killed, [], None
        if all(map(could_be_a_time, after_kills)):
            attempt = starter.start("Running the finished job once more.")
            repeated, crash = starter.result([*killed.attempts, attempt.trace]), attempt.failure
            after_repeat = self._without_times(reference.compare(repeated))
        starter.set_aside("killed")

        early = [d for d in after_kills if d.attempt == 0 and not could_be_a_time(d)]
        if early:
            return diagnosis.not_repeatable(killed, after_kills)
        if after_kills or after_repeat:
            second = starter.unbroken("Running unbroken again, to see what never repeats.")
            starter.set_aside("unbroken-again")
            noise = self._without_times(reference.compare(second))
            if not self._are_times(noise, second):
                return diagnosis.not_repeatable(second, noise)
            self._times += noise
            diagnosis.acquit(second.trace, self._without_times(after_kills + after_repeat))
        if left := self._without_times(after_kills):
            return diagnosis.not_resumable(killed, kills, left)
        if crash:
            return (
                f"FAILED: running the finished job once more fails. {crash}\nLikely cause:\n"
                "  - The loop makes no step in a finished job. The code around it must not need "
                "the loop's variables, nor a folder that is still empty."
            )
        if left := self._without_times(after_repeat):
            return diagnosis.not_finished(repeated, left)
        return self._passed(killed)

    def _without_times(self, differences: list[Difference]) -> list[Difference]:
        self._times += filter(is_named_as_a_time, differences)
        times = {time.identity for time in self._times}
        return [d for d in differences if d.identity not in times]

    def _are_times(self, noise: list[Difference], second: Run) -> bool:
        """Tell whether a clock is the only explanation for what differs with no kill."""
        sources = self._diagnosis.sources
        return not noise or (
            all(map(could_be_a_time, noise))
            and all(d.kind in ("state", "value") or d.subject == "the files" for d in noise)
            and sources.reads_a_clock
            and not sources.unseeded
            and not self._diagnosis.unseeded(second.trace)
        )

    def _run_killed(self, planned: list[Kill]) -> tuple[Run, list[Kill]]:
        """Return the run, and those of the kills that it met."""
        attempts: list[list[Record]] = []
        kills: list[Kill] = []
        folder = main_folder(self._reference.run.trace)
        while True:
            kill = planned.pop(0) if planned else None
            course = "to the end"
            if kill:
                course = (
                    f"to a checkpoint at step {kill.step} ({kill.place}), "
                    f"and killing it {kill.moment}"
                )
            verb = "Restarting" if attempts else "Running again"
            attempt = self._starter.start(f"{verb} {course}.", kill)
            is_resumable = any(past.folder == folder and past.step for past in kills)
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
            attempts.append(attempt.trace)
            if not kill or not attempt.killed:
                break
            kills.append(kill)
            if not all(map(could_be_a_time, self._reference.compare_traces([attempt.trace]))):
                planned = []  # It has failed already, and more kills would only blur the cause.
        if kill and not kills:
            raise DrillError(
                "Nothing was resumed: the second run ended without reaching the checkpoint at "
                f"step {kill.step} in {kill.folder}. Give the Checkpointer the same folder, and "
                "the run the same length, every time."
            )
        return self._starter.result(attempts), kills

    def _passed(self, killed: Run) -> str:
        entries = dict.fromkeys(name for record in killed.trace for name in record.entries)
        outputs = [name for name, columns in killed.outputs.items() if columns]
        lines = [f"PASSED: the killed run ends with the same bits of {', '.join(entries)}."]
        if outputs:
            lines.append(f"Also the same: {', '.join(outputs[:8])}{', ...' * (len(outputs) > 8)}.")
        lines.append("Running the finished job once more changes nothing.")
        if times := dict.fromkeys(time.key for time in self._times):
            lines.append(f"Taken for times, and not compared: {', '.join(times)}.")
        lines += [
            f"Note: {name} is not restored. That changed nothing in this short run, but can in a "
            "long one. Add it to `state`."
            for name in dict.fromkeys(self._diagnosis.unrestored_steering(killed))
        ]
        return "\n".join(lines)

    def _why(self) -> str:
        trace = self._reference.run.trace
        if not trace:
            return "The script never creates a tk_ckpt.Checkpointer."
        if not any(Path(record.folder).is_relative_to(self._starter.root) for record in trace):
            return f"Its Checkpointer uses {trace[0].folder}; make it use a folder below {{dir}}."
        return "Call `checkpoints.maybe_save(step)` after every step."
