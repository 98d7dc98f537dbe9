"""Each private torch name that the package uses still exists, and means what it did."""

import torch

from ranks import run_ranks
from tk_ckpt import _torch


def _distributed_names():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (3,))
    tensor = distribute_tensor(torch.arange(5), mesh, [Shard(0)])
    shape, offset = _torch.shard_shape_and_offset(tensor.shape, mesh, tensor.placements)
    _torch.default_store().append("ranks", "x")
    torch.distributed.barrier()
    seen = _torch.default_store().get("ranks")
    return _torch.local_shard(tensor).tolist(), tuple(shape), tuple(offset), seen


def test_the_names_for_shards_and_the_store():
    assert run_ranks(_distributed_names, 3) == [
        ([0, 1], (2,), (0,), b"xxx"),
        ([2, 3], (2,), (2,), b"xxx"),
        ([4], (1,), (4,), b"xxx"),
    ]


def test_a_storage_id_is_shared_by_views_only():
    first, second = torch.empty(0), torch.empty(0)
    assert _torch.storage_id(first) == _torch.storage_id(first[:]) != _torch.storage_id(second)
