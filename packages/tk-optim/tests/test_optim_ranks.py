"""DDP, FSDP2 and other DTensors, on real ranks."""

import copy
import hashlib
import itertools
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from ranks import run_ranks
from tk_optim import EMA, build_optimizer, clip_grads, freeze_batchnorm

CONFIG = {"lr": 0.1, "layer_decay": 0.5, "no_decay": True}
FSDP_RUNS = hasattr(torch.cpu.Stream, "record_event")
needs_fsdp = pytest.mark.skipif(not FSDP_RUNS, reason="this torch's FSDP2 has no forward on a CPU")


def network():
    torch.manual_seed(0)
    # Five rows split unevenly, and one row leaves two ranks with nothing.
    layers = nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1)
    model = nn.Sequential(*layers)
    model[2].weight = model[0].weight
    model[1].running_mean.fill_(0.5)
    return freeze_batchnorm(model)


def shard(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[4], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def batch(step):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(step))


def whole(state):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in state.items()}


def train(model, ema):
    """Return the norms, the average's outputs and its final state."""
    optimizer, results = build_optimizer(model, CONFIG), []
    for step in range(3):
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        results.append(clip_grads(model, 0.01))
        optimizer.step()
        with torch.no_grad():  # After this, FSDP2's outermost parameters stay gathered.
            model(batch(9))
            results.append(ema.module(batch(9)))
        ema.update()
    return results, whole(ema.state_dict())


def train_wrapped():
    model = network()
    model[1].process_group = dist.group.WORLD  # As SyncBatchNorm holds one.
    ddp = nn.parallel.DistributedDataParallel(model)
    results = [train(ddp, EMA(ddp, 0.5))]
    for make in (lambda: None), (lambda: shard(network()).eval()), (lambda: network().eval()):
        model = shard(network())
        results.append(train(model, EMA(model, 0.5, module=make())))
    return results


@needs_fsdp
def test_ddp_and_fsdp2_train_and_average_as_one_process_does():
    model = network()
    expected = train(model, EMA(model, 0.5))
    results = run_ranks(train_wrapped, 3)
    for result in results[0]:
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def step_with_given_gradients(sharded):
    model = shard(network()) if sharded else network()
    optimizer = build_optimizer(model, CONFIG)
    for _ in range(2):
        for parameter in model.parameters():
            parameter.grad = parameter.detach() - 0.25
        optimizer.step()
    assert optimizer.param_groups[0]["fused"]
    return whole(model.state_dict())


def test_fused_adamw_takes_uneven_and_empty_shards():
    expected = step_with_given_gradients(False)
    torch.testing.assert_close(run_ranks(step_with_given_gradients, 3, True), [expected] * 3)


def sharded_state():
    for passed in False, True:
        model = shard(network().bfloat16())
        module = shard(network().bfloat16()) if passed else None
        ema = EMA(model, 0.999, module=module)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(1)
            ema.update()
            if FSDP_RUNS:
                ema.module(batch(0).to(ema.module[0].bias.dtype))
        state = ema.state_dict()
        assert list(state) == list(network().state_dict())
        for name, parameter in model.named_parameters():
            assert state[name].placements == parameter.placements
            assert state[name].dtype == torch.float32
        start = network().bfloat16()[4].weight.detach().float()
        torch.testing.assert_close(whole(state)["4.weight"], start + 0.001, rtol=0, atol=1e-5)

        expected = whole(state)
        for saved in copy.deepcopy(state), expected:
            ema.update(0)
            ema.load_state_dict(saved)
            torch.testing.assert_close(whole(ema.state_dict()), expected, rtol=0, atol=0)
    return True


def test_a_sharded_bfloat16_average_is_float32_dtensors_under_the_models_keys():
    assert run_ranks(sharded_state, 3) == [True] * 3


def copy_of_an_elaborate_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), checkpoint_wrapper(nn.Linear(4, 4)), nn.Linear(4, 2))
    options = {
        "mesh": init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16),
        "shard_placement_fn": lambda parameter: Shard(parameter.ndim - 1),
    }
    fully_shard(model[1], **options)
    fully_shard(model, **options)
    model(torch.ones(4)).sum().backward()
    ema = EMA(model)
    with torch.no_grad():
        expected = model(torch.ones(4))
        model.state_dict()["1.weight"].zero_()
        output = ema.module(torch.ones(4))
    torch.testing.assert_close(output, expected, rtol=0, atol=0)
    return output.dtype, ema.state_dict()["1.weight"].placements


@needs_fsdp
def test_the_copy_keeps_hybrid_sharding_and_mixed_precision():
    expected = torch.bfloat16, (Replicate(), Shard(1))
    assert run_ranks(copy_of_an_elaborate_model, 4) == [expected] * 4


def partly_sharded():
    """Average a model whose root is not sharded, with the `fully_shard` of torch 2.6."""

    def without_ignored_params(module, *, mesh, shard_placement_fn, mp_policy, offload_policy):
        options = {"mp_policy": mp_policy, "offload_policy": offload_policy}
        return fully_shard(module, mesh=mesh, shard_placement_fn=shard_placement_fn, **options)

    torch.distributed.fsdp.fully_shard = without_ignored_params
    results = []
    for sharded in False, True:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 5), nn.utils.spectral_norm(nn.Linear(5, 5)))
        if sharded:
            fully_shard(model[1], mesh=init_device_mesh("cpu", (3,)))
        ema = EMA(model, 0.5)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(3)
        ema.update()
        results.append(whole(ema.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return [isinstance(p, DTensor) for p in ema.module.parameters()]


def test_a_partly_sharded_model_is_averaged_on_the_oldest_torch():
    assert run_ranks(partly_sharded, 3) == [[False, False, True, True]] * 3


def gradients():
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator) for shape in [(50, 7), (1,), (4, 9), (3,), (6,)]
    ]


def clip_mixed(shape):
    mesh = init_device_mesh("cpu", shape)
    outer = [Replicate()] * (len(shape) - 1)
    results = {}
    for order, poison in (2, 0), (math.inf, 0), (1, 0), (2, math.inf), (math.inf, math.nan):
        grads = gradients()
        grads[0][-1, -1] += poison
        for index, placement in enumerate([Shard(0), Shard(0), Shard(1), Replicate()]):
            grads[index] = distribute_tensor(grads[index], mesh, [*outer, placement])
        parameters = [nn.Parameter(torch.zeros_like(grad)) for grad in grads]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        norm = clip_grads(parameters, 1, order)
        results[order, repr(poison)] = norm, list(whole(dict(enumerate(grads))).values())

    optimizer = build_optimizer(nn.ParameterList(parameters), {"lr": 1})
    optimizer.step()
    torch.testing.assert_close(parameters[4].data, -gradients()[4].sign())

    unreduced = nn.Parameter(distribute_tensor(torch.zeros(1), mesh))
    part = torch.tensor([12.0 / shape[-1]])
    unreduced.grad = DTensor.from_local(part, mesh, [*outer, Partial()])
    assert clip_grads(unreduced, 1) == 12
    assert unreduced.grad.full_tensor().item() == pytest.approx(1)
    return results


def test_dtensors_among_plain_tensors_clip_alike_on_every_rank_and_mesh():
    first, *others = run_ranks(clip_mixed, 3, (3,)) + run_ranks(clip_mixed, 4, (2, 2))
    for (order, poison), (norm, grads) in first.items():
        expected = gradients()
        expected[0][-1, -1] += float(poison)
        total = torch.cat([grad.flatten() for grad in expected]).norm(order)
        torch.testing.assert_close(norm, total, equal_nan=True)
        scaled = [grad / total if total.isfinite() else grad for grad in expected]
        torch.testing.assert_close(grads, scaled, equal_nan=True)
    torch.testing.assert_close(others, [first] * 6, rtol=0, atol=0, equal_nan=True)


def norms_on_each_mesh():
    generator, found = torch.Generator().manual_seed(0), []
    meshes = [DeviceMesh("cpu", ranks) for ranks in ([0], [0, 1], [0, 1, 2])]
    # Float64 shows a change of order at once; float32's rounding hides it from all but rare steps.
    for size in 1e-12, 1.0, 1e9:
        grads = [torch.randn(s, generator=generator).double() ** 3 * size for s in [(401, 700), 2]]
        for order in 1, 2:
            norms = set()
            for mesh, dim in itertools.product(meshes, (0, -1)):
                if mesh.get_coordinate():
                    shards = [distribute_tensor(g, mesh, [Shard(dim % g.ndim)]) for g in grads]
                    for shard in shards:
                        shard.grad = shard.clone()
                    norms.add(clip_grads(shards, math.inf, order).item())
            terms = torch.cat([grad.flatten() for grad in grads]).abs() ** order
            found.append((norms, math.fsum(terms.tolist()) ** (1 / order)))
    return found


def test_a_sharded_norm_has_the_same_bits_on_any_number_of_ranks():
    for norms, expected in run_ranks(norms_on_each_mesh, 3)[0]:
        assert list(norms) == [pytest.approx(expected, rel=1e-12, abs=0)]


def pinned_norms():
    mesh, found = init_device_mesh("cpu", (3,)), []
    cases = itertools.product((torch.float32, torch.bfloat16), (1e-25, 1e-3, 1, 1e17), range(6))
    for dtype, size, seed in cases:
        draw = np.random.RandomState(seed).randint  # Integers are the same on every machine.
        shapes = [(700, 601) if seed == 0 else (seed, 31), (2,), (5, 3, 2)]
        grads = [(torch.tensor(draw(-(2**23), 2**23, s)) * (size / 2**23)) for s in shapes]
        shards = [distribute_tensor(grad.to(dtype), mesh, [Shard(0)]) for grad in grads]
        for shard in shards:
            shard.grad = shard.clone()
        found += [clip_grads(shards, math.inf, 1).item(), clip_grads(shards, size).item()]
        found.append(shards[1].grad.full_tensor().tolist())
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16]


def test_sharded_norms_keep_the_bits_of_release_0_2_0():
    assert run_ranks(pinned_norms, 3) == ["30521062852bad02"] * 3


def norm_halfway_between_two_floats():
    """1 + 2**-24 rounds to 1. The square of the tiny element is lost as an integer."""
    values = torch.tensor([1, 2.0**-12, 2.0**-12, 2.0**-24, 2.0**-22, 2.0**-40])
    found = []
    for grad in values, values * torch.tensor([1, 1, 1, 1, 0, 1]):
        shard = distribute_tensor(grad, init_device_mesh("cpu", (3,)), [Shard(0)])
        shard.grad = shard.clone()
        found.append(clip_grads(shard, math.inf).item())
    return found


def test_a_sharded_norm_near_a_rounding_boundary_is_rounded_from_the_exact_sum():
    assert run_ranks(norm_halfway_between_two_floats, 3) == [[1 + 2**-23, 1]] * 3


def average_made_before_the_weights_arrive():
    results = []
    for wrap, early in itertools.product((nn.parallel.DistributedDataParallel, shard), (1, 0)):
        model = network() if wrap is not shard else shard(network())
        ema = EMA(model, 0.5) if early else None
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(2 + dist.get_rank() * (wrap is not shard))
        wrapped = model if wrap is shard else wrap(model)  # DDP sends rank 0's weights.
        results.append(train(wrapped, ema or EMA(wrapped, 0.5)))
    torch.testing.assert_close(results[::2], results[1::2], rtol=0, atol=0)


@needs_fsdp
def test_an_average_that_was_made_early_starts_from_the_trained_weights_on_all_ranks():
    run_ranks(average_made_before_the_weights_arrive, 3)


def unfreeze_a_sharded_layer():
    model = network()
    model[4].requires_grad_(False)
    optimizer = build_optimizer(shard(model), {})
    model[4].requires_grad_(True)
    model(batch(0)).sum().backward()
    optimizer.step()
    optimizer.step()
    with pytest.raises(RuntimeError, match="'4.weight'.*does not learn"):
        optimizer.step()


@needs_fsdp
def test_all_ranks_refuse_a_layer_that_no_optimizer_has_even_with_empty_shards():
    run_ranks(unfreeze_a_sharded_layer, 3)


def adam_on_each_mesh():
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(5, 96, generator=generator)  # Whole vectors, until it is sharded.
    meshes = [DeviceMesh("cpu", ranks) for ranks in ([0, 1], [0, 1, 2])]
    for name, options in ("AdamW", {}), ("Adam", {"amsgrad": True, "maximize": True}):
        options = {"lr": 0.1, "weight_decay": 0.3, **options}
        expected = nn.Parameter(start.clone())
        plain = getattr(torch.optim, name)([expected], fused=True, **options)
        for expected.grad in grads:
            plain.step()
        for mesh, cut in itertools.product(meshes, (96, 16)):
            if mesh.get_coordinate():
                parts = (distribute_tensor(part, mesh, [Shard(0)]) for part in start.split(cut))
                model = nn.ParameterList(part.clone() for part in parts)
                optimizer = build_optimizer(model, {"name": name, **options})
                optimizer.step()  # Without gradients.
                for grad in grads:
                    for parameter, part in zip(model, grad.split(cut), strict=True):
                        parameter.grad = distribute_tensor(part, mesh, [Shard(0)])
                    optimizer.step()
                assert torch.equal(torch.cat([p.full_tensor() for p in model]), expected)


def test_fused_adam_has_the_same_bits_wherever_a_shard_ends():
    run_ranks(adam_on_each_mesh, 3)
