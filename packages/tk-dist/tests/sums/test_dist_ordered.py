"""Ordered sums: the same bits whatever the buckets, at a ring's cost, beside the backward pass."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from dist_models import Net, batch, bits, bytes_sent, gradients, state_bits, wait_until
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tk_dist
from ranks import outcomes, run_ranks

SMALL = {"bucket_cap_mb": 0.001}


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "plain": lambda model: tk_dist.parallelize(model, **SMALL),
    "no_sync": tk_dist.parallelize,
    "unused": lambda model: tk_dist.parallelize(model, find_unused_parameters=True, **SMALL),
    "bucket view": lambda model: tk_dist.parallelize(model, gradient_as_bucket_view=True),
    "static graph": lambda model: tk_dist.parallelize(model, static_graph=True, **SMALL),
    "compiled inside": lambda model: tk_dist.parallelize(compiled(model)),
    "compiled outside": lambda model: compiled(tk_dist.parallelize(model)),
    "stock": DistributedDataParallel,
}


def start(kind, saved=None):
    net = Net(branches=kind == "unused")
    model, optimizer = WRAPPERS[kind](net), torch.optim.AdamW(net.parameters())
    if saved:
        net.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    return net, model, optimizer


def train(kind, job, steps):
    rank, (net, model, optimizer) = tk_dist.get_rank(), job
    for step in steps:
        optimizer.zero_grad()
        if kind == "no_sync":
            with model.no_sync():
                model(batch(step, rank, 1)).square().mean().backward()
        detour = kind == "unused" and (step + rank) % 3 == 0
        model(batch(step, rank), detour).square().mean().backward()
        optimizer.step()
    return state_bits(net, optimizer)


def unbroken_and_restarted(kinds):
    ends = {}
    for kind in kinds:
        net, _, optimizer = job = start(kind)
        train(kind, job, range(3))
        restarted = start(kind, copy.deepcopy((net.state_dict(), optimizer.state_dict())))
        ends[kind] = train(kind, job, range(3, 5)), train(kind, restarted, range(3, 5))
    return ends


@pytest.mark.parametrize("size", [3, 4])
def test_a_restart_changes_no_bit(size):
    ranks = run_ranks(unbroken_and_restarted, size, list(WRAPPERS))
    for kind in WRAPPERS.keys() - {"stock"}:
        assert len({digest for runs in ranks for digest in runs[kind]}) == 1, kind
    # Neither do the buckets. Stock DDP shows that this model can tell.
    assert ranks[0]["plain"] == ranks[0]["bucket view"] == ranks[0]["static graph"]
    assert len(set(ranks[0]["stock"])) == 2


def local_and_averaged():
    results = []
    for model in Net(), tk_dist.parallelize(Net(), **SMALL):
        model(batch(tk_dist.get_rank())).square().mean().backward()
        results.append(gradients(model))
    return results


@pytest.mark.parametrize(
    ("size", "total"),
    [
        (3, lambda a, b, c: (a + b) + c),
        (4, lambda a, b, c, d: (a + b) + (c + d)),
        (6, lambda a, b, c, d, e, f: ((a + b) + c) + ((d + e) + f)),
    ],
)
def test_the_order_of_the_sum_is_pinned(size, total):
    local, averaged = zip(*run_ranks(local_and_averaged, size), strict=True)
    expected = bits(*(total(*grads) / size for grads in zip(*local, strict=True)))
    assert {bits(*grads) for grads in averaged} == {expected}


def traffic_and_memory():
    """Return what a step sends and the most that it allocates at once, in gradients."""
    model = tk_dist.parallelize(nn.Linear(1000, 1000, bias=False))
    new_empty, allocated = torch.Tensor.new_empty, []
    torch.Tensor.new_empty = lambda *a, **k: allocated.append(new_empty(*a, **k)) or allocated[-1]
    before = bytes_sent()
    model(torch.ones(1, 1000)).sum().backward()
    tk_dist.barrier()
    return (bytes_sent() - before) / 4e6, sum(tensor.nbytes for tensor in allocated) / 4e6


@pytest.mark.parametrize("size", [2, 4, 8])
def test_a_rank_sends_what_a_ring_does_and_holds_less_than_one_more_copy(size):
    for sent, held in run_ranks(traffic_and_memory, size):
        assert sent == pytest.approx(2 * (size - 1) / size, rel=0.02)
        assert 0 < held < 1


def stack(**options):
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(300, 300) for _ in range(6)))
    model = tk_dist.parallelize(net, bucket_cap_mb=0.3, **options)
    model(batch(0, width=300)).sum().backward()  # DDP's first step has a single bucket.
    model.zero_grad()
    return model


def send_during_backward(folder):
    model, before = stack(), []

    def at_first_layer(grad):
        (folder / "rank 0 got through").touch()
        # More than the first exchange of five layers: results are on their way back, too.
        wait_until(lambda: bytes_sent() - before[0] > 4 * 300 * 300 * 4, "the sums")

    model.module[0].weight.register_hook(at_first_layer)
    loss = model(batch(1, width=300)).sum()
    before.append(bytes_sent())
    if tk_dist.get_rank() != 0:
        wait_until((folder / "rank 0 got through").exists, "rank 0")
    loss.backward()


def test_backward_does_not_wait_for_peers_and_sums_finish_before_it_does(tmp_path):
    run_ranks(send_during_backward, 3, tmp_path)


def collectives_during_backward():
    rank, model, seen = tk_dist.get_rank(), stack(), []
    model(batch(rank, width=300)).sum().backward()
    undisturbed = bits(*gradients(model))

    def hook(grad):
        time.sleep(0.002 * ((rank + len(seen)) % 3))
        value = torch.tensor([float(len(seen))])
        dist.all_reduce(value)
        seen.append(tk_dist.all_reduce(value).item())

    for layer in model.module:
        layer.weight.register_hook(hook)
    for _ in range(5):
        model.zero_grad()
        model(batch(rank, width=300)).sum().backward()
        assert bits(*gradients(model)) == undisturbed
    assert seen == [9 * n for n in range(30)]


def test_the_callers_own_collectives_during_backward_are_not_disturbed():
    run_ranks(collectives_during_backward, 3)


def lose_a_peer():
    model = stack()
    loss = model(batch(1, width=300)).sum()
    if tk_dist.get_rank() == 1:
        raise SystemExit(7)
    loss.backward()


def test_a_dead_peer_is_an_error_in_backward():
    ended = outcomes(lose_a_peer, 3)
    assert [outcome.exit_code for outcome in ended] == [1, 7, 1]
    assert "loss.backward()" in ended[0].error
    assert "gloo" in ended[0].error


def outlive_a_peer(folder):
    model, rank = stack(), tk_dist.get_rank()
    loss = model(batch(1, width=300)).sum()
    if rank == 3:
        raise SystemExit(7)
    with pytest.raises(RuntimeError, match="gloo"):
        loss.backward()
    (folder / str(rank)).touch()
    wait_until(lambda: len(list(folder.iterdir())) == 3, "every survivor's error")


def test_ranks_that_never_talk_to_a_dead_peer_fail_too_while_its_partners_live_on(tmp_path):
    assert [ended.exit_code for ended in outcomes(outlive_a_peer, 4, tmp_path)] == [0, 0, 0, 7]


def in_subgroups():
    rank = tk_dist.get_rank()
    groups = [dist.new_group([0]), dist.new_group([1, 2, 3])]
    group = groups[rank > 0]
    model = tk_dist.parallelize(nn.Linear(1, 1, bias=False), process_group=group)
    model(torch.tensor([float(rank)])).backward()
    results = [gradients(model)[0].item()]
    if rank:
        model.zero_grad()
        for index, _ in tk_dist.accumulate(model, [None] * 2):
            model(torch.tensor([float(index)])).backward()
        results.append(gradients(model)[0].item())
    return results


def test_sums_stay_within_the_given_process_group():
    assert run_ranks(in_subgroups, 4) == [[0], [2, 2.5], [2, 2.5], [2, 2.5]]
