"""Bad input gets an error that names it."""

import pytest
from torch.utils.data import IterableDataset

from tk_data import DistributedSampler, Loader, prefetch


class Stream(IterableDataset):
    def __iter__(self):
        yield 1

    def __len__(self):
        return 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dataset": []}, ValueError, "empty"),
        ({"dataset": Stream()}, TypeError, "Stream is an IterableDataset"),
        ({"dataset": iter([1])}, TypeError, "'list_iterator' has no len"),
        ({"global_batch_size": 0}, ValueError, "global_batch_size.*0"),
        ({"global_batch_size": 8 / 2}, TypeError, "global_batch_size.*4.0"),
        ({"num_workers": -1}, ValueError, "num_workers.*-1"),
        ({"timeout": 0}, ValueError, "timeout.*0.*None"),
        ({"timeout": float("nan")}, ValueError, "timeout.*nan"),
        ({"timeout": "60"}, ValueError, "timeout.*'60'"),
        ({"seed": "1"}, TypeError, "seed.*'1'"),
        ({"seed": 0.0}, TypeError, "seed.*0.0"),
        ({"rank": 3, "world_size": 3}, ValueError, "rank=3.*world_size=3"),
        ({"world_size": 5, "pad": True}, ValueError, "12 does not split evenly over 5"),
        ({"world_size": 2, "shuffle": True}, ValueError, "2 ranks.*seed"),
        ({"world_size": 2, "weights": [1] * 3}, ValueError, "2 ranks.*seed"),
        ({"micro_batch_size": 5}, ValueError, "micro_batch_size=5.*12"),
        ({"micro_batch_size": 0}, ValueError, "micro_batch_size.*0"),
        ({"micro_batch_size": 2, "world_size": 7}, ValueError, "6 micro.*too few for 7 ranks"),
        ({"weights": [1, -2, 1]}, ValueError, r"weights\[1\] is -2"),
        ({"weights": [1, 1, float("nan")]}, ValueError, r"weights\[2\] is nan"),
        ({"weights": [0, 0, 0]}, ValueError, "All 3 weights are zero"),
        ({"weights": [1, 1]}, ValueError, "2 weights for 3 samples"),
        ({"weights": [[1, 1, 1]]}, ValueError, r"shape \(1, 3\)"),
        ({"batches": [[0]]}, TypeError, "function of.*list"),
        ({"batches": print, "weights": [1] * 3}, ValueError, "weights and batches"),
    ],
)
def test_a_bad_argument_is_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        Loader(**{"dataset": range(3), "global_batch_size": 12} | options)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([[0], []], r"batch 1 is \[\]"),
        ([0, 1], "batch 0 is 0"),
        ([[0.5]], r"batch 0 is \[0.5\]"),
        ([[0], [1, 3]], r"from 0 to 2, but batch 1 is \[1, 3\]"),
        ([[-1]], r"batch 0 is \[-1\]"),
    ],
)
def test_a_bad_list_of_batches_is_named(batches, message):
    with pytest.raises(ValueError, match=message):
        iter(Loader(range(3), 2, batches=lambda *_: batches))


def test_drop_last_may_not_leave_an_epoch_empty():
    message = "leaves no batch of global_batch_size=4 from 3 samples"
    with pytest.raises(ValueError, match=message):
        Loader(range(3), 4, drop_last=True)
    shrunk = Loader(range(4), 4, drop_last=True)
    shrunk.dataset = range(3)
    for loader in shrunk, Loader(range(9), 4, drop_last=True, batches=lambda *_: [[0, 1, 2]]):
        with pytest.raises(ValueError, match=message):
            iter(loader)
    with pytest.raises(ValueError, match="none of the 3 samples for 4 ranks"):
        DistributedSampler(range(3), 4, 0, round_down=True)


def test_steps_does_not_hang_on_an_epoch_without_batches():
    loader = Loader(range(3), 4, batches=lambda *_: [], num_workers=1)
    assert (len(loader), list(loader)) == (0, [])
    with pytest.raises(ValueError, match="no batches"):
        next(loader.steps(1))


def test_another_object_s_state_is_refused():
    with pytest.raises(ValueError, match="not the state of a Loader.*seed"):
        Loader(range(3), 2).load_state_dict({"epoch": 1})


def test_the_sampler_and_prefetch_check_their_arguments_too():
    with pytest.raises(ValueError, match="empty"):
        DistributedSampler([])
    with pytest.raises(ValueError, match="rank=4.*world_size=2"):
        DistributedSampler(range(9), 2, 4)
    with pytest.raises(ValueError, match="depth.*0"):
        prefetch([], 0)
