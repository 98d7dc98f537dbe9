"""Generator objects that a dataset holds are seeded for each sample, as the global ones are."""

import copy
import functools
import os
import random
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from data_helpers import Noisy, global_batches, on_each_rank
from torch.utils.data import ConcatDataset, Dataset, Subset

from tk_data import Loader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SHARED = np.random.default_rng()


class Transformed(Dataset):
    def __init__(self, transform, length=6):
        self.transform, self.length = transform, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.transform()


def assert_fresh_and_exact(make, length=6, **options):
    """Every `make()` has generators in other states, as after a restart without any seed."""

    def loader(workers):
        settings = {"shuffle": True, "seed": 0, "collate_fn": list} | options
        return Loader(make(), 2, num_workers=workers, **settings)

    alone = list(loader(0).steps(length))  # Two epochs.
    assert len({sample for batch in alone for sample in batch}) == 2 * length
    first, resumed = loader(2), loader(0)
    batches = list(first.steps(length - 1))
    resumed.load_state_dict(first.state_dict())
    assert batches + list(resumed.steps(length)) == alone


def from_torch():
    generator = torch.Generator()
    generator.seed()
    return lambda: torch.randn(1, dtype=torch.float64, generator=generator).item()


KINDS = {
    "python": lambda: random.Random().gauss,
    "torch": from_torch,
    "legacy": lambda: np.random.RandomState().randn,
    "legacy on PCG64": lambda: np.random.RandomState(np.random.PCG64()).randn,
    "bit generator": lambda: np.random.SFC64().random_raw,
    **{
        name: lambda name=name: np.random.Generator(getattr(np.random, name)()).random
        for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox")
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_generator(kind):
    assert_fresh_and_exact(lambda: Transformed(KINDS[kind]()))


class Slotted:
    __slots__ = ("__rng", "unset")

    def __init__(self, rng):
        self.__rng = rng

    def __call__(self):
        return self.__rng.random()


class Layer(torch.nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def forward(self, *_):
        return self.rng.random()


def by_class(rng):
    return type("Augment", (), {"rng": rng, "__call__": lambda self: self.rng.random()})()


def by_helper():
    return SHARED.random()


def inside(container, pick):
    return lambda: pick(container).random()


ROUTES = {
    "slot": Slotted,
    "class": by_class,
    "module": lambda rng: functools.partial(torch.nn.Sequential(Layer(rng)), None),
    "default": lambda rng: lambda rng=rng: rng.random(),
    "keyword": lambda rng: functools.partial(lambda *, rng: rng.random(), rng=rng),
    "bound method": lambda rng: Slotted(rng).__call__,
    "cached function": lambda rng: functools.lru_cache(0)(Slotted(rng)),
    "global": lambda rng: lambda: by_helper(),
    "containers": lambda rng: inside({"a": [(0.5, {rng})]}, lambda c: next(iter(c["a"][0][1]))),
    "array": lambda rng: inside(np.array([None, SimpleNamespace(r=rng)]), lambda c: c[1].r),
    "among data": lambda rng: inside([*"x" * 500, rng, *[(1, 2)] * 500], lambda c: c[500]),
    "in each record": lambda rng: inside([{"r": rng} for _ in range(9000)], lambda c: c[777]["r"]),
    "one for each": lambda rng: inside([random.Random() for _ in range(99)], lambda c: c[50]),
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_way_to_reach_a_generator(route):
    assert_fresh_and_exact(lambda: Transformed(ROUTES[route](random.Random())))


class OnFirstUse(Transformed):
    def __getitem__(self, index):
        self.transform = self.transform or random.Random().random
        return self.transform()


class InAListedHelper(Transformed):
    def __getitem__(self, index):
        helper = self.transform[1]
        helper.rng = helper.rng or random.Random()
        return helper.rng.random()


class NewAttribute(Transformed):
    def __getitem__(self, index):
        return vars(self).setdefault(f"rng{index % 3}", random.Random()).random()


class ForEachProcess(Transformed):
    def __getitem__(self, index):
        return self.transform.setdefault(os.getpid(), random.Random()).random()


class ReplacedAfterFork(Transformed):
    pid = os.getpid()

    def __getitem__(self, index):
        if self.pid != os.getpid():
            self.pid, self.transform = os.getpid(), random.Random().random
        return self.transform()


class Batched(Transformed):
    def __getitems__(self, indices):
        return [self.transform() for _ in indices]


def members(count, make):
    return ConcatDataset([make() for _ in range(count)])


DATASETS = {
    "made on first use": lambda: OnFirstUse(None),
    "in a listed helper": lambda: InAListedHelper([SimpleNamespace(rng=None) for _ in range(3)]),
    "in one of 65": lambda: InAListedHelper(like_objects(65, None)),
    "in one of 4096": lambda: InAListedHelper(dict(enumerate(like_objects(4096, None)))),
    "new attribute": lambda: NewAttribute(None),
    "for each process": lambda: ForEachProcess({}),
    "replaced after a fork": lambda: ReplacedAfterFork(random.Random().random),
    "getitems": lambda: Subset(Batched(np.random.default_rng().random), range(6)),
    "lazy members": lambda: members(6, lambda: OnFirstUse(None, 1)),
    "a few of many members": lambda: Subset(
        ConcatDataset(
            [Transformed(random.Random().random if 150 <= n < 153 else int, 2) for n in range(300)]
        ),
        torch.arange(300, 306),
    ),
}


@pytest.mark.parametrize("name", DATASETS)
def test_datasets_that_make_or_wrap_their_generators(name):
    assert_fresh_and_exact(DATASETS[name])


def test_a_collate_fn_s_generator():
    rng = random.Random()
    assert_fresh_and_exact(lambda: range(6), collate_fn=lambda s: [rng.random() for _ in s])


def test_generators_draw_unlike_each_other_and_alike_on_any_ranks():
    def make():
        draws = [make() for make in KINDS.values() for _ in range(2)]
        return Transformed(lambda: (*(draw() for draw in draws), random.gauss(), np.random.randn()))

    [batch] = Loader(make(), 6, collate_fn=list)
    assert len({value for sample in batch for value in sample}) == 6 * (2 * len(KINDS) + 2)
    assert global_batches(on_each_rank(3, make(), 6, collate_fn=list)) == [batch]
    assert list(Loader(make(), 6, seed=1, collate_fn=list)) != [batch]


def test_a_generator_that_the_training_loop_shares_is_left_alone():
    for kind in ("python", "legacy", "MT19937"):
        draw = KINDS[kind]()
        twin = copy.deepcopy(draw.__self__)
        for _ in Loader(Transformed(draw), 2):
            assert draw() == getattr(twin, draw.__name__)()


def test_the_global_generators_keep_their_draws_when_a_dataset_holds_them_or_others():
    class Holding(Noisy):
        held = random.random, np.random.rand, torch.default_generator, random.Random()

    assert list(Loader(Holding(4), 2, collate_fn=list)) == list(
        Loader(Noisy(4), 2, collate_fn=list)
    )


def test_the_search_takes_little_memory_and_runs_no_code_of_the_samples():
    class Record:
        def __getattr__(self, name):
            raise AssertionError(name)

        __class__ = property(lambda self: 1 / 0)

    dataset = Transformed(int, 2)
    dataset.records = [Record() for _ in range(200_000)]
    dataset.tree = [[[[n] for n in range(30)] for _ in range(30)] for _ in range(30)]
    dataset.itself, dataset.index = dataset, dict.fromkeys(range(200_000), ())
    tracemalloc.start()
    try:
        assert list(Loader(dataset, 2, collate_fn=list)) == [[0, 0]]
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


def test_too_many_generators_to_seed_are_refused():
    rngs = [np.random.SFC64(0) for _ in range(6000)]
    with pytest.raises(ValueError, match="items of `dataset.transform.rngs` hold more than 4096"):
        iter(Loader(Transformed(lambda: rngs[9].random_raw()), 2))


def like_objects(count, odd):
    return [SimpleNamespace(rng=random.Random() if n == odd else None) for n in range(count)]


def deep_tree():
    tree = [[[[n] for n in range(20)] for _ in range(20)] for _ in range(20)]
    tree[17][3][11].append(random.Random())
    return tree


AMONG_MANY = {
    "65": lambda: inside(like_objects(65, 31), lambda c: c[31].rng),
    "20,000": lambda: inside(like_objects(20_000, 12_345), lambda c: c[12_345].rng),
    "dict": lambda: inside(dict(enumerate(like_objects(5000, 70))), lambda c: c[70].rng),
    "array": lambda: inside(np.array(like_objects(99, 31)), lambda c: c[31].rng),
    "closure": lambda: inside(
        [lambda rng=one.rng: rng for one in like_objects(99, 31)], lambda c: c[31]()
    ),
    "tree": lambda: inside(deep_tree(), lambda c: c[17][3][11][1]),
}


@pytest.mark.parametrize("name", AMONG_MANY)
def test_one_generator_among_many_like_items(name):
    assert_fresh_and_exact(lambda: Transformed(AMONG_MANY[name]()))


@pytest.mark.parametrize("kind", [dict, list])
def test_a_key_that_happens_to_be_the_process_s_id_changes_no_seed(kind, monkeypatch):
    def read():
        rngs = {n: random.Random() for n in range(99)}
        rngs = rngs if kind is dict else list(rngs.values())
        return list(Loader(Transformed(lambda: rngs[77].random()), 6, collate_fn=list))

    elsewhere = read()
    monkeypatch.setattr(os, "getpid", lambda: 77)
    assert read() == elsewhere


def test_a_generator_that_batches_holds_is_seeded_unless_a_release_began_the_run():
    def make(rng, state=None):
        def batches(seed, epoch):
            return [rng.sample(range(99), 9) for _ in range(2)]

        loader = Loader(range(99), 9, batches=batches, collate_fn=list)
        loader.load_state_dict(state or loader.state_dict())
        return loader

    whole, first = list(make(random.Random()).steps(6)), make(random.Random())
    assert len(set(map(tuple, whole))) == 6
    assert [*first.steps(3), *make(random.Random(), first.state_dict()).steps(6)] == whole
    released = {"version": 2, "seed": 0, "epoch": 1, "batch": 0, "step": 2}
    old = make(random.Random(0), released | {"dataset_length": 99, "global_batch_size": 9})
    reference = random.Random(0)
    assert list(old.steps(6)) == [reference.sample(range(99), 9) for _ in range(4)]


PIXELS = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)


@pytest.mark.parametrize("seed", [None, 137])
def test_albumentations(seed):
    import albumentations as A

    def make():
        noise = A.OneOf([A.GaussNoise(), A.ISONoise(), A.MultiplicativeNoise(elementwise=True)], 1)
        steps = [A.RandomCrop(24, 24), A.HorizontalFlip(), A.ColorJitter(), noise]
        pipeline = A.Compose(steps, seed=seed)
        return Transformed(lambda: pipeline(image=PIXELS)["image"].tobytes(), 8)

    assert_fresh_and_exact(make, 8)


def test_torchvision_v2():
    from torchvision.transforms import v2

    def make():
        pipeline = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(16), v2.RandAugment()])
        return Transformed(lambda: pipeline(PIXELS).numpy().tobytes())

    assert_fresh_and_exact(make)
