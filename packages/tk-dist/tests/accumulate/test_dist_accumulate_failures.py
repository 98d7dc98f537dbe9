"""Misuse of `accumulate` is loud on every rank, and harms nothing."""

import contextlib

import pytest
import torch
from dist_models import Net, batch, bits, gradients, state_bits

import tk_dist
from ranks import outcomes, run_ranks


def run_loop(model, count=2, *, leave_at=None, error=None):
    for index, _ in tk_dist.accumulate(model, range(count)):
        model(batch(index)).square().mean().backward()
        if index == leave_at:
            if error:
                raise error
            break


def give_bad_counts():
    for counts, message in ((1, 1, 0), "on rank 2.* 3 ranks, and this has 2"), ((0, 0, 0), "has 0"):
        with pytest.raises(ValueError, match=f"no micro-batches.*{message}"):
            run_loop(Net(), counts[tk_dist.get_rank()])


def test_a_rank_without_micro_batches_is_refused():
    run_ranks(give_bad_counts, 3)


def start_apart():
    """As after `resize_token_embeddings`, only the last row comes from each rank's own seed."""
    for average in run_loop, tk_dist.average_gradients:
        model = Net()
        model.head.weight.data[-1, -1] += tk_dist.get_rank() == 2
        for _ in range(2):
            with pytest.raises(ValueError, match="'head.weight' differ between rank 0 and rank 2"):
                average(model)
        model.head.weight.requires_grad_(False)
        average(model)


def test_bare_replicas_that_began_with_different_weights_are_refused():
    run_ranks(start_apart, 3)


def test_one_batch_in_place_of_a_list_is_refused():
    with pytest.raises(TypeError, match="list of micro-batches"):
        tk_dist.accumulate(Net(), {"x": torch.ones(2)})


def leave_on_rank_1(index, error):
    model = tk_dist.parallelize(Net())
    run_loop(model)
    before = state_bits(model), bits(*gradients(model))
    if tk_dist.get_rank() == 1:
        with pytest.warns(match="Rank 1 left"), contextlib.suppress(MemoryError):
            run_loop(model, leave_at=index, error=error)
    else:
        with pytest.raises(RuntimeError, match=r"Ranks \[1\] left the accumulate loop early"):
            run_loop(model)
    assert (state_bits(model), bits(*gradients(model))) == before
    run_loop(model)
    return state_bits(model), bits(*gradients(model))


def leave_in_each_way():
    return tuple(leave_on_rank_1(i, error) for i in (2, 3) for error in (None, MemoryError()))


def test_leaving_early_drops_the_step_on_all_ranks_which_can_then_go_on():
    assert len(set(run_ranks(leave_in_each_way, 3))) == 1


def fail_on_rank_1():
    run_loop(tk_dist.parallelize(Net()), leave_at=2, error=KeyError("the real cause"))


def test_an_uncaught_exception_ends_every_rank():
    ended = outcomes(fail_on_rank_1, 3)
    assert ended[1].error.endswith("KeyError: 'the real cause'\n")
    assert all("accumulate loop" in ended[rank].error for rank in (0, 2))


def test_an_abandoned_loop_whose_iterator_was_kept_is_dropped_before_the_next():
    model, expected = Net(), Net()
    run_loop(expected)
    kept = tk_dist.accumulate(model, range(2))
    for _ in range(2):
        next(kept)
        model(batch(9)).sum().backward()
    with pytest.warns(match="left the accumulate loop early"):
        run_loop(model)
    assert state_bits(model) == state_bits(expected)
    assert bits(*gradients(model)) == bits(*gradients(expected))
