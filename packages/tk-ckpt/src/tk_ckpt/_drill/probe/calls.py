"""Wraps a Checkpointer's methods, to trace each call and to stop where the drill wants to kill."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook

from tk_ckpt._drill.probe import script
from tk_ckpt._drill.probe.files import stamps
from tk_ckpt._drill.probe.listener import Listener
from tk_ckpt._drill.probe.survey import survey
from tk_ckpt._drill.probe.trace import KILL_ME, VARIABLE, Call, Kill, Plan, Record
from tk_ckpt._storage import resolve

# Work that follows a save and takes this long is killed even if it makes no forward pass.
_LONG_WORK_SECONDS = 2


def attach(checkpointer: Any, state: Mapping[str, Any]) -> None:
    """Route the checkpointer's calls through a probe, if it writes to the drill's folder."""
    attempt = _attempt(os.environ[VARIABLE])
    folder = resolve(checkpointer._directory)
    best = checkpointer._retention.best
    sources = script.sources(script.frames())
    attempt.write(Record("create", str(folder), _rank(), best=best and [*best], sources=sources))
    if isinstance(folder, Path) and folder.is_relative_to(attempt.plan.root):
        _Probe(checkpointer, state, str(folder), attempt)


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


class _Attempt:
    """This process's part in one start of the script, which all its Checkpointers share."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._listener = Listener()
        self.plan = Plan.read(folder)
        self.is_doomed = False  # The checkpoint of the plan's kill has been made.

    def write(self, record: Record) -> None:
        self._leave_if_orphaned()
        record.warnings = self._listener.take()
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
        self._is_busy = False  # One of the Checkpointer's methods may call another.
        for name in ("restore", "fork", "save", "maybe_save"):
            setattr(checkpointer, name, self._wrap(name, getattr(checkpointer, name)))

    def _wrap(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._is_busy:
                return method(*args, **kwargs)
            self._is_busy = True
            try:
                if name in ("restore", "fork"):
                    step = self._restored = method(*args, **kwargs)
                    self._record("restore", step)
                    return step
                call: Call = "save" if name == "save" else "maybe_save"
                return self._saving(call, lambda: method(*args, **kwargs), *args, **kwargs)
            finally:
                self._is_busy = False

        return wrapper

    def _saving(self, call: Call, go_on: Callable[[], Any], step: int, metrics: Any = None) -> Any:
        attempt, kill = self._attempt, self._attempt.plan.kill
        self._record(call, step, None if attempt.is_doomed else metrics)  # Those are never saved.
        if attempt.is_doomed and kill:
            if kill.moment == "during the next write":
                sys.addaudithook(self._stop_before_the_commit)
                self._save(step, metrics)
                self._wait()
            attempt.await_kill()
        result = go_on()
        if kill and self._is_due(kill, call, step):
            if call == "maybe_save":
                self._save(step)
            self._wait()
            attempt.is_doomed = True
            self._set_trap(kill)
        return result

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
            if target.is_relative_to(self._folder):
                self._attempt.await_kill()

    def _record(self, call: Call, step: int, metrics: Any = None) -> None:
        stack = script.frames()
        record = Record(call, self._folder, _rank(), int(step), script.place(stack))
        survey(record, self._state, script.variables(stack), self._restored)
        if record.rank == 0:
            record.files = stamps(Path(self._attempt.plan.root))
            with contextlib.suppress(Exception):  # `save` itself says what is wrong with them.
                record.metrics = {
                    key: value if isinstance(value, str) else repr(float(value))
                    for key, value in (metrics or {}).items()
                }
        self._attempt.write(record)
