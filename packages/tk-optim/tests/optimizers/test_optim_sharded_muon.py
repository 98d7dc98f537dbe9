"""Muon on DTensors, against torch's Muon on the whole matrices."""

import pytest
import torch

import sharded_muon
from ranks import run_ranks
from tk_optim._build.muon import ShardedMuon

pytestmark = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")


def test_sharded_matrices_get_the_bits_of_whole_ones_on_any_mesh():
    run_ranks(sharded_muon.check, 4, "cpu")


def test_complex_matrices_are_refused_as_by_torch():
    weight = torch.ones(2, 2, dtype=torch.complex64)
    weight.grad = torch.ones_like(weight)
    for kind in torch.optim.Muon, ShardedMuon:
        with pytest.raises(RuntimeError, match="complex parameters"):
            kind([weight]).step()
