import torch

from tk_data import _torch


def test_the_private_names_of_torch_exist_and_collate_as_expected():
    assert _torch.default_collate_fn_map[torch.Tensor] is _torch.collate_tensor_fn
    assert _torch.collate([(1,), (2,)], collate_fn_map={int: lambda batch, **_: sum(batch)}) == [3]
