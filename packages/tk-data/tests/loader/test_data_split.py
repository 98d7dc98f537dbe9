"""A restart with another split of the data is refused, and one that would be right is not."""

import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split

from tk_data import Loader, Mix

POINTS = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))


class Holder:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return index


def chosen(seed, count=80, among=100):
    return random.Random(seed).sample(range(among), count)


def by_torch(seed):
    return random_split(range(100), [80, 20], torch.Generator().manual_seed(seed))[0]


def by_hugging_face(seed):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"x": range(100)})
    return rows.train_test_split(0.2, seed=seed)["train"]


def by_pandas(seed):
    frame = pytest.importorskip("pandas").DataFrame({"name": [f"{n}.png" for n in range(100)]})
    return Holder(frame.sample(80, random_state=seed).reset_index(drop=True))


SPLITS = {
    "random_split": by_torch,
    "nested": lambda seed: Holder(ConcatDataset([range(5), Subset(by_torch(seed), range(50))])),
    "in a mix": lambda seed: Mix({"a": (range(9), 1), "b": (by_torch(seed), 1)}),
    "few of many": lambda seed: Subset(range(10**9), torch.tensor(chosen(seed, 20, 10**9))),
    "sorted": lambda seed: Subset(range(100), np.sort(chosen(seed))),
    "tensors": lambda seed: TensorDataset(POINTS[chosen(seed)], torch.zeros(80)),
    "array": lambda seed: POINTS.numpy()[chosen(seed)],
    "own indices": lambda seed: Holder(chosen(seed)),
    "paths": lambda seed: Holder([(Path(f"{n}.png"), n % 2) for n in chosen(seed)]),
    "records": lambda seed: Holder([SimpleNamespace(name=str(n)) for n in chosen(seed)]),
    "Hugging Face": by_hugging_face,
    "pandas": by_pandas,
}


def make(dataset, state=None):
    loader = Loader(dataset, 4, shuffle=True, seed=0, collate_fn=len)
    if state:
        loader.load_state_dict(state)
    return loader


def after_steps(loader, steps=3):
    list(loader.steps(steps))
    return loader.state_dict()


@pytest.mark.parametrize("name", SPLITS)
def test_another_split_is_refused_before_any_batch(name):
    state = after_steps(make(SPLITS[name](0)))
    assert after_steps(make(SPLITS[name](0), state), 5) == after_steps(make(SPLITS[name](0)), 5)
    other = make(SPLITS[name](1), state)
    saved_at_once = make(SPLITS[name](1), other.state_dict())  # As a fork does.
    for loader in other, other, saved_at_once:
        with pytest.raises(ValueError, match="split or ordered in another way.*`dataset.*seed"):
            next(loader.steps())


@pytest.mark.parametrize(
    "data",
    [
        lambda attempt: Holder([f"/scratch/{attempt}/{n}.png" for n in range(80)]),
        lambda attempt: TensorDataset(POINTS * (1 + attempt * 1e-7)),
        lambda attempt: Holder([(n + attempt) % 3 for n in range(80)]),
    ],
    ids=["moved files", "last bits", "new labels"],
)
def test_other_values_are_no_other_split(data):
    assert after_steps(make(data(1), after_steps(make(data(0)))), 5)["step"] == 5


def test_a_script_may_put_back_its_saved_indices_after_the_restore():
    state, subset = after_steps(make(by_torch(0))), by_torch(1)
    resumed = make(subset, state)
    subset.indices = by_torch(0).indices
    assert after_steps(resumed, 5) == after_steps(make(by_torch(0)), 5)


def test_a_script_may_choose_other_samples_for_each_epoch():
    def run(attempt, state=None):
        loader = make(Subset(range(100), chosen(-attempt, 8)), state)
        for epoch in loader.epochs(3):
            loader.dataset.indices = chosen(100 + epoch, 8)
            yield from (loader.state_dict() for _ in loader)
            yield loader.state_dict()

    states = list(run(0))
    for done, state in enumerate(states, 1):
        assert list(run(done, state)) == states[done:]
