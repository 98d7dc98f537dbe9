import pytest
import torch.distributed as dist
from data_helpers import Noisy
from torch.distributed.device_mesh import init_device_mesh

from ranks import run_ranks
from tk_data import Loader

OPTIONS = {"shuffle": True, "seed": 3, "collate_fn": list}


def _read_on_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(ValueError, match="4 ranks must agree on the order"):
        Loader(Noisy(12), 4, shuffle=True, group=alone)
    with pytest.raises(ValueError, match="pass neither"):
        Loader(Noisy(12), 4, rank=0, group=alone)
    with pytest.raises(TypeError, match="get_group"):
        Loader(Noisy(12), 4, group=mesh["dp"])
    return list(Loader(Noisy(12), 4, group=mesh["dp"].get_group(), **OPTIONS))


def test_tensor_parallel_peers_get_the_same_samples_and_draws():
    whole = list(Loader(Noisy(12), 4, **OPTIONS))
    first, second = [batch[:2] for batch in whole], [batch[2:] for batch in whole]
    assert run_ranks(_read_on_a_mesh, 4) == [first, first, second, second]
