"""clip_grads in one process."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tk_optim import clip_grads


def with_grad(values, dtype=None):
    grad = torch.as_tensor(values, dtype=dtype).clone()
    parameter = nn.Parameter(torch.zeros_like(grad))
    parameter.grad = grad
    return parameter


@pytest.mark.parametrize(
    "give",
    [
        lambda p: (item for item in [p]),
        lambda p: p,
        lambda p: [p, nn.Parameter(torch.ones(1)), p],
        lambda p: nn.Sequential(nn.ParameterList([p]), nn.ParameterList([p])),
    ],
    ids=["generator", "tensor", "repeated", "tied in a model"],
)
def test_each_gradient_is_counted_and_scaled_once(give):
    parameter = with_grad([3.0, 4.0])
    assert clip_grads(give(parameter), 1) == 5
    assert parameter.grad.tolist() == pytest.approx([0.6, 0.8], abs=1e-6)


def test_the_default_limit_is_35():
    below, above = with_grad([35.0]), with_grad([70.0])
    assert (clip_grads(below), clip_grads(above)) == (35, 70)
    assert (below.grad.item(), above.grad.item()) == (35, pytest.approx(35))


def test_no_gradient_gives_none():
    assert clip_grads(nn.Linear(2, 2)) is None
    assert clip_grads([]) is None


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(st.lists(st.integers(1, 4), max_size=3), min_size=1, max_size=4),
    st.sampled_from([1, 2, 3.5, math.inf]),
    st.sampled_from([0.1, 3, math.inf]),
    st.sampled_from([torch.float32, torch.float64, torch.complex64]),
)
def test_clipping_agrees_with_torch(shapes, order, limit, dtype):
    torch.manual_seed(0)
    ours = [with_grad(torch.randn(shape, dtype=dtype)) for shape in shapes]
    theirs = [with_grad(parameter.grad) for parameter in ours]
    expected = nn.utils.clip_grad_norm_(theirs, limit, order)
    torch.testing.assert_close(clip_grads(ours, limit, order), expected)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


@pytest.mark.parametrize("order", [2, "inf"])
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.complex64])
def test_a_norm_that_is_not_finite_leaves_the_gradients(bad, order, dtype):
    a, b = with_grad([bad, 3], dtype), with_grad([2.0])
    before = repr(a.grad)
    assert not clip_grads([b, a], 1, order).isfinite()
    assert (repr(a.grad), b.grad.item()) == (before, 2)


def test_mixed_dtypes_share_one_norm():
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64
    parameters = [with_grad([2.0], dtype) for dtype in dtypes]
    assert clip_grads(parameters, 1) == 4
    assert [p.grad.item() for p in parameters] == pytest.approx([0.5] * 4)


def test_float16_neither_overflows_in_the_norm_nor_underflows_in_the_scale():
    parameter = with_grad(torch.full((1024,), 2.0**15), torch.float16)
    assert clip_grads(parameter, 2**-6) == 2**20
    assert parameter.grad.unique().tolist() == [2**-11]


def test_the_norm_of_a_large_gradient_is_accurate():
    parameter = with_grad(torch.full((2000, 2000), 0.1))
    assert clip_grads(parameter, math.inf).item() == pytest.approx(200, rel=1e-5)


def test_an_empty_gradient_has_norm_zero():
    assert clip_grads([with_grad([])], 1, math.inf) == 0
    assert clip_grads([with_grad([]), with_grad([-2.0])], 1, math.inf) == 2


def test_a_sparse_gradient_adds_repeated_indices_first():
    table = nn.Embedding(5, 1, sparse=True)
    table(torch.tensor([1, 1, 1])).sum().backward()
    assert clip_grads([table.weight, with_grad([4.0])], 1) == 5
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense().flatten().tolist() == pytest.approx([0, 0.6, 0, 0, 0])


def test_no_value_is_read_on_the_host():
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(str(function))
            return function(*args, **kwargs or {})

    calls = []
    parameters = [with_grad([3.0]), with_grad([4.0], torch.float16)]
    with Record():
        norm = clip_grads(parameters, 1)
        assert "aten._local_scalar_dense.default" not in calls
        norm.item()
        assert "aten._local_scalar_dense.default" in calls


def test_the_accelerators_path_needs_no_values():
    dtypes = torch.float32, torch.bfloat16, torch.float16
    parameters = [with_grad(torch.ones(2, device="meta"), dtype) for dtype in dtypes]
    norm = clip_grads(parameters)
    assert (norm.device.type, norm.dtype, norm.shape) == ("meta", torch.float32, ())


def test_bad_arguments_are_refused_by_name():
    with pytest.raises(ValueError, match="max_norm=0 .*must be above 0"):
        clip_grads([], 0)
    with pytest.raises(ValueError, match="norm_type=-1 must be above 0"):
        clip_grads([], 1, -1)
    with pytest.raises(AttributeError, match="'tuple' object"):
        clip_grads(nn.Linear(2, 2).named_parameters())


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(st.floats(40, 900), min_size=1, max_size=5),
    st.floats(0.1, 35),
    st.sampled_from([1, 2, math.inf]),
    st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_rounding_to_half_precision_never_exceeds_the_limit(values, limit, order, dtype):
    parameters = [with_grad(values, dtype), with_grad(values[0], dtype)]
    clip_grads(parameters, limit, order)
    norm = torch.cat([p.grad.double().flatten() for p in parameters]).norm(order).item()
    assert limit * (1 - 2 * torch.finfo(dtype).eps) <= norm <= limit * (1 + 1e-7)
