"""One run of a script from start to end, through many attempts, against an unbroken one."""

import contextlib
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from attempts import Patience, attempt
from faults import Site

import tk_all as tk
from tk_ckpt._cli import main as tk_ckpt

# What the Checkpointer's restart check says.
CHECKED, ALARM = "the same bits as before it", "differs from the same step before the restart"


@dataclass(frozen=True)
class Script:
    path: Path
    options: Callable  # From the place of the data to the script's options.
    lasting: Callable  # Picks the checkpoints that stay however often the job is preempted.


@dataclass
class Case:
    script: Script
    ranks: int
    data: str  # A folder or a URL.
    folder: Path  # All of the job's local files.
    site: Site
    log: Path
    url: str | None = None  # For checkpoints outside the run's folder, as in a bucket.
    environment: dict = field(default_factory=dict)
    patience: Patience = field(default_factory=Patience)
    attempts: list = field(default_factory=list)

    @property
    def checkpoints(self):
        return self.url or str(self.folder / "run/checkpoints")

    def run(self, faults=(), loses_its_disk=lambda: False):
        """Start the same command until it succeeds. Return an attempt's verdict, if one has any."""
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={self.ranks}"]
        words = [sys.executable, *(torchrun if self.ranks > 1 else []), self.script.path]
        words += ["--out", self.folder / "run", "--checkpoints", self.checkpoints]
        words = [str(word) for word in (*words, *self.script.options(self.data))]
        environment = {**self.environment, "XDG_CACHE_HOME": str(self.folder / "cache")}
        while True:
            last = attempt(
                words, environment, self.ranks, faults, self.site, self.log, self.patience
            )
            self.attempts.append(last)
            if last.verdict or last.exit_code == 0:
                return last.verdict
            faults = faults[len(last.struck) :]
            if loses_its_disk() and self.folder.exists():
                shutil.rmtree(self.folder)
                with self.log.open("a") as log:
                    print("soak: the local files are gone", file=log)

    def compare(self, unbroken):
        """Return "differed", and log how, unless the rows and the lasting checkpoints are equal.

        If they are, a restart that has said otherwise gave a false alarm.
        """
        with self.log.open("a") as log, contextlib.redirect_stdout(log):
            ours, theirs = self._results(), unbroken._results()
            same = ours[:2] == theirs[:2]
            if not same:
                print(f"soak: the rows and checkpoints are {ours[:2]}\nand should be {theirs[:2]}")
            pairs = zip(ours[2], theirs[2], strict=True)
            same = same and not any(tk_ckpt(["diff", *pair]) for pair in pairs)
        if not same:
            return "differed"
        return "gave a false alarm" if self.said(ALARM) else None

    def said(self, text):
        return self.log.read_text(errors="replace").count(text)

    def _results(self):
        rows = [{**row, "time": None} for row in tk.read_metrics(self.folder / "run")]
        every = tk.list_checkpoints(self.checkpoints)
        kept = [*self.script.lasting(every), *every[-1:]]
        return rows, [(each.step, each.metrics) for each in kept], [str(each.path) for each in kept]
