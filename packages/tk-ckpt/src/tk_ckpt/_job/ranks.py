"""How the ranks agree. They use gloo groups of their own, and never touch those of training.

A vote is an all-reduce that the training thread does not wait for until its next call. A meeting
is a round trip to rank 0, which gathers a report from each rank and answers it.
"""

import builtins
import contextlib
import json
import time
from collections.abc import Callable
from datetime import timedelta
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from tk_ckpt._base.tensors import memory
from tk_ckpt._base.threads import Task
from tk_ckpt._base.waiting import POLL, Hurry
from tk_ckpt._job.roll_call import RollCall

Result = TypeVar("Result")

_GLOO_TIMEOUT = timedelta(days=20)  # Our own waits end first, and can name the ranks.
_GRACE_SECONDS = 3
_CALLS = ("maybe_save", "save", "restore", "fork", "__exit__")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class Tally(NamedTuple):
    """The greatest of the ranks' votes."""

    signal: int = 0
    flag: bool = False


class Ranks:
    """All ranks make one, and then make the same calls. With one rank, nothing is sent."""

    def __init__(self, timeout: float, hurry: Hurry) -> None:
        self.size = world_size()
        self.rank = dist.get_rank() if self.size > 1 else 0
        self._timeout, self._hurry = timeout, hurry
        # There are two groups, as the training thread votes while the writer is in a meeting.
        self._votes: Any = None
        self._meetings: Any = None
        self._pending: tuple[Any, torch.Tensor, str] | None = None
        self._exchange: Task[Any] | None = None
        self._vote_count = self._meeting_count = 0
        self._occasion = ""

    def connect(self) -> None:
        if self.size == 1:
            return
        self._roll = RollCall(self.rank, self.size, self._timeout)
        # Or `new_group` would wait in silence for a rank that has not come.
        self._roll.gather("to make its Checkpointer")

        def connect() -> list[Any]:
            return [dist.new_group(backend="gloo", timeout=_GLOO_TIMEOUT) for _ in range(2)]

        wait = self._roll.wait("connect", "to connect over gloo (see GLOO_SOCKET_IFNAME)")
        self._votes, self._meetings = Task(connect, "connect").start().result(wait)

    def vote(self, call: str, step: int, signal: int = 0, flag: bool = False) -> None:
        """Cast a vote without waiting. It names the call, to expose ranks that are out of step."""
        index = _CALLS.index(call)
        ballot = torch.tensor([signal, flag, index, -index, step, -step], device="cpu")
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._vote_count += 1
        self._pending = self._votes.allreduce([ballot], options), ballot, _describe(call, step)

    def tally(self) -> Tally:
        """Wait for the outcome of the last vote, if it has not been taken yet."""
        if self._pending is None:
            return Tally()
        work, ballot, occasion = self._pending
        try:
            if not work.is_completed():
                check = self._roll.wait(f"vote {self._vote_count}", f"to reach {occasion}")
                while not _ends_soon(work):
                    check()
            work.wait()
        except (RuntimeError, TimeoutError) as error:
            self._pending = None
            self._hang_up(self._votes)  # Others may be waiting for this rank to pass a vote on.
            if isinstance(error, TimeoutError):
                raise
            raise self._lost(None) from error
        self._pending = None
        signal, flag, call, other_call, step, other_step = ballot.tolist()
        if (call, step) != (-other_call, -other_step):
            raise RuntimeError(
                "All ranks must make the same Checkpointer calls with the same steps, but some "
                + (
                    f"called {_CALLS[call]} and others {_CALLS[-other_call]}."
                    if call != -other_call
                    else f"called {_CALLS[call]} with step {step} and others with {-other_step}."
                )
            )
        return Tally(signal, bool(flag))

    def begin(self, call: str, step: int, signal: int, flag: bool = False) -> Tally:
        """Wait until all ranks are in this call. Return any rank's signal, and any rank's flag."""
        if self.size == 1:
            return Tally(signal, flag)
        self._occasion = _describe(call, step)
        self.vote(call, step, max(signal, self.tally().signal), flag)
        return self.tally()

    def meet(
        self,
        work: Callable[[], Any] = lambda: None,
        decide: Callable[[list[Any]], list[Any]] = lambda reports: reports,
        failed: Callable[[], None] = lambda: None,
    ) -> Any:
        """Run `work` on each rank and `decide` on rank 0, and return this rank's answer.

        `decide` turns the list of the ranks' results into a list of answers, all of them JSON.
        If anything raises or a rank is gone, rank 0 calls `failed` and then every rank raises.
        """
        try:
            return self._meet(work, decide, failed)
        except (KeyboardInterrupt, SystemExit):
            self._hang_up(self._meetings)  # This rank has lost its place in the conversation.
            raise

    def close(self) -> None:
        """Leave. A rank that waits for this one, now or later, gets an error and does not hang."""
        if self._votes is None:
            return
        # When all ranks are leaving, let the slowest reach the same point first.
        deadline = monotonic() + _GRACE_SECONDS
        while self._pending and not self._pending[0].is_completed() and monotonic() < deadline:
            time.sleep(0.002)
        for group in (self._votes, self._meetings):
            self._hang_up(group)
        if self._exchange is not None:  # A thread that leaves gloo as Python exits would abort it.
            self._exchange.wait(_GRACE_SECONDS)
        for group in (self._votes, self._meetings):
            with contextlib.suppress(ValueError, RuntimeError, AssertionError):
                dist.destroy_process_group(group)  # Gone already if the default group is.
        self._pending = self._votes = self._meetings = None

    def _meet(
        self,
        work: Callable[[], Any],
        decide: Callable[[list[Any]], list[Any]],
        failed: Callable[[], None],
    ) -> Any:
        self._meeting_count += 1
        failure: Exception | None = None
        try:
            report = {"value": work()}
        except Exception as error:
            failure, report = error, _pack(error, self.rank)
        if self.rank:
            try:
                reply = self._patiently(lambda: self._ask(report))
            except (ConnectionError, TimeoutError, InterruptedError) as error:
                raise failure or error from error.__cause__
            if failure:
                raise failure
            return _unpack(reply)

        reports = [report]
        try:
            reports += self._patiently(lambda: list(map(self._report_of, range(1, self.size))), [])
            if failure:
                raise failure
            answers = decide([_unpack(report) for report in reports])
        except Exception as error:
            with contextlib.suppress(OSError):
                failed()
            first = next((report for report in reports if "error" in report), _pack(error, 0))
            self._reply([json.dumps(first)] * (self.size - 1))
            raise
        distinct = {id(answer): answer for answer in answers[1:]}
        texts = {key: json.dumps({"value": answer}) for key, answer in distinct.items()}
        self._reply([texts[id(answer)] for answer in answers[1:]])
        return answers[0]

    def _patiently(self, exchange: Callable[[], Result], alone: Any = None) -> Result:
        """Send and receive on a helper thread, since nothing can interrupt gloo's own waits."""
        if self.size == 1:
            return alone  # type: ignore[no-any-return]
        point = f"meeting {self._meeting_count}"
        wait = self._roll.wait(point, f"to finish its part of {self._occasion}", chair=0)

        def check() -> None:
            self._hurry.check()
            wait()

        task = Task(exchange, "exchange")
        self._exchange = task
        try:
            return task.start().result(check)
        except (TimeoutError, InterruptedError):
            self._hang_up(self._meetings)
            raise

    def _lost(self, rank: int | None) -> OSError:
        """Explain a closed connection. The other side may only have tired of waiting."""
        if reason := self._roll.reason_for_giving_up():
            return TimeoutError(reason)
        who = "Another rank" if rank is None else f"Rank {rank}"
        return ConnectionError(f"{who} has died or left its Checkpointer. Its log says why.")

    def _hang_up(self, group: Any) -> None:
        # gloo has no abort, but it closes all of a group's connections when a wait times out.
        for peer in range(self.size):
            if peer != self.rank and group is not None:
                with contextlib.suppress(RuntimeError):
                    never_sent = group.recv([torch.empty(1, device="cpu")], peer, 1)
                    never_sent.wait(timedelta(milliseconds=1))

    def _ask(self, report: Any) -> Any:
        try:
            self._send(0, json.dumps(report))
            reply = json.loads(self._receive(0))
        except RuntimeError as error:
            raise self._lost(0) from error
        with contextlib.suppress(RuntimeError):
            self._send(0, "0")
        return reply

    def _report_of(self, peer: int) -> Any:
        try:
            return json.loads(self._receive(peer))
        except RuntimeError:
            return _pack(self._lost(peer), None)

    def _reply(self, texts: list[str]) -> None:
        def reply() -> None:
            for peer, text in enumerate(texts, 1):
                with contextlib.suppress(RuntimeError):
                    self._send(peer, text)
            # gloo drops undelivered data when a process ends, so wait for each rank's receipt.
            for peer in range(1, self.size):
                with contextlib.suppress(RuntimeError):
                    self._receive(peer)

        self._patiently(reply)

    def _send(self, peer: int, text: str) -> None:
        data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        self._meetings.send([torch.tensor([len(data)], device="cpu")], peer, 0).wait()
        self._meetings.send([data], peer, 0).wait()

    def _receive(self, peer: int) -> bytes:
        size = torch.empty(1, dtype=torch.int64, device="cpu")
        self._meetings.recv([size], peer, 0).wait()
        data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self._meetings.recv([data], peer, 0).wait()
        return bytes(memory(data))


def _describe(call: str, step: int) -> str:
    if call == "__exit__":
        return "the end of the Checkpointer's `with` block"
    return f"{call}()" if step < 0 else f"{call}() at step {step}"


def _ends_soon(work: Any) -> bool:
    with contextlib.suppress(RuntimeError):  # It has failed, or is still under way.
        work.wait(timedelta(seconds=POLL))
    return bool(work.is_completed())


def _pack(error: Exception, rank: int | None) -> dict[str, Any]:
    """Describe an exception by its nearest built-in type, as nothing is pickled."""
    kinds = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    kind = next(kind for kind in kinds if not issubclass(kind, UnicodeError | ExceptionGroup))
    code = error.errno if isinstance(error, OSError) else None
    text = str(error).removeprefix(f"[Errno {code}] ")
    text += "" if rank is None else f" (on rank {rank})"
    return {"error": kind.__name__, "arguments": [text] if code is None else [code, text]}


def _unpack(message: dict[str, Any]) -> Any:
    if "error" in message:
        raise getattr(builtins, message["error"])(*message["arguments"])
    return message["value"]
