import itertools
import random
import sys
import threading

import numpy as np
import pytest
import torch
from data_helpers import Noisy, draws, eventually, seed_globals, worker_pids

from tk_data import Loader, prefetch


def no_thread_is_left():
    return all(thread.name != "tk-prefetch" for thread in threading.enumerate())


def make(workers=0):
    return Loader(Noisy(10), 2, shuffle=True, seed=0, num_workers=workers, collate_fn=list)


def test_any_item_passes_as_it_is():
    items = [
        None,
        "text",
        StopIteration(),
        ValueError("not raised"),
        np.ones(2),
        (),
        [torch.ones(1)],
    ]
    assert all(a is b for a, b in zip(prefetch(items), items, strict=True))


def test_items_move_to_the_device():
    [item] = prefetch([{"x": np.ones(2), "name": "a"}], device="meta")
    assert (item["x"].device.type, item["name"]) == ("meta", "a")
    assert next(iter(Loader([np.ones(2)], 1, device="meta", num_workers=1))).is_meta


@pytest.mark.parametrize("depth", [1, 3])
def test_it_reads_ahead_by_its_depth_and_stops_when_dropped(depth):
    read, closed = [], threading.Event()

    def source():
        try:
            for number in itertools.count():
                read.append(number)
                yield number
        finally:
            closed.set()

    items = prefetch(source(), depth)
    assert next(items) == 0
    eventually(lambda: len(read) > depth)
    del items
    assert closed.wait(60)
    eventually(no_thread_is_left)
    assert len(read) == depth + 1


def test_an_exception_comes_after_the_items_before_it():
    def source():
        yield from (0, 1)
        raise ValueError("third")

    items = prefetch(source())
    assert [next(items), next(items)] == [0, 1]
    with pytest.raises(ValueError, match="third"):
        next(items)
    eventually(no_thread_is_left)


def test_system_exit_and_a_source_that_is_not_iterable_reach_the_caller():
    with pytest.raises(SystemExit):
        list(prefetch(sys.exit() for _ in "x"))
    with pytest.raises(TypeError, match="not iterable"):
        list(prefetch(5))


def test_the_source_runs_in_the_caller_s_grad_mode():
    with torch.no_grad():
        assert list(prefetch(torch.is_grad_enabled() for _ in "x")) == [False]


def two_epochs(loader):
    yield "start"
    for epoch in loader.epochs(2):
        for batch in loader:
            yield epoch, batch
        yield "evaluate"


def pairs_of_batches(loader):
    batches = loader.steps(8)
    return zip(batches, batches, strict=True)


SOURCES = {
    "loader": lambda loader: loader,
    "iterator": iter,
    "steps": lambda loader: loader.steps(10),
    "epochs": two_epochs,
    "pairs": pairs_of_batches,
    "asks for the step": lambda loader: ((loader.step, batch) for batch in loader),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", SOURCES)
def test_a_loader_s_position_is_what_it_would_be_without_prefetch(name, workers):
    def trace(loader, wrap):
        events = []
        for item in wrap(SOURCES[name](loader)):
            threading.Event().wait(0.01)  # Gives the thread its chance to run ahead.
            events.append((item, loader.state_dict()))
        return events, loader.state_dict()

    expected = trace(make(), iter)
    assert trace(make(workers), lambda source: prefetch(source, 4)) == expected
    assert trace(make(workers), lambda source: prefetch(prefetch(source))) == expected


def read_ahead(loader):
    """Take one batch, and wait until the thread has two more."""
    read = []
    batches = prefetch(read.append(batch) or batch for batch in loader.steps(10))
    next(batches)
    eventually(lambda: len(read) == 3)
    return batches


def test_batches_that_were_read_ahead_and_dropped_come_again():
    loader = make(2)
    read_ahead(loader).close()
    eventually(lambda: no_thread_is_left() and not worker_pids())
    assert list(loader) == list(make())[1:]


def test_a_restore_never_lets_stale_batches_through():
    loader = make(1)
    state = loader.state_dict()
    batches = read_ahead(loader)
    loader.load_state_dict(state)
    with pytest.raises(RuntimeError, match="restored after prefetch"):
        next(batches)
    assert list(prefetch(loader)) == list(make())


class Counter:
    """An iterable with a position of its own, as torchdata's loader is."""

    def __init__(self):
        self.count = 0

    def __iter__(self):
        while self.count < 6:
            self.count += 1
            yield self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def through_a_closure(counter):
    def items():
        yield 0
        yield from counter

    return items()


STATEFUL = {
    "itself": lambda counter: counter,
    "iterator": iter,
    "generator": lambda counter: (-item for item in counter),
    "builtins": lambda counter: enumerate(map(str, itertools.chain([0], counter))),
    "closure": through_a_closure,
    "nested": prefetch,
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_stateful_iterable_is_never_ahead_of_the_caller(name):
    def trace(wrap):
        counter, events = Counter(), []
        for item in wrap(STATEFUL[name](counter)):
            threading.Event().wait(0.01)  # Gives the thread its chance to run ahead.
            events.append((item, counter.state_dict()))
        return events

    assert trace(prefetch) == trace(iter)
    counter = Counter()
    assert list(itertools.islice(prefetch(counter), 2)) + list(counter) == [1, 2, 3, 4, 5, 6]


def test_a_source_that_draws_does_not_race_with_the_caller():
    def trace(wrap):
        seed_globals(0)
        source = wrap(random.random() for _ in range(6))
        return [(item, threading.Event().wait(0.01), draws()) for item in source]

    assert trace(prefetch) == trace(iter)


def test_a_stock_loader_that_draws_only_to_shuffle_is_read_ahead():
    read = []
    stock = torch.utils.data.DataLoader(range(9), shuffle=True, collate_fn=read.append)
    batches = prefetch(stock, 3)
    next(batches), next(batches)
    eventually(lambda: len(read) == 5)
