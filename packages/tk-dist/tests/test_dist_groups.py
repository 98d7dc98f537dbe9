"""`group=` keeps a collective within some ranks, and `all_gather` can keep the graph."""

import pytest
import torch
import torch.distributed as dist
from dist_models import batch, bits, gradients
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import cross_entropy

import tk_dist
from ranks import run_ranks


def within_columns():
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
    group, model = mesh["dp"].get_group(), nn.Linear(1, 1, bias=False)
    model(torch.tensor([float(rank)])).backward()
    tk_dist.average_gradients(model, group=group)
    with pytest.raises(TypeError, match=r"DeviceMesh.*get_group"):
        tk_dist.all_reduce(1, group=mesh["dp"])
    first_only = dist.new_group([0])
    if rank:
        with pytest.raises(ValueError, match=f"Rank {rank} is not in group="):
            tk_dist.all_gather(1, group=first_only)
    rows = torch.full((1,), 1.0, requires_grad=True)
    (tk_dist.all_gather(rows, grad=True, group=group) * (rank + 1)).sum().backward()
    return (
        model.weight.grad.item(),
        tk_dist.all_reduce(rank, group=group),
        tk_dist.all_reduce(torch.tensor(rank), "mean", group=group).item(),
        tk_dist.all_gather(rank, group=group),
        tk_dist.all_gather(torch.full((rank // 2,), rank), group=group).tolist(),
        rows.grad.item(),
    )


def test_each_collective_stays_within_its_group():
    even, odd = (2, 6, 2, [0, 2, 4], [2, 4, 4], 9), (3, 9, 3, [1, 3, 5], [3, 5, 5], 12)
    assert run_ranks(within_columns, 6) == [even, odd] * 3


def encoder():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))


def contrastive(left, right, first=0):
    return cross_entropy(left @ right.T, torch.arange(first, first + len(left)))


def compare_contrastive_losses():
    rank, plain, pairs = (
        dist.get_rank(),
        encoder(),
        torch.stack([batch(0, rows=6), batch(1, rows=6)]),
    )
    contrastive(*plain(pairs)).backward()
    digests = []
    for cuts, whole in ((0, 2, 4, 6), False), ((0, 2, 4, 6), True), ((0, 1, 1, 6), True):
        model = tk_dist.parallelize(encoder())
        left, right = model(pairs[:, cuts[rank] : cuts[rank + 1]])
        right = tk_dist.all_gather(right, grad=True).mul_(1)  # It may be changed in place.
        if whole:
            contrastive(tk_dist.all_gather(left, grad=True), right).backward()
        else:
            contrastive(left, right, cuts[rank]).backward()
        torch.testing.assert_close(gradients(model), gradients(plain))
        digests.append(bits(*gradients(model)))

    # Rank 1 has no graph of its own, but its loss counts.
    own = torch.empty(0) if rank == 1 else torch.ones(1, 2, requires_grad=True)
    tk_dist.all_gather(own, grad=True).sum().backward()
    assert rank == 1 or own.grad.tolist() == [[3, 3]]
    assert not tk_dist.all_gather(own).requires_grad
    with torch.no_grad():
        assert not tk_dist.all_gather(own, grad=True).requires_grad
    return tuple(digests)


def test_a_contrastive_loss_gets_the_gradient_of_one_process_with_the_whole_batch():
    assert len(set(run_ranks(compare_contrastive_losses, 3))) == 1


def test_one_process_keeps_the_graph_too():
    scalar = torch.tensor(2.0, requires_grad=True)
    tk_dist.all_gather(scalar, grad=True).square().sum().backward()
    assert scalar.grad == 4
    with pytest.raises(TypeError, match="takes a tensor, not a dict"):
        tk_dist.all_gather({"x": scalar}, grad=True)
