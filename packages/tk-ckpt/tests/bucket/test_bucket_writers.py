"""Jobs that are killed, or frozen and replaced, at each of their requests."""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from bucket_support import (
    MIB,
    get,
    keys,
    leftovers,
    pattern,
    put,
    restored_step,
    s3,
    save_steps,
    shrink,
    split,
    steps,
    unfinished_uploads,
)
from ckpt_support import messages, until
from cli_support import run

from ranks import CONTEXT
from tk_ckpt import Checkpointer, read_checkpoint

SIZE = 5 * MIB + 400  # Two parts.


def _job(url, environment, numbers):
    """Go on from the newest checkpoint. Each that it saves says who wrote it."""
    os.environ.clear()
    os.environ.update(environment)
    shrink()
    state = {"x": None}
    try:
        with Checkpointer(url, state, keep=1) as checkpoints:
            first = checkpoints.restore()
            for step in (step for step in numbers if step >= first):
                state["x"] = pattern(step, SIZE)
                checkpoints.save(step, {"by": "older"})
    except RuntimeError as error:
        os._exit(3 if "A newer job" in str(error) else 4)
    os._exit(0)


@contextlib.contextmanager
def _stopped_at(proxy, url, count, how, after, numbers):
    """Run a job, and signal it at its request number `count`: before it arrives, or just after."""
    job = CONTEXT.Process(target=_job, args=(url, dict(os.environ), numbers))
    counter, stopped, release = itertools.count(), threading.Event(), threading.Event()
    start = len(proxy.requests)

    def fault(request):
        if next(counter) != count:
            return None
        os.kill(job.pid, how)
        stopped.set()
        if how == signal.SIGKILL:
            return None if after else "reset"
        return None if after or release.wait(120) else "reset"

    proxy.fault = fault
    job.start()
    try:
        until(lambda: stopped.is_set() or not job.is_alive(), 120)
        job.requests = proxy.requests[start:]
        yield job, release
    finally:
        release.set()
        job.kill()
        job.join(60)


def _cases(proxy, url, numbers, prepare, sample):
    """Count a whole job's requests, and choose among them. Writes of the head are always chosen."""
    prepare(url)
    with _stopped_at(proxy, url, -1, None, False, numbers) as (job, _):
        assert job.exitcode == 0
    cases = list(itertools.product(range(len(job.requests)), (False, True)))
    if os.environ.get("TK_FULL_SWEEP"):
        return cases
    heads = [n for n, r in enumerate(job.requests) if r.method == "PUT" and "head.json" in r.path]
    parts = [n for n, r in enumerate(job.requests) if "partNumber" in r.query]
    chosen = [(heads[0], False), (heads[1], sample % 2 == 0), (parts[0], True)]
    return chosen + random.Random(sample).sample(cases, sample)


@pytest.mark.sweep
@pytest.mark.parametrize("earlier", [0, 1], ids=["first save", "later saves"])
def test_a_kill_at_any_request_leaves_a_whole_checkpoint_and_blocks_nobody(proxy, url, earlier):
    numbers = [1, 2] if earlier else [1]  # Step 1 is then saved again.

    def prepare(place):
        if earlier:
            save_steps(place, 1, size=SIZE)

    for count, after in _cases(proxy, f"{url}/whole", numbers, prepare, 2 + earlier):
        prepare(place := f"{url}/{count}-{after}")
        with _stopped_at(proxy, place, count, signal.SIGKILL, after, numbers):
            pass
        with messages() as told:
            assert restored_step(place, size=SIZE) in (earlier, earlier + 1), (count, after)
            save_steps(place, 7, keep=1)
        assert (told, steps(place), restored_step(place)) == ([], [7], 7), (count, after)
        # A request that was on its way at the kill may land after that job has tidied up.
        save_steps(place, 8, keep=1)
        assert (leftovers(place), unfinished_uploads(proxy)) == ([], []), (count, after)
        proxy.requests.clear()


@pytest.mark.sweep
def test_a_job_that_is_frozen_at_any_request_cannot_harm_the_one_that_replaces_it(proxy, url):
    def prepare(place):
        save_steps(place, 1, size=SIZE)

    for count, after in _cases(proxy, f"{url}/whole", [2, 3], prepare, 3):
        prepare(place := f"{url}/{count}-{after}")
        with _stopped_at(proxy, place, count, signal.SIGSTOP, after, [2, 3]) as (older, release):
            with messages() as told, Checkpointer(place, state := {"x": None}, keep=2) as newer:
                step = newer.restore()
                for again in (step, step + 1):
                    state["x"] = pattern(again, 400)
                    newer.save(again, {"by": "newer"})
                newer.wait()
                release.set()
                with contextlib.suppress(ProcessLookupError):  # It made fewer requests this time.
                    os.kill(older.pid, signal.SIGCONT)
                older.join(120)
                # At its very first request it cannot tell that the other job began later.
                if count == 0 and not after:
                    assert run("verify", place)[0] == 0
                    continue
                assert older.exitcode in ((0, 3) if step == 3 else (3,)), (count, after)
                assert steps(place) == [step, step + 1], (count, after)
                for number in (step, step + 1):
                    assert restored_step(place, number) == number
                assert read_checkpoint(place).metrics == {"by": "newer"}
                newer.save(9)
            assert told == [], (count, after)
        save_steps(place, 10)
        assert (leftovers(place), unfinished_uploads(proxy)) == ([], []), (count, after)
        proxy.requests.clear()


def test_the_newer_job_wins_although_the_older_saves_while_it_starts(url):
    with Checkpointer(url, {"x": "older"}) as older, Checkpointer(url, state := {"x": ""}) as newer:
        older.save(1)
        older.wait()
        assert newer.restore() == 1
        older.save(5)
        older.wait()
        state["x"] = "newer"
        newer.save(2)
        newer.wait()
        older.save(6)
        for call in (older.wait, lambda: older.save(7)):
            with pytest.raises(RuntimeError, match=r"A newer job.* has taken over s3://"):
                call()
    assert (steps(url), steps(f"{url}/superseded-1"), leftovers(url)) == ([1, 2], [5], [])


def test_a_job_whose_prefix_was_emptied_spares_the_uploads_of_the_next_run(url):
    save_steps(url, 1)
    with Checkpointer(url, {"x": pattern(2, 400)}) as older:
        older.restore()
        older.save(2)
        older.wait()
        for key in keys(url):
            s3().delete_object(**split(f"{url}/{key}"))
        save_steps(url, 1)
        put(under_way := f"{url}/save-000001-000002-0123abcd/step-000000002/a", b"data")
        older.save(3)
        with pytest.raises(RuntimeError, match="taken over"):
            older.wait()
    assert (get(under_way), restored_step(url)) == (b"data", 1)


def test_reading_displaces_no_writer_but_a_rollback_does(url):
    with Checkpointer(url, {"x": pattern(1, 400)}) as job:
        job.save(1)
        job.wait()
        assert (restored_step(url), run("verify", url)[0], run("rollback", url, 7)[0]) == (1, 0, 2)
        job.save(2)
        job.wait()
        assert run("rollback", url, 1)[0] == 0
        job.save(3)
        with pytest.raises(RuntimeError, match="rollback"):
            job.wait()
    assert steps(url) == [1]


def test_of_jobs_that_start_together_the_newest_is_left(url):
    jobs = [Checkpointer(url, {"x": number}) for number in range(4)]
    barrier = multiprocessing.Barrier(len(jobs))

    def attempt(job):
        try:
            for _ in range(2):
                barrier.wait(120)
                with contextlib.suppress(RuntimeError):
                    job.save(1)
                    job.wait()
            job.save(2)
            job.wait()
        except RuntimeError:
            return False
        return True

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(jobs)) as pool:
        assert list(pool.map(attempt, map(stack.enter_context, jobs))) == [False] * 3 + [True]
    assert (read_checkpoint(url)["x"], run("verify", url)[0]) == (3, 0)
