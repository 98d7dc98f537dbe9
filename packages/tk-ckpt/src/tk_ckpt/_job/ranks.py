"""How the ranks agree. They use gloo groups of their own, and never touch those of training.

A vote is an all-reduce that the training thread does not wait for until its next call. A meeting
is a round trip to rank 0, which gathers a report from each rank and answers it. Both go along a
tree, so a rank's sockets are few and the hops grow with the logarithm of the ranks.
"""

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from tk_ckpt._base.threads import Task
from tk_ckpt._base.waiting import InterruptDeadline
from tk_ckpt._common.waiting import POLL
from tk_ckpt._job import messages
from tk_ckpt._job.messages import Message
from tk_ckpt._job.rendezvous import Rendezvous
from tk_ckpt._job.tree import Group, Tree

Result = TypeVar("Result")

_GRACE_SECONDS = 3
_CALLS = ("maybe_save", "save", "restore", "fork", "__exit__")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class Vote(NamedTuple):
    """The greatest of what the ranks have voted."""

    signal: int = 0
    flag: bool = False


class _AllReduce:
    """gloo's all-reduce, waited for like a `Task`. It needs no Python thread to pass a vote on."""

    def __init__(self, group: Group, ballot: torch.Tensor) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._work = group.gloo.allreduce([ballot], options)

    def wait(self, seconds: float = POLL) -> bool:
        if seconds:
            with contextlib.suppress(RuntimeError):  # It has failed, or is still under way.
                self._work.wait(timedelta(seconds=seconds))
        return bool(self._work.is_completed())

    def result(self) -> None:
        self._work.wait()


class Ranks:
    """All ranks make one, and then make the same calls. With one rank, nothing is sent."""

    def __init__(self, timeout: float, interrupt: InterruptDeadline) -> None:
        self.size = world_size()
        self.rank = dist.get_rank() if self.size > 1 else 0
        self.timeout, self._interrupt = timeout, interrupt
        # There are two trees, as the training thread votes while the writer is in a meeting.
        self._votes: Any = None
        self._meetings: Any = None
        self._pending: tuple[_AllReduce | Task[None], torch.Tensor, str] | None = None
        self._exchange: Task[Any] | None = None
        self._team: Group | None = None
        self._vote_count = self._meeting_count = 0
        self._call = "Checkpointer()"  # For messages.

    def connect(self) -> None:
        if self.size == 1:
            return
        self._rendezvous = Rendezvous(self.rank, self.size, self.timeout)

        def connect() -> list[Tree]:
            stores = map(self._rendezvous.store, ("votes", "meetings"))
            return [Tree(store, self.rank, self.size) for store in stores]

        wait = self._rendezvous.wait("connect", "to connect over gloo (see GLOO_SOCKET_IFNAME)")
        self._votes, self._meetings = Task(connect, "connect").start().result(wait)

    def vote(self, call: str, step: int, signal: int = 0, flag: bool = False) -> None:
        """Cast a vote without waiting. It names the call, to expose ranks that are out of step."""
        index = _CALLS.index(call)
        ballot = torch.tensor([signal, flag, index, -index, step, -step], device="cpu")
        self._vote_count += 1
        work: _AllReduce | Task[None]
        if self._votes.is_flat:
            work = _AllReduce(self._votes.groups[0], ballot)
        else:
            work = Task(functools.partial(self._votes.maximum, ballot), "vote").start()
        self._pending = work, ballot, _describe(call, step)

    def tally(self) -> Vote:
        """Wait for the outcome of the last vote, if it has not been taken yet."""
        if self._pending is None:
            return Vote()
        work, ballot, place = self._pending
        try:
            if not work.wait(0):
                check = self._rendezvous.wait(f"vote {self._vote_count}", f"to reach {place}")
                while not work.wait():
                    check()
            work.result()
        except (RuntimeError, TimeoutError) as error:
            self._pending = None
            self._votes.hang_up()  # Others may be waiting for this rank to pass a vote on.
            raise self._rendezvous.lost(None) from error
        self._pending = None
        signal, flag, call, other_call, step, other_step = ballot.tolist()
        if (call, step) != (-other_call, -other_step):
            steps = f"with step {step} and others with {-other_step}"
            raise RuntimeError(
                "All ranks must make the same Checkpointer calls with the same steps, but some "
                f"called {_CALLS[call]} "
                + (f"{steps}." if call == -other_call else f"and others {_CALLS[-other_call]}.")
            )
        return Vote(signal, bool(flag))

    def begin(self, call: str, step: int, signal: int, flag: bool = False) -> Vote:
        """Wait until all ranks are in this call. Return any rank's signal, and any rank's flag."""
        if self.size == 1:
            return Vote(signal, flag)
        self._call = _describe(call, step)
        self.vote(call, step, max(signal, self.tally().signal), flag)
        return self.tally()

    def meet(
        self,
        work: Callable[[], Any] = lambda: None,
        decide: Callable[[list[Any]], list[Any]] = lambda reports: reports,
    ) -> Any:
        """Run `work` on each rank and `decide` on rank 0, and return this rank's answer.

        `decide` turns the list of the ranks' results into a list of answers, all of them JSON.
        Either may be `Sections`. Equal results reach `decide` as one object.
        If anything raises or a rank is gone, every rank raises.
        """
        if self.size == 1:
            return decide([work()])[0]
        self._meeting_count += 1
        failure: Exception | None = None
        try:
            try:
                [report] = messages.write([work()])
            except Exception as error:
                failure, report = error, messages.write_error(error, self.rank)
            if self.rank == 0:
                return self._lead(report, decide)
            return messages.read([self._on_thread("meeting", lambda: self._ask(report))])[0]
        except (KeyboardInterrupt, SystemExit):
            if self._meetings is not None:  # The others would wait for this rank's messages.
                self._meetings.hang_up()
            raise
        except Exception as error:
            cause = failure or error  # This rank's own error has the traceback.
            raise cause from cause.__cause__
        finally:
            if self._team is not None:  # Not sooner: gloo drops undelivered data with a group.
                self._team.release()
            self._team = None

    def among(self, members: list[int], exchange: Callable[[Group], None]) -> None:
        """As part of a meeting's `work`: connect some ranks, and let them exchange tensors."""

        def run() -> None:
            store = self._rendezvous.store(f"group {self._meeting_count}")
            try:
                self._team = Group(store, members, self.rank)
                exchange(self._team)
            except RuntimeError as error:
                raise self._rendezvous.lost(None) from error

        try:
            self._on_thread("team", run)
        except BaseException:
            if self._team is not None and self._exchange is not None:
                self._team.hang_up()  # The other members would wait for this one.
                self._exchange.wait(_GRACE_SECONDS)
            raise

    def close(self) -> None:
        """Leave. A rank that waits for this one, now or later, gets an error and does not hang."""
        if self._votes is None:
            return
        # When all ranks are leaving, let the slowest reach the same point first.
        deadline = monotonic() + _GRACE_SECONDS
        while self._pending and not self._pending[0].wait() and monotonic() < deadline:
            pass
        groups = self._votes.groups + self._meetings.groups
        for group in groups:
            group.hang_up()
        # A thread that leaves gloo as Python exits would abort it.
        for task in (self._exchange, self._pending and self._pending[0]):
            if isinstance(task, Task):
                task.wait(_GRACE_SECONDS)
        for group in groups:
            group.release()
        self._pending = self._votes = self._meetings = None

    def _on_thread(self, point: str, exchange: Callable[[], Result]) -> Result:
        """Send and receive on a helper thread, since nothing can interrupt gloo's own waits."""
        doing = f"to finish its part of {self._call}"
        wait = self._rendezvous.wait(f"{point} {self._meeting_count}", doing, root=0)

        def check() -> None:
            self._interrupt.check()
            wait()

        self._exchange = task = Task(exchange, "exchange")
        try:
            return task.start().result(check)
        except (TimeoutError, InterruptedError):
            self._meetings.hang_up()
            raise

    def _lead(self, report: Message, decide: Callable[[list[Any]], list[Any]]) -> Any:
        """On rank 0: gather all reports, and send each rank its answer or the first error."""
        reports = self._on_thread("meeting", lambda: self._gather(report))
        try:
            answers = decide(messages.read(reports))
            replies = [{}, *messages.write(answers[1:])]
        except Exception as error:
            first = messages.first_error(reports) or messages.write_error(error, 0)
            self._on_thread("answer", lambda: self._scatter([first] * self.size))
            raise
        self._on_thread("answer", lambda: self._scatter(replies))
        return answers[0]

    def _ask(self, report: Message) -> Message:
        """Pass this subtree's reports up and its answers down, and return this rank's."""
        tree, reports = self._meetings, self._gather(report)
        try:
            tree.up.send(tree.parent, messages.bundle(reports))
            replies = messages.unbundle(tree.up.receive(tree.parent))
        except RuntimeError:  # The ranks below must not take this one for the cause.
            replies = self._lost(tree.parent) * len(reports)
        with contextlib.suppress(RuntimeError):
            tree.up.send(tree.parent, "received")
        self._scatter(replies)
        return replies[0]

    def _gather(self, report: Message) -> list[Message]:
        """Return the reports of this rank's subtree, in the order of the ranks."""
        tree, reports = self._meetings, [report]
        for branch in tree.branches:
            try:
                reports += messages.unbundle(tree.down.receive(branch[0]))
            except RuntimeError:
                reports += self._lost(branch[0]) * len(branch)
        return reports

    def _lost(self, rank: int) -> list[Message]:
        return [messages.write_error(self._rendezvous.lost(rank), None)]

    def _scatter(self, replies: list[Message]) -> None:
        """Given the answers for this rank's subtree, send each child those for its own."""
        tree = self._meetings
        for branch in tree.branches:
            theirs = replies[branch.start - self.rank : branch.stop - self.rank]
            with contextlib.suppress(RuntimeError):
                tree.down.send(branch[0], messages.bundle(theirs))
        # gloo drops undelivered data when a process ends, so wait for each child's receipt.
        for branch in tree.branches:
            with contextlib.suppress(RuntimeError):
                tree.down.receive(branch[0])


def _describe(call: str, step: int) -> str:
    if call == "__exit__":
        return "the end of the Checkpointer's `with` block"
    return f"{call}()" if step < 0 else f"{call}() at step {step}"
