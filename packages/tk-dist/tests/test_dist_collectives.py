import math
import time

import numpy as np
import pytest
import torch
from dist_models import bits, gradients
from torch import nn

import tk_dist
from ranks import outcomes, run_ranks


def test_everything_works_without_a_group():
    x = torch.tensor([1.0, 2.0])
    assert (tk_dist.get_rank(), tk_dist.get_world_size(), tk_dist.barrier()) == (0, 1, None)
    assert tk_dist.all_reduce({"n": 3}, "mean") == {"n": 3.0}
    for result in tk_dist.all_reduce(x), tk_dist.all_gather(x):
        assert result.tolist() == [1, 2]
        assert result.data_ptr() != x.data_ptr()
    assert tk_dist.all_gather("text") == ["text"]
    assert tk_dist.broadcast(x) is x


def check_numbers():
    rank = tk_dist.get_rank()
    expected = {"sum": 12, "mean": 4.0, "max": 7, "min": 1}
    for op, value in expected.items():
        result = tk_dist.all_reduce(3 * rank + 1, op)
        assert (result, type(result)) == (value, type(value))
        assert tk_dist.all_reduce(torch.tensor([3.0 * rank + 1]), op).tolist() == [value]
        odd = math.nan if rank == 1 else 1.0
        assert math.isnan(tk_dist.all_reduce(odd, op))
        assert tk_dist.all_reduce(torch.tensor(odd), op).isnan()
    assert tk_dist.all_reduce(np.float32(0.5)) == 1.5
    assert tk_dist.all_reduce(rank == 1) == 1


def check_integers_stay_exact():
    rank = tk_dist.get_rank()
    assert tk_dist.all_reduce(2**70 + rank) == 3 * 2**70 + 3
    assert tk_dist.all_reduce(torch.tensor(2**60 + rank)).item() == 3 * 2**60 + 3
    assert tk_dist.all_reduce(torch.tensor(200, dtype=torch.uint8)).item() == 600
    assert tk_dist.all_reduce(torch.tensor([True, rank == 0])).tolist() == [3, 1]
    assert tk_dist.all_reduce(torch.tensor(2**40 + rank), "mean").item() == 2**40 + 1
    assert tk_dist.all_reduce(torch.tensor(rank, dtype=torch.int16), "max").dtype == torch.int16


def check_tensors_keep_their_kind_and_inputs_are_left_alone():
    x = torch.arange(6.0).view(2, 3).t().requires_grad_()
    total = tk_dist.all_reduce(x)
    assert total.tolist() == [[0, 9], [3, 12], [6, 15]]
    assert not total.requires_grad
    assert x.tolist() == [[0, 3], [1, 4], [2, 5]]
    mean = tk_dist.all_reduce(torch.tensor([60000.0], dtype=torch.half), "mean")
    assert (mean.item(), mean.dtype) == (60000, torch.half)
    assert tk_dist.all_reduce(torch.tensor(1 + 2j), "mean").item() == 1 + 2j
    assert tk_dist.all_reduce(torch.empty(0, 2)).shape == (0, 2)


def check_numpy_arrays():
    def given(rank, dtype):
        return (np.arange(6).reshape(2, 3) * (rank + 1) % 7 * 18).astype(dtype)[::-1].T

    rank = tk_dist.get_rank()
    for dtype in "?", "u1", "i1", "u2", "i4", ">i4", "u8", "f2", "f4", ">f8":
        own, everyone = given(rank, dtype), np.stack([given(r, dtype) for r in range(3)])
        own.flags.writeable = False
        for op in "sum", "mean", "max", "min":
            result, expected = tk_dist.all_reduce(own, op), getattr(np, op)(everyone, axis=0)
            assert type(result) is np.ndarray
            np.testing.assert_allclose(result, expected, rtol=1e-6)
            summed_unsigned = op == "sum" and expected.dtype.kind == "u"
            assert result.dtype == (np.int64 if summed_unsigned else expected.dtype)
        assert np.array_equal(own, given(rank, dtype))
    total = tk_dist.all_reduce(
        {"idle": np.array([2**60 + 1, 1]) if rank else 0, "0-d": np.ones(())}
    )
    assert (total["idle"].tolist(), type(total["idle"])) == ([2**61 + 2, 2], np.ndarray)
    assert (total["0-d"].shape, total["0-d"]) == ((), 3)
    assert tk_dist.all_reduce(np.empty((0, 2))).shape == (0, 2)
    own = np.ones(2) if rank else torch.ones(2)
    assert type(tk_dist.all_reduce(own)) is type(own)
    assert np.concatenate(tk_dist.all_gather(np.full(rank, rank))).tolist() == [1, 2, 2]
    for bad, words in [
        (np.array(["text"]), "an array of dtype <U4"),
        (np.array([2**63], "u8"), "an array with a value too large"),
        (np.ma.masked_array([1.0], [True]), "of type MaskedArray"),
    ]:
        with pytest.raises(TypeError, match=f"on rank 1 is {words}"):
            tk_dist.all_reduce(bad if rank == 1 else np.ones(1))


def check_objects_of_any_size():
    rank = tk_dist.get_rank()
    for length in [*range(440, 520), 100_000]:  # Around the size that fits the first exchange.
        texts = ["x" * length, "", "y" * (length - 1)]
        assert tk_dist.all_gather(texts[rank]) == texts


def check_dicts_are_matched_by_key():
    items = [("a", 1), ("b", torch.tensor(10.0)), (3, {"c": torch.tensor([100])}), ("d", {})]
    given = dict(items[:: -1 if tk_dist.get_rank() == 1 else 1])
    total = tk_dist.all_reduce(given)
    assert total == {"a": 3, "b": 30, 3: {"c": 300}, "d": {}}
    assert list(total) == list(given)


def check_a_rank_without_batches_may_hold_a_plain_zero():
    idle = tk_dist.get_rank() == 0
    assert tk_dist.all_reduce(0 if idle else 0.25) == 0.5
    assert tk_dist.all_reduce(0 if idle else torch.tensor([0.25, 1])).tolist() == [0.5, 2]
    assert tk_dist.all_reduce(torch.tensor(0) if idle else torch.tensor(0.25)).item() == 0.5


def check_gather():
    rank = tk_dist.get_rank()
    assert tk_dist.all_gather(torch.full((rank, 2), rank)).tolist() == [[1, 1], [2, 2], [2, 2]]
    assert tk_dist.all_gather(torch.tensor(rank == 1)).tolist() == [False, True, False]
    rows = tk_dist.all_gather(torch.ones(1, 2, dtype=torch.int16) if rank else torch.empty(0))
    assert (rows.tolist(), rows.dtype) == ([[1, 1], [1, 1]], torch.int16)
    assert tk_dist.all_gather(torch.empty(0, 4)).shape == (0, 4)
    assert tk_dist.all_gather({"rank": [rank]}) == [{"rank": [0]}, {"rank": [1]}, {"rank": [2]}]
    assert tk_dist.all_gather(rank) == [0, 1, 2]


def check_broadcast():
    rank = tk_dist.get_rank()
    assert tk_dist.broadcast({"from": rank}, src=2) == {"from": 2}
    own = torch.full((rank + 1, 2), rank, dtype=torch.bfloat16).t()
    assert tk_dist.broadcast(own, src=1).tolist() == [[1, 1], [1, 1]]
    assert own.unique().tolist() == [rank]
    for value in torch.tensor(True), torch.empty(0, 3), torch.arange(8)[2:3:4]:
        assert torch.equal(tk_dist.broadcast(None if rank else value), value)


def check_inference_mode():
    with torch.inference_mode():
        x = torch.ones(2)
        assert tk_dist.all_reduce(x).tolist() == [3, 3]
        assert tk_dist.all_gather(x).tolist() == [1] * 6
        assert tk_dist.broadcast(x).tolist() == [1, 1]
        assert tk_dist.all_gather("x") == ["x"] * 3


def check_values_that_do_not_fit_fail_on_every_rank():
    rank = tk_dist.get_rank()
    with pytest.raises(ValueError, match=r"ranks 0 and 2 has value\['b'\]"):
        tk_dist.all_reduce({"a": 1, "b": 1} if rank == 2 else {"a": 1})
    with pytest.raises(ValueError, match=r"\[\[1\], \[2\], \[3\]\]"):
        tk_dist.all_reduce(torch.ones(rank + 1))
    with pytest.raises(TypeError, match=r"value\['a'\] on rank 1 is of type str"):
        tk_dist.all_reduce({"a": "1" if rank == 1 else 1})
    with pytest.raises(ValueError, match="op='avg'"):
        tk_dist.all_reduce(1, "avg")
    with pytest.raises(ValueError, match="only in their first dimension"):
        tk_dist.all_gather(torch.ones(1, rank + 1))
    with pytest.raises(TypeError, match=r"only on ranks \[1, 2\]"):
        tk_dist.all_gather(torch.ones(1) if rank else None)
    with pytest.raises(ValueError, match="src=3"):
        tk_dist.broadcast(1, src=3)
    assert tk_dist.all_reduce(1) == 3


def check_a_sum_larger_than_one_exchange():
    values = torch.arange(9_000_001) % 1000
    assert torch.equal(tk_dist.all_reduce(values * (tk_dist.get_rank() + 1)), values * 6)


def run_every_check():
    checks = [function for name, function in globals().items() if name.startswith("check_")]
    for check in checks:
        check()
    return len(checks)


def test_every_check_on_three_ranks():
    assert min(run_ranks(run_every_check, 3)) > 0


def download(path, fail):
    with tk_dist.main_first():
        if tk_dist.get_rank() == 0:
            time.sleep(0.3)
            if fail:
                raise OSError("the mirror is down")
        with path.open("a") as file:
            file.write(str(tk_dist.get_rank()))


def test_main_first_runs_rank_0_before_the_others(tmp_path):
    run_ranks(download, 3, tmp_path / "order", False)
    assert (tmp_path / "order").read_text() in ("012", "021")


def test_main_first_fails_everywhere_if_it_failed_on_rank_0(tmp_path):
    first, *others = outcomes(download, 3, tmp_path / "order", True)
    assert first.error.endswith("OSError: the mirror is down\n")
    for other in others:
        assert "Rank 0 failed inside main_first()" in other.error
        assert "the mirror is down" in other.error
    assert not (tmp_path / "order").exists()


def average(by_rank):
    model = nn.ParameterList(nn.Parameter(torch.zeros(())) for _ in range(3))
    for parameter, grad in zip(model, by_rank[tk_dist.get_rank()], strict=True):
        parameter.grad = None if grad is None else torch.tensor(grad)
    tk_dist.average_gradients(model)
    return gradients(model)


def test_a_gradient_that_some_ranks_lack_counts_as_zero_and_one_that_all_lack_stays_none():
    assert run_ranks(average, 2, [(2.0, 4.0, None), (6.0, None, None)]) == [[4, 2, None]] * 2


def mixed_gradients(rank):
    model = nn.ModuleList(
        [
            nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last),
            nn.Linear(3, 3).double(),
            nn.Linear(3, 3).bfloat16(),
            nn.Embedding(9, 2, sparse=True),
        ]
    )
    torch.manual_seed(rank)
    for parameter in model[:3].parameters():
        parameter.grad = torch.randn_like(parameter)
    if rank:
        model[3](torch.tensor([rank, 5, 5])).sum().backward()
    return model


def average_mixed():
    model = mixed_gradients(tk_dist.get_rank())
    tk_dist.average_gradients(model)
    everyone = zip(*(gradients(mixed_gradients(rank)) for rank in range(3)), strict=True)
    for parameter, grads in zip(model.parameters(), everyone, strict=True):
        expected = sum(grad.to_dense().double() for grad in grads if grad is not None) / 3
        torch.testing.assert_close(parameter.grad.to_dense(), expected.to(parameter.dtype))
    assert model[0].weight.grad.stride() == model[0].weight.stride()
    assert model[3].weight.grad.is_sparse
    return bits(*gradients(model))


def test_average_gradients_takes_any_dtype_and_layout():
    assert len(set(run_ranks(average_mixed, 3))) == 1


def average_different_models():
    with pytest.raises(ValueError, match="4 weights in 2 tensors, but rank 1's has 6 weights"):
        tk_dist.average_gradients(nn.Linear(1 + tk_dist.get_rank(), 2))


def test_average_gradients_refuses_different_models():
    run_ranks(average_different_models, 3)
