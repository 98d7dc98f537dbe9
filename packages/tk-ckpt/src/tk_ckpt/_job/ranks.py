"""How the ranks agree, on gloo groups of their own, so that they never touch the training's."""

import builtins
import contextlib
import json
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tk_ckpt._base.tensors import memory

# A dead process is noticed at once. This only ends the wait for a frozen one or a lost node.
_TIMEOUT = timedelta(hours=1)
_GRACE_SECONDS = 3
_CALLS = ("maybe_save", "save", "restore", "__exit__")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class Tally(NamedTuple):
    """The greatest of the ranks' votes."""

    signal: int = 0
    due: bool = False


class Ranks:
    """All ranks make one, and then make the same calls. With one rank, nothing is sent."""

    def __init__(self) -> None:
        self.size = world_size()
        self.rank = dist.get_rank() if self.size > 1 else 0
        self._pending: tuple[Any, torch.Tensor] | None = None
        if self.size > 1:
            # The training thread votes while the writer's thread is in a meeting.
            self._votes: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)
            self._meetings: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def vote(self, call: str, step: int, signal: int = 0, due: bool = False) -> None:
        """Cast a vote without waiting. It names the call, to expose ranks that are out of step."""
        index = _CALLS.index(call)
        ballot = torch.tensor([signal, due, index, -index, step, -step], device="cpu")
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._pending = self._votes.allreduce([ballot], options), ballot

    def tally(self) -> Tally:
        """Wait for the outcome of the last vote, if it has not been taken yet."""
        if self._pending is None:
            return Tally()
        (work, ballot), self._pending = self._pending, None
        try:
            work.wait()
        except RuntimeError as error:
            self._hang_up(self._votes)  # Others may be waiting for this rank to pass a vote on.
            raise ConnectionError("Another rank has died or left its Checkpointer.") from error
        signal, due, call, other_call, step, other_step = ballot.tolist()
        if (call, step) != (-other_call, -other_step):
            raise RuntimeError(
                "All ranks must make the same Checkpointer calls with the same steps, but some "
                + (
                    f"called {_CALLS[call]} and others {_CALLS[-other_call]}."
                    if call != -other_call
                    else f"called {_CALLS[call]} with step {step} and others with {-other_step}."
                )
            )
        return Tally(signal, bool(due))

    def begin(self, call: str, step: int, signal: int) -> int:
        """Wait until all ranks are in this call. Return a signal that any of them has caught."""
        if self.size == 1:
            return signal
        self.vote(call, step, max(signal, self.tally().signal))
        return self.tally().signal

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
        failure: Exception | None = None
        try:
            report = {"value": work()}
        except Exception as error:
            failure, report = error, _pack(error, self.rank)
        if self.rank:
            try:
                self._send(0, json.dumps(report))
                reply = json.loads(self._receive(0))
            except RuntimeError as error:
                raise failure or _lost(0) from error
            with contextlib.suppress(RuntimeError):
                self._send(0, "0")
            if failure:
                raise failure
            return _unpack(reply)

        reports = [report, *map(self._report_of, range(1, self.size))]
        try:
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

    def close(self) -> None:
        """Leave. A rank that waits for this one, now or later, gets an error and does not hang."""
        if self.size == 1:
            return
        # When all ranks are leaving, let the slowest reach the same point first.
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._pending and not self._pending[0].is_completed() and time.monotonic() < deadline:
            time.sleep(0.002)
        for group in (self._votes, self._meetings):
            self._hang_up(group)
            with contextlib.suppress(ValueError, RuntimeError, AssertionError):
                dist.destroy_process_group(group)  # Gone already if the default group is.
        self._pending = self._votes = self._meetings = None

    def _hang_up(self, group: Any) -> None:
        # gloo has no abort, but it closes all of a group's connections when a wait times out.
        for peer in range(self.size):
            if peer != self.rank:
                with contextlib.suppress(RuntimeError):
                    never_sent = group.recv([torch.empty(1, device="cpu")], peer, 1)
                    never_sent.wait(timedelta(milliseconds=1))

    def _report_of(self, peer: int) -> Any:
        try:
            return json.loads(self._receive(peer))
        except RuntimeError:
            return _pack(_lost(peer), None)

    def _reply(self, texts: list[str]) -> None:
        for peer, text in enumerate(texts, 1):
            with contextlib.suppress(RuntimeError):
                self._send(peer, text)
        # gloo drops undelivered data when a process ends, so wait for each rank's receipt.
        for peer in range(1, self.size):
            with contextlib.suppress(RuntimeError):
                self._receive(peer)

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


def _lost(rank: int) -> ConnectionError:
    return ConnectionError(f"Rank {rank} has died or left its Checkpointer.")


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
