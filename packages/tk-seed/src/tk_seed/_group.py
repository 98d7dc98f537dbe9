"""The `group=` argument."""

import torch.distributed as dist


def check_group(group: object) -> None:
    if group is None or isinstance(group, dist.ProcessGroup):
        return
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {dist.get_rank()} is not in group=. Pass each rank its own group.")
    raise TypeError(
        f"group= is a {type(group).__name__}, but it must be a process group, such as "
        'mesh["dp"].get_group().'
    )
