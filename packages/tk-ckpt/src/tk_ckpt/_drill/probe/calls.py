"""Wraps a Checkpointer's methods, to trace each call and to stop where the drill wants to kill."""

import atexit
import contextlib
import functools
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import psutil
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from tk_ckpt._drill.probe import script
from tk_ckpt._drill.probe.digests import Digests, Parts
from tk_ckpt._drill.probe.files import stamps
from tk_ckpt._drill.probe.trace import KILL_ME, VARIABLE, Call, Kill, Plan, Record
from tk_ckpt._storage import resolve

# Work that follows a save and takes this long is killed even if it makes no forward pass.
_LONG_WORK_SECONDS = 2


def attach(checkpointer: Any, state: Mapping[str, Any]) -> None:
    """Route the checkpointer's calls through a probe, if it writes to the drill's folder."""
    attempt = _attempt(os.environ[VARIABLE])
    folder = resolve(checkpointer._directory)
    attempt.write(Record("create", str(folder), _rank()))
    if isinstance(folder, Path) and folder.is_relative_to(attempt.plan.root):
        _Probe(checkpointer, state, str(folder), attempt)


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


class _Attempt:
    """This process's part in one start of the script, which all its Checkpointers share."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.plan = Plan.read(folder)
        self.is_doomed = False  # The checkpoint of the plan's kill has been made.
        os.register_at_fork(after_in_child=_stop_watching)  # A loader's worker records nothing.

    def write(self, record: Record) -> None:
        self._leave_if_orphaned()
        record.append_to(self._folder)

    def await_kill(self, *_: object) -> NoReturn:
        # Only rank 0 asks, so that the kill falls at a known point of the rank that logs.
        if _rank() == 0:
            (self._folder / KILL_ME).touch()
        while True:
            time.sleep(0.5)
            self._leave_if_orphaned()

    def _leave_if_orphaned(self) -> None:
        if not psutil.pid_exists(self.plan.drill_pid):
            print("Stopping, since `tk-ckpt drill` itself has been killed.", file=sys.stderr)
            os._exit(1)


@functools.cache
def _attempt(folder: str) -> _Attempt:
    return _Attempt(Path(folder))


class _Probe:
    def __init__(
        self, checkpointer: Any, state: Mapping[str, Any], folder: str, attempt: _Attempt
    ) -> None:
        self._state, self._folder, self._attempt = state, folder, attempt
        self._save, self._wait = checkpointer.save, checkpointer.wait
        self._restored: int | None = None
        self._passed = 0  # Calls that were like the kill's, but came before it.
        for name in ("restore", "fork"):
            setattr(checkpointer, name, functools.partial(self._load, getattr(checkpointer, name)))
        checkpointer.save = functools.partial(self._saving, "save", checkpointer.save)
        checkpointer.maybe_save = functools.partial(
            self._saving, "maybe_save", checkpointer.maybe_save
        )

    def _load(self, method: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
        step = self._restored = method(*args, **kwargs)
        record = Record("restore", self._folder, _rank(), step, script.place())
        variables = self._write(record)
        if step:
            sys.setprofile(_Watch(record, variables, self._write))
        return step

    def _saving(self, call: Call, method: Any, step: int, metrics: Any = None) -> Any:
        _stop_watching()
        attempt, kill = self._attempt, self._attempt.plan.kill
        if attempt.is_doomed and kill:
            if kill.moment == "during the next write":
                sys.addaudithook(self._stop_before_the_commit)
                self._save(step, metrics)
                self._wait()
            attempt.await_kill()
        record = Record(call, self._folder, _rank(), int(step), script.place())
        if record.rank == 0:
            record.files = stamps(Path(attempt.plan.root))
            with contextlib.suppress(Exception):  # `save` itself says what is wrong with them.
                items = (metrics or {}).items()
                record.metrics = {k: v if isinstance(v, str) else float(v) for k, v in items}
        variables = self._write(record)
        result = method(step) if metrics is None else method(step, metrics)
        if kill and self._is_due(kill, call, step):
            if call == "maybe_save":
                self._save(step)
            self._wait()
            attempt.is_doomed = True
            self._set_trap(kill)
        elif step in attempt.plan.watched:
            sys.setprofile(_Watch(record, variables, self._write))
        return result

    def _write(self, record: Record) -> script.Variables:
        saved = Digests()
        for name, value in self._state.items():
            parts = saved.of(value)
            # tk-log's meters make up for a flush that followed the save only at the next step.
            is_unsettled = (
                type(value).__module__.startswith("tk_log") and record.step == self._restored
            )
            if parts and not is_unsettled:
                record.entries[name] = parts
        variables = script.Variables(self._state, saved)
        record.variables = variables.of_script()
        self._attempt.write(record)
        return variables

    def _is_due(self, kill: Kill, call: Call, step: int) -> bool:
        if kill.folder != self._folder:
            return False
        if (call, step) == (kill.call, kill.step):
            self._passed += 1
        # A restart may skip the planned call, if the last kill came at the same step.
        return self._passed > kill.earlier or step > kill.step

    def _set_trap(self, kill: Kill) -> None:
        await_kill = self._attempt.await_kill
        if kill.moment == "at once":
            await_kill()
        if _rank() == 0:
            atexit.register(await_kill)
            if kill.moment == "at the next forward pass":
                register_module_forward_pre_hook(await_kill)
                timer = threading.Timer(_LONG_WORK_SECONDS, await_kill)
                timer.daemon = True
                timer.start()

    def _stop_before_the_commit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Hold the background write at its first rename, or a small one would outrun the kill."""
        if event == "os.rename" and threading.current_thread() is not threading.main_thread():
            target = Path(os.fsdecode(arguments[1])).resolve()
            if target.is_relative_to(self._folder) and "fingerprints" not in target.name:
                self._attempt.await_kill()


class _Watch:
    """A profile function that follows the script from a call to its next forward pass.

    A hook on modules would be simpler, but `torch.compile` would trace it. Nor would it see the
    iterators that a `for` statement holds, which no variable names.
    """

    def __init__(
        self, after: Record, variables: script.Variables, write: Callable[[Record], object]
    ) -> None:
        self._after, self._variables, self._write = after, variables, write
        self._iterators: dict[str, Parts] = {}

    def __call__(self, frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if event != "call":
            return
        if _begins_a_forward_pass(frame):
            _stop_watching()
            after = self._after
            record = Record("forward", after.folder, after.rank, after.step, after.place)
            record.inputs = Digests().of([frame.f_locals["args"], frame.f_locals["kwargs"]])
            record.iterators = self._iterators
            self._write(record)
        elif (name := f"`{code.co_qualname}` (an iterator)") not in self._iterators:
            is_generator = code.co_flags & inspect.CO_GENERATOR and script.is_script(frame)
            is_next = code.co_name == "__next__" and frame.f_back and script.is_script(frame.f_back)
            if is_generator or is_next:
                self._iterators[name] = self._variables.of_iterator(frame)


def _begins_a_forward_pass(frame: FrameType) -> bool:
    if frame.f_code is nn.Module.__call__.__code__:
        module = frame.f_locals["self"]  # Not an evaluation, nor a transform of the data.
        return bool(module.training) and next(module.parameters(), None) is not None
    is_compiled = frame.f_code.co_qualname.startswith("_TorchDynamoContext.__call__.<locals>")
    return is_compiled and {"args", "kwargs"} <= frame.f_locals.keys()


def _stop_watching() -> None:
    if isinstance(sys.getprofile(), _Watch):
        sys.setprofile(None)
