"""What users' datasets return comes out as `DataLoader` would give it."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from data_helpers import Noisy, global_batches, on_each_rank
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

from tk_data import Loader

pytestmark = pytest.mark.parametrize("workers", [0, 2])

Pair = namedtuple("Pair", "x y")


class Tagged(torch.Tensor):
    pass


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert ours.requires_grad == theirs.requires_grad
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


def assert_like_stock(dataset, workers, size=3, collate_fn=None):
    ours = list(Loader(dataset, size, num_workers=workers, collate_fn=collate_fn))
    assert_same(ours, list(DataLoader(dataset, size, collate_fn=collate_fn)))


def mixed_sample(i):
    return OrderedDict(
        pair=Pair(torch.full((2, 5000), i, dtype=torch.bfloat16), [i, i / 3, i % 2 == 0]),
        numpy=(np.full((70, 70), i, np.float32).T, np.float16(i), np.uint8(i), np.bool_(i)),
        text=(f"name {i}", b"bytes"),
        empty=torch.zeros(0, 3),
        scalar=torch.tensor(i * 1j),
        promoted=torch.ones(9000, dtype=torch.int32 if i % 2 else torch.float32),
        subclass=torch.full((2,), i).as_subclass(Tagged),
        gradient=torch.ones(2, requires_grad=True),
        growing=torch.arange(20_000 * (i // 3 % 4) + 1) + i,
    )


def test_nested_samples_of_every_kind(workers):
    assert_like_stock([mixed_sample(i) for i in range(20)], workers)


@pytest.mark.parametrize(
    "wrap",
    [lambda x, i: x, lambda x, i: (x, i, -x), lambda x, i: [i, x], lambda x, i: {"x": x, "i": i}],
    ids=["tensor", "tuple", "list", "dict"],
)
def test_large_tensors_that_are_copied_as_they_are_read(wrap, workers):
    # The second batch promotes its dtype at its last sample, and the third at its first.
    dtypes = [torch.float64 if i in (5, 6) else torch.float32 for i in range(10)]
    samples = [wrap(torch.rand(20_000, dtype=dtype), i) for i, dtype in enumerate(dtypes)]
    assert_like_stock(samples, workers)
    with pytest.raises(RuntimeError, match=r"equal size.*samples \[0, 1\]"):
        list(Loader([samples[0], wrap(torch.ones(1), 1)], 2, num_workers=workers))


def test_a_collate_fn_may_return_anything(workers):
    table = torch.arange(4_000_000).view(-1, 200)

    def collate(indices):
        rows = table[indices[0] : indices[0] + 100]
        return {
            "views": [rows, rows[:, :-1], rows.T, table[:, indices[0]], rows[0].expand(5, 200)],
            "arrays": [rows.numpy(), np.asfortranarray(rows), rows.numpy()[::2], np.array(["a"])],
            "odd": [rows.to_sparse(), (rows * 1j).conj(), rows[:0], rows > 9, None, {1, 2}],
            "many": list(range(50_000 + indices[0], 100_000)),
        }

    assert_like_stock(range(5), workers, collate_fn=collate)


def test_arrays_keep_their_values_in_either_byte_order(workers):
    values = np.arange(20_000).reshape(100, 200)
    arrays = [values.astype(">i4"), values.astype(">f8").T, values.astype(">u2")[::2, 1:]]
    options = {"num_workers": workers, "device": "cpu"}
    for collate_fn in None, lambda samples: [array[None] for array in samples[0]]:
        [batch] = Loader([arrays], 1, collate_fn=collate_fn, **options)
        assert [one.tolist() for [one] in batch] == [array.tolist() for array in arrays]
    chosen = Subset(TensorDataset(torch.arange(9)), np.array([7, 2], ">i2"))
    assert [y.tolist() for [y] in Loader(chosen, 2, **options)] == [[7, 2]]


def test_strides_and_alignment_do_not_depend_on_workers(workers):
    images = [torch.rand(side, side, 3).permute(2, 0, 1) for side in (4, 4, 64, 64, 99, 99)]
    for batch in Loader(images, 2, num_workers=workers):
        assert batch.is_contiguous()
        assert batch.data_ptr() % 64 == 0

    def last(samples):
        return default_collate(samples).contiguous(memory_format=torch.channels_last)

    for batch in Loader(images, 2, num_workers=workers, collate_fn=last):
        assert batch.is_contiguous(memory_format=torch.channels_last)


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * value for value in super().__getitem__(index))


class Labelled(Subset):
    def __getitem__(self, index):
        return super().__getitem__(index), "label"

    def __getitems__(self, indices):
        return [self[index] for index in indices]


X, Y = torch.rand(4000, 10).T, torch.arange(10)
TENSORS = TensorDataset(X, Y)
WRAPPED = {
    "plain": TENSORS,
    "one column": TensorDataset(Y),
    "rare dtypes": TensorDataset(Y.to(torch.uint16), Y > 3, X[:, :0]),
    "gradient": TensorDataset(X[:, :2].clone().requires_grad_()),
    "subclass": Doubled(X, Y),
    "subset": Subset(TENSORS, [7, -1, 2, 2]),
    "nested subsets": Subset(Subset(TENSORS, np.arange(9, 0, -1)), torch.tensor([4, 0, -2, 1])),
    "subset of a subclass": Subset(Doubled(X, Y), range(2, 9)),
    "subclass of subset": Labelled(TENSORS, [3, 1, 4, 1]),
    "concatenation": ConcatDataset([TENSORS, Subset(Doubled(X, Y), [1, 0])]),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_tensor_datasets_and_their_wrappers(name, workers):
    assert_like_stock(WRAPPED[name], workers)


def test_a_tensor_dataset_honours_collate_fn_and_is_not_aliased(workers):
    assert_like_stock(TENSORS, workers, collate_fn=list)
    for _, y in Loader(TENSORS, 4, num_workers=workers):
        y.zero_()
    assert Y.tolist() == list(range(10))


def test_a_subset_beyond_its_dataset_is_an_error(workers):
    with pytest.raises(IndexError, match="sample 10 of a dataset of 10"):
        list(Loader(Subset(TENSORS, [0, 10]), 2, num_workers=workers))


class Table:
    def __len__(self):
        return 10

    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


class Columns(Table):
    def __getitems__(self, indices):
        return [torch.tensor(indices), torch.rand(len(indices)) < 2]


class NoisyTable(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_getitems_gets_whole_batches(workers):
    assert_like_stock(Table(), workers)
    assert_like_stock(Subset(Table(), [9, 4, 1, 0]), workers)
    for size in (2, 3):
        assert_like_stock(Columns(), workers, size, collate_fn=lambda columns: columns)


@pytest.mark.parametrize("kind", [Noisy, NoisyTable])
def test_getitems_that_draws_gives_each_sample_its_own_stream(kind, workers):
    expected = list(Loader(Noisy(12), 6, collate_fn=list))
    for dataset in (kind(12), Subset(kind(12), range(12))):
        loaders = on_each_rank(2, dataset, 6, collate_fn=list, num_workers=workers)
        assert global_batches(loaders) == expected


def test_an_image_folder_with_random_transforms(workers, tmp_path):
    from torchvision import datasets, transforms

    pixels = np.random.default_rng(0).integers(256, size=(80, 80, 3), dtype=np.uint8)
    for number in range(6):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / str(number % 2) / f"{number}.png")
    steps = [transforms.RandomResizedCrop(64), transforms.ColorJitter(0.5), transforms.ToTensor()]
    folder = datasets.ImageFolder(tmp_path, transforms.Compose(steps))
    [(images, labels)] = Loader(folder, 6)
    assert labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert len(images.unique(dim=0)) == 6
    shares = [x for rank in on_each_rank(3, folder, 6, num_workers=workers) for x, _ in rank]
    assert torch.equal(torch.cat(shares), images)


def test_each_iteration_sees_the_dataset_as_it_is_then(workers):
    samples = [1, 2]
    loader = Loader(samples, 2, num_workers=workers, collate_fn=list)
    assert list(loader) == [[1, 2]]
    samples[:] = [3, 4, 5]
    assert (len(loader), list(loader)) == (2, [[3, 4], [5]])
