import io
import math
import random
import tracemalloc
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ranks import run_ranks
from tk_log import AverageMeter, Meters


class Far(torch.Tensor):
    """A CPU tensor that Meters takes for a GPU's, so that the GPU's code runs here."""

    is_cpu = False


def far(value, **options):
    return torch.as_tensor(value, **options).as_subclass(Far)


anywhere = pytest.mark.parametrize("tensor", [torch.as_tensor, far], ids=["host", "device"])


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@anywhere
def test_meters_keep_no_graph(tensor):
    meters, average, references = Meters(), AverageMeter(), []
    for value in (1.0, 2.0, 3.0):
        leaf = torch.tensor(value, requires_grad=True)
        loss = tensor(leaf * 1)
        meters.update(loss=loss)
        average.update(loss)
        references += [weakref.ref(loss), weakref.ref(leaf)]
    del loss, leaf
    assert not any(reference() is not None for reference in references)
    assert repr((meters.flush(), average.avg)) == "({'loss': 2.0}, 2.0)"


@anywhere
def test_a_thousand_bfloat16_ones_add_up_to_a_thousand(tensor):
    meters, average = Meters(), AverageMeter()
    for _ in range(1000):
        meters.update(one=tensor(1.0, dtype=torch.bfloat16))
        average.update(tensor(1.0, dtype=torch.bfloat16))
    assert (meters.peek("sum"), meters.flush()) == ({"one": 1000.0}, {"one": 1.0})
    assert (average.sum, average.avg) == (1000.0, 1.0)


@anywhere
def test_sums_and_products_are_float64(tensor):
    meters = Meters()
    meters.update(x=tensor(0.1), n=3)
    meters.update(x=tensor(2.0**24 - 1), n=tensor(3))
    assert meters.flush("sum") == {"x": float(np.float32(0.1)) * 3 + 3 * (2**24 - 1)}


@anywhere
def test_each_key_is_weighted_by_its_own_n(tensor):
    meters = Meters()
    meters.update({"val/loss": tensor([1.0]), "n": 7}, hit=tensor(True), n=3)
    meters.update({"val/loss": np.float32(5)}, n=tensor([1]))
    assert meters.peek("sum") == {"val/loss": 8.0, "n": 21.0, "hit": 3.0}
    assert meters.flush() == {"val/loss": 2.0, "n": 7.0, "hit": 1.0}
    assert meters.flush() == {}


@anywhere
def test_a_tensor_changed_after_the_update_counts_as_it_was(tensor):
    meters, value, n = Meters(), tensor(2.0, dtype=torch.float64), tensor(3.0, dtype=torch.float64)
    meters.update(a=value)
    meters.update(b=value, n=n)
    value.zero_(), n.zero_()
    assert meters.flush() == {"a": 2.0, "b": 2.0}


@pytest.mark.parametrize("zero", [0, torch.tensor(0), far(0)], ids=["int", "host", "device"])
def test_an_empty_batch_counts_for_nothing(zero):
    meters = Meters()
    meters.update(loss=far(math.nan), never=math.inf, n=zero)
    meters.update(loss=far(2.0))
    assert meters.peek("sum") == {"loss": 2.0, "never": 0.0}
    assert repr(meters.flush()) == "{'loss': 2.0, 'never': nan}"


def test_update_never_reads_a_device_tensor():
    meters, value = Meters(), torch.ones(1, device="meta")  # Reading one of these raises.
    for n in (2, value, 0):
        meters.update(a=value, b=1.0, n=n)
        meters.update(a=1.0, b=value, n=n)
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        meters.peek()


def test_updates_in_and_out_of_inference_mode_mix():
    meters = Meters()
    with torch.inference_mode():
        meters.update(x=far(1.0))
    meters.update(x=far(3.0))
    assert meters.flush() == {"x": 2.0}


@pytest.mark.parametrize("seed", range(10))
def test_the_bits_do_not_depend_on_peeks_saves_or_restarts(seed):
    draw = random.Random(seed)
    plain, disturbed, exact = Meters(), Meters(), Fraction(0)
    kinds = [float, lambda x: far(x, dtype=torch.float64)]
    for _ in range(200):
        value, n = draw.lognormvariate(0, 5), draw.random()
        exact += Fraction(value) * Fraction(n)
        update = {"x": draw.choice(kinds)(value), "n": draw.choice([float] * 9 + kinds)(n)}
        plain.update(**update)
        disturbed.update(**update)
        if draw.random() < 0.2:
            disturbed.peek()
        if draw.random() < 0.2:
            state, disturbed = stored(disturbed.state_dict()), Meters()
            disturbed.load_state_dict(state)
    assert disturbed.state_dict() == plain.state_dict()
    assert plain.flush("sum")["x"] == pytest.approx(float(exact), rel=1e-13)


def test_memory_stays_bounded_without_a_flush():
    meters, average, value = Meters(), AverageMeter(), torch.tensor(1.0)
    tracemalloc.start()
    for _ in range(10_000):
        meters.update(x=value)
        average.update(value)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 40_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bad": torch.ones(2)}, r"'bad' has shape \(2,\)"),
        ({"bad": far([1.0, 2.0])}, r"'bad' has shape \(2,\)"),
        ({"bad": "1.0"}, "'bad' is '1.0'"),
        ({"bad": None}, "'bad' is None"),
        ({"bad": far(1j)}, "'bad' is of type complex"),
        ({"n": -1}, "n=-1"),
        ({"n": math.nan}, "n=nan"),
    ],
)
def test_a_bad_update_is_named_and_adds_nothing(arguments, message):
    meters = Meters()
    meters.update(good=1.0)
    with pytest.raises((TypeError, ValueError), match=message):
        meters.update(good=5.0, **arguments)
    with pytest.raises(ValueError, match="reduce='max'"):
        meters.flush("max")
    assert meters.flush("sum") == {"good": 1.0}


def _flush_on_ranks():
    meters, rank = Meters(), dist.get_rank()
    if rank < 2:
        meters.update({f"only {rank}": 9.0}, loss=[1.0, far(5.0)][rank], n=[3, 1][rank])
    own = meters.peek() if rank == 0 else None  # Would hang if it were a collective.
    with torch.inference_mode():
        means = meters.flush()
    meters.update(order=[1e16, -1e16, 1.0][rank], reverse=[1.0, -1e16, 1e16][rank])
    return own, list(means.items()), meters.flush("sum"), meters.flush()


def test_flush_covers_all_ranks_in_rank_order_whatever_keys_they_have():
    own, means, sums, empty = zip(*run_ranks(_flush_on_ranks, 3), strict=True)
    assert own[0] == {"only 0": 9.0, "loss": 1.0}
    assert means == ([("only 0", 9.0), ("loss", 2.0), ("only 1", 9.0)],) * 3
    assert sums == ({"order": 1.0, "reverse": 0.0},) * 3
    assert empty == ({},) * 3


@pytest.mark.parametrize("new", [1, 2, 3, 5])
def test_a_new_world_size_loses_and_doubles_nothing(new):
    states, averages = [], []
    for rank in range(3):
        meters, average = Meters(), AverageMeter()
        meters.update({f"only {rank}": 1}, loss=10**rank, n=rank + 1)
        average.update(10**rank, n=rank + 1)
        states.append(meters.state_dict())
        averages.append(average.state_dict())
    totals, loss, count = {}, 0, 0
    for rank in range(new):
        meters.load_state_dict(meters.reshard_state(states, rank, new))
        for key, total in meters.peek("sum").items():
            totals[key] = totals.get(key, 0) + total
        average.load_state_dict(average.reshard_state(averages, rank, new))
        loss, count = loss + average.sum, count + average.count
    assert totals == {"loss": 321, "only 0": 1, "only 1": 2, "only 2": 3}
    assert (loss, count) == (321, 6)


@pytest.mark.parametrize(("window", "expected"), [(0, (6, 23, 6)), (2, (6, 22, 5))])
def test_average_meter_resumes_with_or_without_a_window(window, expected):
    first, meter = AverageMeter(window), AverageMeter(window)
    first.update(1)
    first.update(2, n=2)
    meter.load_state_dict(stored(first.state_dict()))
    meter.update(torch.tensor(6.0), n=torch.tensor(3))
    meter.update(math.nan, n=0)
    assert (meter.val, meter.sum, meter.count) == expected
    assert meter.avg == expected[1] / expected[2]
    meter.reset()
    assert (meter.val, meter.avg, meter.sum, meter.count) == (0, 0, 0, 0)


def test_a_window_forgets_nan():
    meter = AverageMeter(window=2)
    for value in (math.nan, 1, 3):
        meter.update(value)
    assert meter.avg == 2


def test_states_of_the_first_release_load():
    meters, average = Meters(), AverageMeter()
    meters.load_state_dict({"sums": {"loss": [6.0, 4.0]}})
    average.load_state_dict({"val": 2.0, "parts": [[6.0, 4]]})
    assert (meters.flush(), average.avg, average.val) == ({"loss": 1.5}, 1.5, 2.0)
