import gc
import itertools
import os
import pickle
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from data_helpers import eventually, seed_globals, worker_pids
from streams import Resumable, plain
from torch.utils.data import ChainDataset

from ranks import run_alone
from tk_data import Loader, Stream, prefetch


def loader_of(make, size=4, lanes=2, **options):
    return Loader(Stream(make, lanes=lanes), size, **{"collate_fn": list, **options})


def state_after(loader, steps):
    list(loader.steps(steps))
    return loader.state_dict()


def resumes_exactly(make, stops, total, **options):
    whole = list(loader_of(make, **options).steps(total))
    for stop in stops:
        resumed = loader_of(make, **options)
        resumed.load_state_dict(state_after(loader_of(make, **options), stop))
        assert list(resumed.steps(total)) == whole[stop:]
    return whole


def test_each_lane_fills_its_part_and_begins_its_next_epoch_alone():
    batches = list(loader_of(plain, 7, 3).steps(12))
    for lane, (start, stop) in enumerate([(0, 2), (2, 4), (4, 7)]):
        found = [sample[:3] for batch in batches for sample in batch[start:stop]]
        assert found == [(lane, *divmod(n, 5 + 3 * lane)) for n in range(len(found))]
    values = [value for batch in batches for sample in batch for value in sample[3:]]
    assert len(set(values)) == len(values)
    # The draws follow the seed, the lane, the epoch and the count, and not the batch size.
    assert set(next(loader_of(plain, 21, 3).steps())) < {s for batch in batches for s in batch}
    assert next(loader_of(plain, 7, 3, seed=1).steps()) != batches[0]


def test_the_training_loop_keeps_its_generators():
    seed_globals(0)
    wanted = random.random(), np.random.rand(), torch.rand(1)
    seed_globals(0)
    list(loader_of(plain).steps(3))
    list(loader_of(plain, num_workers=2).steps(3))
    assert (random.random(), np.random.rand(), torch.rand(1)) == wanted


class Counting:
    """Counts all that it reads in this process."""

    reads = 0

    def __init__(self, lane, lanes, epoch):
        self.numbers, self.at = range(lane, 10**6, lanes), 0

    def __iter__(self):
        return self

    def __next__(self):
        Counting.reads += 1
        self.at += 1
        return self.numbers[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Heavy(Counting):
    states = 0

    def state_dict(self):
        Heavy.states += 1
        return {"at": self.at, "buffer": bytes(200_000)}


@pytest.mark.parametrize(("make", "most"), [(Counting, 72), (Heavy, 170)])
def test_a_state_dict_spares_the_replay(caplog, make, most):
    state, resumed = state_after(loader_of(make, num_workers=2), 200), loader_of(make)
    resumed.load_state_dict(state)
    Counting.reads = 0
    assert next(resumed.steps()) == [800, 802, 801, 803]
    assert 4 < Counting.reads <= most
    assert not caplog.text


def test_a_large_state_is_taken_seldom():
    Heavy.states = 0
    list(loader_of(Heavy).steps(200))
    assert 2 <= Heavy.states <= 16


def test_replay_is_told_and_later_loops_do_not_replay(caplog, tmp_path):
    def make(lane, lanes, epoch):
        (tmp_path / f"{lane} {os.getpid()} {len(list(tmp_path.iterdir()))}").touch()
        yield from range(lane, 1000, lanes)

    for workers in (0, 2):
        before = len(list(tmp_path.iterdir()))
        loader = loader_of(make, num_workers=workers)
        loader.skip(3, at_step=5)
        firsts = [batch[0] for end in (2, 4) for batch in loader.steps(end)]
        firsts += [next(loader.steps())[0] for _ in range(3)]
        assert firsts == [0, 4, 8, 12, 16, 32, 36]
        assert len(list(tmp_path.iterdir())) == before + 2
    assert not caplog.text
    loader.load_state_dict(loader.state_dict())
    assert "resumes by replay: this rank reads 40 samples again" in caplog.text
    assert next(loader.steps())[0] == 40
    del loader
    gc.collect()
    eventually(lambda: not worker_pids())


class Buffered(Resumable):
    """Its state leaves out its shuffle buffer."""

    def __iter__(self):
        samples = super().__iter__()
        while buffer := list(itertools.islice(samples, 4)):
            yield from random.sample(buffer, len(buffer))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_dict_that_leaves_something_out_is_found_and_not_used(caplog, workers):
    resumes_exactly(Buffered, [3, 9, 10, 17, 19], 24, num_workers=workers)
    assert "its state_dict leaves something out" in caplog.text


def test_a_shuffled_stream_of_hugging_face_resumes_exactly():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"x": range(160)}).to_iterable_dataset(num_shards=8)
    shuffled = rows.shuffle(seed=0, buffer_size=5)

    def make(lane, lanes, epoch):
        part = rows.shard(lanes, lane).shuffle(seed=lane, buffer_size=5)
        part.set_epoch(epoch)
        return part

    for maker, lanes in [(make, 2), (lambda *_: shuffled, 1), (lambda *_: rows, 1)]:
        whole = resumes_exactly(maker, [3, 11, 14, 25, 39, 55], 84, lanes=lanes)
        assert sorted(row["x"] for batch in whole[:40] for row in batch) == list(range(160))


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize(
    "sample",
    [
        lambda n: {"text": f"row {n}", "__url__": random.SystemRandom().random()},
        lambda n: [n] * 20,
        lambda n: (torch.full((3,), n), object()),
        lambda n: np.int8(n),
    ],
)
def test_data_that_has_changed_is_an_error(sample, stateful):
    def loader(shift):
        class Rows(Counting):
            def __next__(self):
                return sample(super().__next__() + shift)

        return loader_of(Rows if stateful else lambda *lane: (row for row in Rows(*lane)))

    state, same, other = state_after(loader(0), 3), loader(0), loader(1)
    same.load_state_dict(state)
    next(same.steps())
    other.load_state_dict(state)
    with pytest.raises(ValueError, match="Lane 0 of the Stream gives other samples in epoch 0"):
        next(other.steps())


def test_shorter_data_is_an_error_and_other_floats_are_told(caplog):
    shorter = loader_of(lambda lane, *_: range(lane, 5))
    shorter.load_state_dict(state_after(loader_of(lambda lane, *_: range(lane, 9)), 3))
    with pytest.raises(ValueError, match="gives other samples"):
        next(shorter.steps())
    other = loader_of(lambda *_: torch.ones(9, 2) + 1e-6)
    other.load_state_dict(state_after(loader_of(lambda *_: torch.ones(9, 2)), 3))
    next(other.steps())
    assert "other floating-point values" in caplog.text


def test_a_generator_that_make_holds_is_seeded_if_it_is_drawn_from():
    rare, copied = np.random.default_rng(), random.Random(5)

    def make(lane, lanes, epoch):
        shared = pickle.loads(pickle.dumps(copied)).random()
        return ((shared, rare.random() if n % 7 == 6 else None) for n in range(30))

    before = rare.bit_generator.state
    whole = resumes_exactly(make, [2, 5, 16], 20)
    assert list(loader_of(make, num_workers=2).steps(20)) == whole
    shared, drawn = zip(*(sample for batch in whole for sample in batch), strict=True)
    assert set(shared) == {random.Random(5).random()}
    assert len(set(drawn) - {None}) == 10
    assert rare.bit_generator.state == before


def test_lanes_do_not_share_the_position_of_one_iterable():
    shared = Resumable(0, 1, 0)
    whole = resumes_exactly(lambda *_: shared, [1, 12, 18], 21)
    for place in (0, 2):
        assert [batch[place][2] for batch in whole] == [2 * step % 37 for step in range(21)]
    iterator = iter(range(100))
    with pytest.raises(TypeError, match="an iterator that all lanes and epochs would share"):
        next(loader_of(lambda *_: iterator).steps())


def test_the_state_of_one_rank_loads_on_another_by_replay(caplog):
    first, second = (loader_of(Resumable, rank=rank, world_size=2) for rank in range(2))
    second.load_state_dict(state_after(first, 6))
    assert "reads 12 samples again" in caplog.text
    assert next(second.steps()) == list(loader_of(Resumable).steps(7))[6][2:]
    assert not hasattr(Loader(range(4), 2), "reshard_state")


def test_another_batch_size_goes_on_at_the_next_sample_of_each_lane(caplog):
    resumed = loader_of(Counting, 5)
    resumed.load_state_dict(state_after(loader_of(Counting), 2))
    assert list(resumed.steps(4)) == [[8, 10, 9, 11, 13], [12, 14, 15, 17, 19]]
    assert "saved with global_batch_size=4, and is loaded with global_batch_size=5" in caplog.text


def test_a_restore_inside_the_loop_and_prefetch_keep_the_position():
    whole, loader = list(loader_of(plain).steps(6)), loader_of(plain, num_workers=2)
    seen, state = [], state_after(loader, 1)
    for batch in loader.steps(6):
        seen.append(batch)
        if len(seen) == 3:
            loader.load_state_dict(state)
    assert seen == whole[1:4] + whole[1:]
    loader = Loader(Stream(Counting, lanes=2), 4, num_workers=2)
    states = [loader.state_dict() for _ in prefetch(loader.steps(5))]
    assert states[2] == state_after(Loader(Stream(Counting, lanes=2), 4), 3)


def _large(lane, lanes, epoch):
    return (torch.full((10_000,), float(n)) for n in range(lane, 24, lanes))


def _read_in_spawned_workers():
    torch.multiprocessing.set_start_method("spawn")
    return [b[:, -1].tolist() for b in Loader(Stream(_large), 4, num_workers=1).steps(2)]


def test_kept_batches_are_never_overwritten_and_workers_may_be_spawned():
    for lanes in (1, 2):
        kept = list(Loader(Stream(_large, lanes=lanes), 4, num_workers=2).steps(6))
        assert sorted(torch.cat(kept)[:, -1].tolist()) == list(range(24))
    assert run_alone(_read_in_spawned_workers) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_the_lane_and_the_loader_can_go_on(workers):
    limit = 4

    def make(lane, lanes, epoch):
        return (n // (lane == 0 or n < limit) for n in range(9 + lane))

    loader, batches = loader_of(make, num_workers=workers), []
    with pytest.raises(ZeroDivisionError, match="sample 4 of lane 1 in its epoch 0"):
        batches.extend(loader.steps(4))
    assert len(batches) == loader.step == 2
    assert not worker_pids()
    limit = 9
    assert next(loader.steps()) == [4, 5, 4, 5]


def test_a_worker_that_dies_is_named_with_its_lane():
    def make(lane, lanes, epoch):
        if lane:
            os.kill(os.getpid(), signal.SIGKILL)
        return [1]

    with pytest.raises(RuntimeError, match=r"SIGKILL.*batch 0 of the Stream \(it is at lane 1\)"):
        next(loader_of(make, num_workers=2).steps())


def test_an_empty_lane_hangs_nothing():
    assert next(loader_of(lambda lane, _, epoch: [epoch] * (epoch % 3 == 2)).steps()) == [
        2,
        5,
        2,
        5,
    ]
    with pytest.raises(ValueError, match="Lane 1 of 2 of the Stream has no samples"):
        next(loader_of(lambda lane, *_: range(1 - lane)).steps())


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"rank": 0, "world_size": 2}, {"rank": 1, "world_size": 2}],
)
@pytest.mark.parametrize("length", [3, 99])
def test_lanes_that_give_the_same_samples_are_refused(options, length):
    def make(lane, lanes, epoch):
        return ({"x": torch.full((2,), n), "path": Path(str(n))} for n in range(length))

    with pytest.raises(ValueError, match="Two lanes of the Stream give the same samples"):
        list(loader_of(make, **options).steps(9))


@pytest.mark.parametrize(
    "sample",
    [
        lambda lane, n: (n, Path(str(lane))),
        lambda lane, n: np.append(np.full(5000, n), lane),
        lambda lane, n: (n, lambda: lane),
        lambda lane, n: 0,
    ],
)
def test_lanes_that_only_look_alike_are_not_refused(sample):
    loader = loader_of(lambda lane, *_: (sample(lane, n) for n in range(99)))
    assert len(list(loader.steps(12))) == 12


@pytest.mark.parametrize("workers", [0, 2])
def test_epochs_that_repeat_are_told(workers, caplog):
    def shuffled(seed_of):
        return lambda lane, lanes, e: random.Random(seed_of(e)).sample(range(lane, 40, lanes), 20)

    list(loader_of(shuffled(lambda epoch: epoch), num_workers=workers).steps(40))
    assert not caplog.records
    list(loader_of(shuffled(lambda epoch: 0), num_workers=workers).steps(40))
    [message] = caplog.messages
    assert "An epoch of the Stream repeats the one before" in message


def test_mistakes_in_the_script_are_told():
    state = loader_of(plain).state_dict()
    for call, error, message in [
        (lambda: len(loader_of(plain)), TypeError, "no length"),
        (lambda: next(loader_of(plain).epochs(2)), TypeError, "no epochs"),
        (lambda: loader_of(plain, lanes=5), ValueError, "more than global_batch_size"),
        (lambda: loader_of(plain, shuffle=True), ValueError, "shuffle inside `make`"),
        (lambda: loader_of(plain, weights=[1]), ValueError, "by index"),
        (lambda: loader_of(plain, lanes=1).load_state_dict(state), ValueError, "lanes=2"),
        (lambda: Loader(range(4), 4).load_state_dict(state), ValueError, "with a Stream"),
        (lambda: Stream(range(3)), TypeError, "not a range"),
        (lambda: next(loader_of(lambda: []).steps()), TypeError, "0 positional.*opening lane 0"),
        (
            lambda: next(loader_of(lambda *_: None).steps()),
            TypeError,
            "not iterable.*opening lane 0",
        ),
        (lambda: Loader(ChainDataset([]), 4), TypeError, r"Stream\(make"),
    ]:
        with pytest.raises(error, match=message):
            call()
