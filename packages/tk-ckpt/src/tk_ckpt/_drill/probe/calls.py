"""Wraps a Checkpointer's methods, to trace each call and to stop where the drill wants to kill."""

import atexit
import inspect
import json
import os
import sys
import threading
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import psutil
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from tk_ckpt._common.groups import rank_and_size
from tk_ckpt._drill.probe import script
from tk_ckpt._drill.probe.digests import Digests
from tk_ckpt._drill.probe.files import stamps
from tk_ckpt._drill.probe.trace import KILL_ME, VARIABLE, Call, Kill, Plan, Record

# Work that follows a save and takes this long is killed even if it makes no forward pass.
_LONG_WORK_SECONDS = 2


def attach(checkpointer: Any, state: Mapping[str, Any]) -> None:
    """Route the checkpointer's calls through a probe, if it writes to the drill's folder."""
    plan, folder = Plan(*json.loads(os.environ[VARIABLE])), Path(checkpointer._directory).resolve()
    probe = _Probe(checkpointer, state, str(folder), plan)
    probe.write(Record("create", str(folder), _rank()))
    if folder.is_relative_to(plan.root):
        os.register_at_fork(after_in_child=_stop_watching)  # A loader's worker records nothing.
        for name in ("restore", "fork"):
            setattr(checkpointer, name, partial(probe.load, getattr(checkpointer, name)))
        for call in ("save", "maybe_save"):
            setattr(checkpointer, call, partial(probe.save, call, getattr(checkpointer, call)))


def _rank() -> int:
    return rank_and_size()[0]


class _Probe:
    def __init__(self, checkpointer: Any, state: Mapping[str, Any], folder: str, plan: Plan):
        self._state, self._folder, self._plan = state, folder, plan
        self._save, self._wait = checkpointer.save, checkpointer.wait
        self._kill = plan.kill and Kill(*plan.kill)
        self._calls_at_kill = 0  # Calls like the kill's, so far.
        self._is_doomed = False  # The kill's checkpoint has been made.
        self._restored: int | None = None

    def load(self, method: Any, /, *args: Any, **kwargs: Any) -> int:
        step: int = method(*args, **kwargs)
        self._restored = step
        record = Record("restore", self._folder, _rank(), step, script.place())
        variables = self._look(record)
        if step:
            self._watch(record, variables)
        return step

    def save(self, call: Call, method: Any, step: int, metrics: Any = None) -> None:
        _stop_watching()
        if self._is_doomed:
            self._await_kill()
        record = Record(call, self._folder, _rank(), int(step), script.place())
        if record.rank == 0:
            record.files = stamps(Path(self._plan.root))
            record.arguments = Digests().of(metrics) if metrics else {}
        variables = self._look(record)
        method(*([step] if metrics is None else [step, metrics]))
        if (kill := self._kill) and kill.folder == self._folder:
            self._calls_at_kill += (call, step) == (kill.call, kill.step)
            # A restart may skip the planned call, if the last kill came at the same step.
            if self._calls_at_kill > kill.earlier or step > kill.step:
                if call == "maybe_save":
                    self._save(step)
                self._wait()
                self._set_trap(kill)
        elif step in self._plan.watched:
            self._watch(record, variables)

    def write(self, record: Record) -> None:
        self._leave_if_orphaned()
        with Path(self._plan.attempt, f"rank-{record.rank}.jsonl").open("a") as file:
            file.write(json.dumps(vars(record)) + "\n")

    def _look(self, record: Record) -> script.Variables:
        saved = Digests()
        for name, value in self._state.items():
            # tk-log's meters make up for a flush that followed the save only at the next step.
            is_unsettled = record.step == self._restored and "tk_log" in type(value).__module__
            if (parts := saved.of(value)) and not is_unsettled:
                record.entries[name] = parts
        variables = script.Variables(self._state, saved)
        record.variables = variables.of_script()
        self.write(record)
        return variables

    def _watch(self, after: Record, variables: script.Variables) -> None:
        """Follow the script from a call to its next forward pass, and record that.

        A hook on modules would be simpler, but `torch.compile` would trace it. Nor would it see the
        iterators that a `for` statement holds, which no variable names.
        """
        record = Record("forward", after.folder, after.rank, after.step, after.place)

        def _drill_watch(frame: FrameType, event: str, _: object) -> None:
            name = f"`{frame.f_code.co_qualname}` (an iterator)"
            if event == "call" and _begins_a_forward_pass(frame):
                _stop_watching()
                record.arguments = Digests().of([frame.f_locals["args"], frame.f_locals["kwargs"]])
                self._look(record)
            elif event == "call" and name not in record.iterators and _is_iterator(frame):
                record.iterators[name] = variables.of_iterator(frame)

        sys.setprofile(_drill_watch)

    def _set_trap(self, kill: Kill) -> None:
        self._is_doomed = True
        if kill.moment == "at once":
            self._await_kill()
        if _rank() == 0:
            atexit.register(self._await_kill)
            if kill.moment == "at the next forward pass":
                register_module_forward_pre_hook(self._await_kill)
                threading.Timer(_LONG_WORK_SECONDS, self._await_kill).start()

    def _await_kill(self, *_: object) -> NoReturn:
        # Only rank 0 asks, so that the kill falls at a known point of the rank that logs.
        if _rank() == 0:
            Path(self._plan.attempt, KILL_ME).touch()
        while True:
            time.sleep(0.5)
            self._leave_if_orphaned()

    def _leave_if_orphaned(self) -> None:
        if not psutil.pid_exists(self._plan.drill_pid):
            os._exit(1)  # The drill itself has been killed.


def _is_iterator(frame: FrameType) -> bool:
    if frame.f_code.co_name == "__next__":
        return frame.f_back is not None and script.is_script(frame.f_back)
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) and script.is_script(frame)


def _begins_a_forward_pass(frame: FrameType) -> bool:
    if frame.f_code is nn.Module.__call__.__code__:
        module = frame.f_locals["self"]  # Not an evaluation, nor a transform of the data.
        return bool(module.training) and next(module.parameters(), None) is not None
    is_compiled = frame.f_code.co_qualname.startswith("_TorchDynamoContext.__call__.<locals>")
    return is_compiled and {"args", "kwargs"} <= frame.f_locals.keys()


def _stop_watching() -> None:
    if getattr(sys.getprofile(), "__name__", None) == "_drill_watch":
        sys.setprofile(None)
