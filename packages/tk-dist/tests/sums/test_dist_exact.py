"""The sum whose bits do not depend on the order of its terms."""

import shutil
from fractions import Fraction

import pytest
import torch

from tk_dist._sums import exact
from tk_dist._sums.exact import ExactSum

CPU = torch.device("cpu")


def terms(count, length, dtype, seed):
    """Columns that span from a few binades to the whole range of the dtype, with zeros."""
    generator = torch.Generator().manual_seed(seed)
    top = 120 if dtype != torch.float64 else 1000

    def uniform(*shape):
        return torch.rand(*shape, generator=generator, dtype=torch.float64) * 2 - 1

    exponents = uniform(length) * top + uniform(count, length) * uniform(length) ** 2 * top
    values = uniform(count, length) * 2 ** exponents.clamp(max=top)
    return (values * (uniform(count, length) > -0.8)).to(dtype)


def total(groups, divisor=1):
    result = ExactSum(groups[0].shape[1], torch.promote_types(groups[0].dtype, torch.float32), CPU)
    for rows in groups:
        result.add(rows)
    return result.quotient(divisor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_any_order_grouping_and_position_gives_the_same_bits(dtype, monkeypatch):
    monkeypatch.setattr(exact, "_CPU_ELEMENTS", 4096)
    values, generator = terms(12, 5003, dtype, seed=0), torch.Generator().manual_seed(1)
    expected = total([values], 12)
    assert expected.isfinite().all()
    for size in 1, 2, 3, 5:
        rows, columns = (torch.randperm(n, generator=generator) for n in values.shape)
        assert torch.equal(total(values[rows][:, columns].split(size), 12), expected[columns])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_error_is_that_of_an_ordinary_sum_and_one_term_is_kept_whole(dtype):
    values, info = terms(7, 400, dtype, seed=2), torch.finfo(dtype)
    for found, column in zip(total(values.split(2)).tolist(), values.T.tolist(), strict=True):
        error = abs(Fraction(found) - sum(map(Fraction, column)))
        assert error <= 7 * Fraction(info.eps) * Fraction(max(map(abs, column)))
    edges = torch.tensor([info.max, -info.max, info.tiny, info.tiny * info.eps, 0], dtype=dtype)
    one = torch.cat([values[0], edges])
    assert torch.equal(total([one[None]]), one)


def test_many_of_the_largest_digits_do_not_overflow():
    largest = torch.full((100, 1), 2.0**-7 * (1 - 2.0**-24))  # At the top of its bin.
    assert total([largest] * 7, 700) == pytest.approx(2.0**-7)
    with pytest.raises(ValueError, match="limit is 2047"):
        total([torch.ones(2048, 1, dtype=torch.float64)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_a_term_that_is_not_finite_marks_its_element_alone(dtype):
    values = torch.tensor([[1, torch.inf, 1, -torch.nan], [2, 1, -torch.inf, 1]], dtype=dtype)
    for groups in [values], values.split(1), values.flip(0).split(1):
        assert total(groups)[0] == 3
        assert total(groups).isnan().tolist() == [False, True, True, True]


@pytest.fixture
def always_fused(monkeypatch):
    monkeypatch.setattr(exact, "_FUSED_FROM", 2**13)
    exact._fused.cache_clear()
    yield
    exact._fused.cache_clear()


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_the_fused_kernel_gives_the_plain_bits_at_any_length(always_fused, caplog):
    values = terms(12, 5003, torch.float32, seed=3)
    expected = total(values.split(1))  # Too small to be fused.
    assert torch.equal(total(values.split(3)), expected)
    assert torch.equal(total(values[:, :4001].contiguous().split(3)), expected[:4001])
    assert exact._fused.cache_info().currsize == 1
    assert "cannot use a fused kernel" not in caplog.text


@pytest.mark.parametrize("reason", ["its bits differ", "ZeroDivisionError"])
def test_a_faulty_compiler_changes_no_bit(always_fused, monkeypatch, caplog, reason):
    def compile_badly(add, **options):
        if reason == "ZeroDivisionError":
            return lambda *tensors: 1 / 0
        return lambda rows, *state: add(rows.where(rows.abs() > 1e-38, 0), *state)  # Subnormals.

    monkeypatch.setattr(torch, "compile", compile_badly)
    values = terms(12, 5003, torch.float32, seed=3)
    assert torch.equal(total(values.split(3)), total(values.split(1)))
    assert caplog.text.count(f"({reason})") == 1
