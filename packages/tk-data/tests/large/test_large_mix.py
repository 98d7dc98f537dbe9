import json
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from data_helpers import Noisy, global_batches, on_each_rank
from shards import write_shards
from torch.utils.data import Subset

from tk_data import Files, Loader, Mix, Stream


class Named:
    def __init__(self, name, length):
        self.name, self.length = name, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.name, index


def mix_of(length=None, **sources):
    return Mix({name: (Named(name, n), w) for name, (n, w) in sources.items()}, length=length)


def loader_of(mix, size=10, **options):
    return Loader(mix, size, **{"shuffle": True, "seed": 0, "collate_fn": list, **options})


def drawn(batches, name):
    return [index for batch in batches for source, index in batch if source == name]


def whole_passes(indices, length):
    """Check that no sample comes again before all have come, and return the finished passes."""
    passes = [indices[start : start + length] for start in range(0, len(indices), length)]
    assert all(len(set(one)) == len(one) and max(one) < length for one in passes)
    return [tuple(one) for one in passes if len(one) == length]


@pytest.mark.parametrize("seed", range(12))
def test_every_batch_is_in_proportion_and_sources_go_on_across_epochs(seed):
    rng = random.Random(seed)
    count, size = rng.choice([1, 2, 3, 7, 40]), rng.choice([5, 32, 100])
    sources = {f"s{n}": (rng.randint(1, 60), rng.random() ** 3) for n in range(count)}
    mix = mix_of(rng.randint(size, 4 * size), **sources)
    batches = list(loader_of(mix, size, drop_last=seed % 2, shuffle=seed % 3 > 0).steps(20))
    total = sum(weight for _, weight in sources.values())
    for name, (length, weight) in sources.items():
        for batch in batches:
            assert abs(len(drawn([batch], name)) - len(batch) * weight / total) <= 2
        assert abs(len(drawn(batches, name)) - sum(map(len, batches)) * weight / total) <= 2
        passes = whole_passes(drawn(batches, name), length)
        if length > 10:
            assert len(set(passes)) == (len(passes) if seed % 3 else bool(passes))


def test_weights_that_follow_the_lengths_give_each_sample_once_an_epoch():
    mix = mix_of(a=(70, 70), b=(13, 13), c=(1, 1), unused=(6, 0), length=84)
    loader = loader_of(mix)
    for _ in range(3):
        assert Counter(sample for batch in loader for sample in batch) == Counter(mix)
    assert len(set(mix)) == 84
    assert [sample for batch in loader_of(mix, shuffle=False) for sample in batch] == list(mix)


def test_the_order_is_fixed_and_ignores_the_order_of_the_names():
    # Saved runs depend on these.
    for mix in (mix_of(a=(9, 2), b=(5, 1)), mix_of(b=(5, 1), a=(9, 2))):
        [batch] = loader_of(mix, 8).steps(1)
        assert "".join(f"{name}{index}" for name, index in batch) == "a1b2a0a8b3a6a5b1"
        assert next(loader_of(mix, 8, seed=1).steps()) != batch


def test_a_sample_that_comes_again_draws_anew():
    [batch] = loader_of(Mix({"a": (Noisy(2), 1)}, length=12), 12).steps(1)
    assert len(set(batch)) == 12


def test_an_inner_mix_counts_as_its_sources():
    outer = Mix({"text": (mix_of(3, a=(20, 3), b=(7, 1)), 4), "c": (Named("c", 5), 1)}, length=10)
    batches = list(loader_of(outer).steps(10))
    assert [len(drawn(batches, name)) for name in "abc"] == [60, 20, 20]
    assert len(set(whole_passes(drawn(batches, "a"), 20))) == 3


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("stop", [0, 2, 3, 7])
def test_new_weights_and_batch_sizes_repeat_and_miss_nothing(stop, drop_last):
    state, batches = None, []
    for size, weight in [(10, 1), (7, 1), (7, 3), (4, 0.25), (4, 0.25)]:
        mix = mix_of(33, a=(41, weight), b=(17, 1))
        loader = loader_of(mix, size, shuffle=False, drop_last=drop_last)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        new = list(loader.steps(loader.step + stop))
        assert abs(len(drawn(new, "b")) - sum(map(len, new)) / (1 + weight)) <= 1
        state, batches = loader.state_dict(), batches + new
    for name, length in (("a", 41), ("b", 17)):
        assert drawn(batches, name) == [n % length for n in range(len(drawn(batches, name)))]


def test_a_script_that_changes_its_weights_resumes_exactly():
    def run(state):
        loader = loader_of(mix_of(a=(41, 1), b=(17, 1)))
        if state:
            loader.load_state_dict(state)
        for end, weight in [(4, 1), (9, 5), (14, 0)]:
            if loader.step < end:
                loader.dataset = mix_of(a=(41, weight), b=(17, 1))
                yield from ((batch, loader.state_dict()) for batch in loader.steps(end))

    whole = list(run(None))
    assert whole_passes(drawn([batch for batch, _ in whole], "b"), 17)
    for step, (_, state) in enumerate(whole, 1):
        assert list(run(state)) == whole[step:]


def test_a_source_goes_on_where_it_was_when_others_come_and_go():
    loader, batches = loader_of(mix_of(a=(500, 1), b=(40, 1))), []
    for others in {"b": (40, 1)}, {"b": (40, 1), "c": (30, 2)}, {"c": (30, 1)}:
        loader.dataset = mix_of(a=(500, 1), **others)
        batches += loader.steps(loader.step + 3)
    for name in "abc":
        assert len(set(drawn(batches, name))) == len(drawn(batches, name)) > 15
    (resumed := loader_of(loader.dataset)).load_state_dict(loader.state_dict())
    assert list(resumed.steps(20)) == list(loader.steps(20))


def test_other_sources_are_refused_by_name():
    state = loader_of(mix_of(20, a=(9, 2), b=(5, 1))).state_dict()
    for other, message in [
        (mix_of(20, a=(9, 2), b=(6, 1)), "5 samples in source 'b', but this Loader has 6"),
        (mix_of(20, a=(9, 2), c=(5, 1)), r"\['a', 'b'\], but this Loader has \['a', 'c'\]"),
        (range(20), "saved with a Mix, but this Loader has another dataset"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader_of(other).load_state_dict(state)


def test_ten_billion_samples_start_anywhere_in_little_memory():
    tracemalloc.start()
    loader = loader_of(mix_of(a=(7 * 10**9, 0.7), b=(3 * 10**9, 0.3)), 1000)
    loader.skip(10**9 + 5, at_step=0)
    batch = next(loader.steps())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (loader.epoch, len(drawn([batch], "a")), len(set(batch))) == (100, 700, 1000)
    assert peak < 2**22


def test_ranks_read_mostly_their_own_blocks_of_files_in_a_mix(tmp_path, monkeypatch):
    monkeypatch.setattr("tk_data._order.blocks.BUDGET", 128 * 2**20)
    write_shards(tmp_path, "jsonl", [20] * 256)
    files = Files(tmp_path, transform=lambda row: ("files", row["id"]))
    mix = Mix({"files": (files, 2), "other": (Named("other", 999), 1)}, length=7680)
    loaders = on_each_rank(3, mix, 192, shuffle=True, seed=0, collate_fn=list)
    shares = [drawn(list(loader), "files") for loader in loaders]
    assert sorted(index for share in shares for index in share) == list(range(5120))
    assert sum(len({index // 20 for index in share}) for share in shares) <= 1.2 * 256
    assert all(abs(len(share) - 5120 / 3) < 100 for share in shares)
    second = drawn(global_batches(loaders), "files")
    assert sorted(second) == list(range(5120))
    assert len({index // 20 for index in second[:128]}) > 64


class Failing(Named):
    def __getitem__(self, index):
        return 1 / (index - 2)


def test_an_error_names_the_source_and_its_index():
    with pytest.raises(ZeroDivisionError, match=r"while reading sample code\[2\]"):
        list(loader_of(Mix({"books": (range(9), 1), "code": (Failing("", 4), 1)})))


def test_a_source_may_not_grow():
    loader = loader_of(Mix({"a": (data := [1, 2], 1)}))
    data.append(3)
    with pytest.raises(ValueError, match="source 'a' went from 2 to 3"):
        list(loader)


class Doubled(Mix):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)


def test_a_mix_that_is_read_by_index_tells_what_it_leaves_out(caplog):
    sources = {"a": (range(1, 10), 1), "b": (range(11, 14), 1)}
    for wrapped in (Subset(Mix(sources), range(12)), Doubled(sources)):
        caplog.clear()
        [batch] = loader_of(wrapped, 12)
        assert "only the first 6 of the 9 samples of 'a'" in caplog.text
        assert sorted(batch) == sorted(wrapped[index] for index in range(12))


@pytest.mark.parametrize(
    ("sources", "error", "message"),
    [
        ([range(3)], TypeError, "must map names"),
        ({}, TypeError, "but is {}"),
        ({1: (range(3), 1)}, TypeError, "but has {1: "),
        ({"a": range(2)}, TypeError, "but has {'a': range"),
        ({"a": (0.5, range(3))}, TypeError, "map-style dataset and a weight.*0.5"),
        ({"a": ([], 1)}, ValueError, "'a' is empty"),
        ({"a": (range(3), "1")}, TypeError, "but has .*'1'"),
        ({"a": (range(3), -1)}, ValueError, "not negative"),
        ({"a": (range(3), np.nan)}, ValueError, "finite"),
        ({"a": (range(3), 0)}, ValueError, "weights are zero"),
        ({"a": (Stream(lambda *_: [1]), 1)}, TypeError, "make one Stream"),
    ],
)
def test_bad_sources_are_refused(sources, error, message):
    with pytest.raises(error, match=message):
        Mix(sources)
