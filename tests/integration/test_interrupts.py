"""Ctrl-C at any instant ends a job with KeyboardInterrupt, no orphan and a folder that resumes."""

import atexit
import contextlib
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import tk_all as tk
from ranks import run_alone

FULL = os.environ.get("TK_FULL_SWEEP") == "1"
PATIENCE = 60  # Seconds for a job that takes less than one.
PACKAGES = tuple(
    str(Path(module.__file__).parent) + os.sep
    for name, module in list(sys.modules.items())
    if name.startswith("tk_") and "." not in name
)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.randn(3) + index


def train(out, steps_begun):
    """Two epochs of two steps, through all six packages."""
    tk.init()
    tk.seed_everything(0, deterministic=True, per_rank=True)
    loader = tk.Loader(Noisy(), 4, micro_batch_size=2, shuffle=True, seed=0, num_workers=2)
    model = tk.parallelize(nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.2)))
    optimizer = tk.build_optimizer(model, {"name": "AdamW", "lr": 0.1})
    schedule = {"policy": "CosineAnnealingWarm", "epochs": 2, "warmup_epochs": 1}
    scheduler = tk.build_lr_scheduler(optimizer, schedule, len(loader))
    ema, meters = tk.EMA(model, 0.5), tk.Meters()
    with tk.Run(out, {"lr": 0.1}) as run:
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
        state |= {"ema": ema, "rng": tk.RandomState(), "meters": meters, "run": run}
        with tk.Checkpointer(out / "checkpoints", state, every_steps=1, keep=2) as checkpoints:
            step = checkpoints.restore()
            for _ in loader.epochs(2):
                for batch in tk.progress(loader, meters):
                    steps_begun.append(step := step + 1)
                    optimizer.zero_grad()
                    for index, micro_batch in tk.accumulate(model, batch):
                        with tk.seeded(0, step, index):
                            loss = model(micro_batch).square().mean()
                        loss.backward()
                        meters.update(loss=loss)
                    tk.clip_grads(model, 1.0)
                    optimizer.step()
                    scheduler.step()
                    ema.update()
                    run.log(step, meters.flush())
                    checkpoints.maybe_save(step)
            checkpoints.save(step)


class Job:
    """`train` in a child process that ends as Python does. It may trace the packages' lines."""

    def __init__(self, out, trace=None):
        self.out, self._report = out, out.with_suffix(".json")
        self.steps_begun, self.facts = [], {}
        self._report.unlink(missing_ok=True)
        ready, tell_ready = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._run(trace, tell_ready)
            finally:
                os._exit(0)
        os.close(tell_ready)
        os.read(ready, 1)
        os.close(ready)

    def _run(self, trace, tell_ready):
        os.setsid()
        log = os.open(self.out.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1), os.dup2(log, 2)
        sys.unraisablehook = self._note_swallowed
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            try:
                os.write(tell_ready, b"x")
                sys.settrace(trace and trace(self))
                train(self.out, self.steps_begun)
            finally:
                sys.settrace(None)
                signal.signal(signal.SIGINT, signal.SIG_IGN)
            self.facts["end"] = "finished"
        except KeyboardInterrupt:
            self.facts["end"] = "interrupted"
            sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
        except BaseException:
            self.facts["end"] = traceback.format_exc()
        threading._shutdown()
        atexit._run_exitfuncs()
        self._report.write_text(json.dumps({**self.facts, "steps": len(self.steps_begun)}))

    def _note_swallowed(self, details):
        if details.exc_type is KeyboardInterrupt:
            self.facts["swallowed"] = "".join(traceback.format_tb(details.exc_traceback))

    def end(self):
        """Wait for the job and all that it started, and return what it reported."""
        try:
            if not _soon(lambda: os.waitpid(self.pid, os.WNOHANG)[0]):
                os.kill(self.pid, signal.SIGURG)  # Shows the stacks, if a Checkpointer was made.
                time.sleep(0.5)
                return {"end": "hung\n" + self.out.with_suffix(".log").read_text()[-3000:]}
            if not _soon(lambda: not self._survivors()):
                return {"end": "left an orphan"}
            if not self._report.exists():
                return {"end": "crashed\n" + self.out.with_suffix(".log").read_text()[-3000:]}
            return json.loads(self._report.read_text())
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def _survivors(self):
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError, psutil.Error):
                if os.getsid(pid) == self.pid and psutil.Process(pid).status() != "zombie":
                    return True
        return False


def _soon(condition):
    deadline = time.monotonic() + PATIENCE
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return holds


def _tracing(on_line, files=PACKAGES):
    """Return what makes a job call `on_line(job, file, line)` on its main thread."""

    def make(job):
        pid = os.getpid()

        def line(frame, event, _):
            if os.getpid() != pid:
                sys.settrace(None)
            elif event == "line":
                on_line(job, frame.f_code.co_filename, frame.f_lineno)
            return line

        return lambda frame, *_: line if frame.f_code.co_filename.startswith(files) else None

    return make


def _interrupting(file, line, visit):
    visits = Counter()

    def on_line(job, *place):
        visits[place] += 1
        if place == (file, line) and visits[place] == visit:
            job.facts["steps at the signal"] = len(job.steps_begun)
            os.killpg(0, signal.SIGINT)  # As a terminal sends it: to the workers too.

    return _tracing(on_line, file)


class Judge:
    def __init__(self, root):
        # What torch imports on first use would otherwise be imported by every job.
        torch.optim.AdamW([nn.Parameter(torch.ones(1))]).step()
        torch.use_deterministic_algorithms(False)
        start = time.monotonic()
        assert Job(root / "unbroken").end()["end"] == "finished"
        self.seconds = time.monotonic() - start
        self._expected, self._resumed = self._result(root / "unbroken"), set()

    def fault(self, job, facts):
        """Return what is wrong with how a job has ended, or with the folder that it left."""
        if facts["end"] != "interrupted":
            return f"{facts['end']} {facts.get('swallowed', '')}"
        if facts["steps"] > facts.get("steps at the signal", facts["steps"]):
            return "went on to another step"
        files = [path for path in job.out.rglob("*") if path.name not in ("train.log", ".lock")]
        rows = [path.read_text().count("\n") for path in files if path.name == "metrics.jsonl"]
        shape = (*sorted(str(path.relative_to(job.out)) for path in files), *rows)
        if shape not in self._resumed:  # Most lines leave the same files as their neighbours.
            if (end := Job(job.out).end()["end"]) != "finished":
                return f"the next start {end}"
            if self._result(job.out) != self._expected:
                return "the next start ended with other bits or rows"
            self._resumed.add(shape)
        return None

    def _result(self, out):
        last = out / "checkpoints" / "step-000000004"
        entries = json.loads((last / "manifest.json").read_bytes())["entries"]
        [data] = [path.read_bytes() for path in last.glob("*.safetensors")]
        return data, entries, [{**row, "time": 0} for row in tk.read_metrics(out)]


def _sweep(root, only):
    def count(job, file, line):
        visits = job.facts.setdefault("visits", Counter())
        visits[f"{file}:{line}"] += 1

    judge = Judge(root)
    # A resumed job runs the lines of a restore, too.
    (root / "begun").mkdir()
    Job(root / "begun" / "run", _tracing(_stop_at_step_2)).end()
    cases = []
    for start in (None, root / "begun" / "run"):
        visits = Job(_copy(start, root / "counted"), _tracing(count)).end()["visits"]
        known = {place for _, place, _ in cases}
        new = {place: n for place, n in visits.items() if place not in known and only in place}
        cases += [(start, place, n) for place, n in sorted(new.items())]
    draw, faults, struck = random.Random(0), {}, 0
    for start, place, visits in cases if FULL else draw.sample(cases, 30):
        file, _, line = place.rpartition(":")
        visit = draw.randint(1, visits)
        job = Job(_copy(start, root / "run"), _interrupting(file, int(line), visit))
        facts = job.end()
        if facts["end"] == "finished" and "steps at the signal" not in facts:
            continue  # How often a wait goes round depends on the machine.
        struck += 1
        if fault := judge.fault(job, facts):
            faults[f"{place}, visit {visit}"] = fault
            print(f"{place}, visit {visit}: {fault}", flush=True)
    return len(cases), struck, faults


def _stop_at_step_2(job, file, line):
    if len(job.steps_begun) == 2:
        raise KeyError("stop")


def _copy(source, target):
    shutil.rmtree(target, ignore_errors=True)
    return target if source is None else shutil.copytree(source, target)


@pytest.mark.sweep
def test_ctrl_c_at_any_line_of_the_packages(tmp_path):
    only = os.environ.get("TK_SWEEP_FILES", "")  # Part of a path, to look into a fault.
    lines, struck, faults = run_alone(_sweep, tmp_path, only, timeout=7000 if FULL else 280)
    assert not faults, "\n".join(f"{place}: {fault}" for place, fault in faults.items())
    assert only or lines > 1000
    assert struck > 0.7 * (lines if FULL else 30)


def _at_random_instants(root):
    judge, draw, faults, struck = Judge(root), random.Random(0), [], 0
    for _ in range(300 if FULL else 12):
        job = Job(_copy(None, root / "run"))
        time.sleep(judge.seconds * draw.random())
        os.killpg(job.pid, signal.SIGINT)
        facts = job.end()
        # Python drops an exception that is raised in a finalizer. Those of torch and of the
        # standard library are not ours to mend, but a fork's hooks are.
        swallowed = facts.get("swallowed", "")
        ours = any(word in swallowed for word in (*PACKAGES, "Lock", "fork"))
        if facts["end"] == "finished" and not ours:
            judge.seconds *= 0.8  # It came too late.
            continue
        struck += 1
        faults += filter(None, [judge.fault(job, facts)])
    return struck, faults


@pytest.mark.sweep
def test_a_real_ctrl_c_at_random_instants(tmp_path):
    struck, faults = run_alone(_at_random_instants, tmp_path, timeout=7000 if FULL else 280)
    assert not faults, "\n".join(faults)
    assert struck >= 4
