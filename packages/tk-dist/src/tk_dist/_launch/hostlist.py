"""Slurm's compressed lists of hosts and of task counts."""

import re

_RANGES = r"\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\]"
_HOST = rf"(?:[\w.:-]|{_RANGES})+"


def first_host(hosts: str) -> str:
    """Return the first name of a host list.

    Examples:
        >>> first_host("rack[1-2]gpu[08,11-12],login7")
        'rack1gpu08'
    """
    match = re.fullmatch(rf"({_HOST})(?:,{_HOST})*", hosts)
    if not match:
        raise ValueError("is not a host list such as 'login7,gpu[08,11-12]'")
    return re.sub(r"\[(\d+).*?\]", r"\1", match[1])


def tasks_per_node(counts: str) -> list[int]:
    """Return the number of tasks on each node.

    Examples:
        >>> tasks_per_node("2(x3),1")
        [2, 2, 2, 1]
    """
    tasks = []
    for entry in counts.split(","):
        match = re.fullmatch(r"(\d+)(?:\(x(\d{1,6})\))?", entry)
        if not match:
            raise ValueError("is not a list of task counts such as '2(x3),1'")
        tasks += [int(match[1])] * int(match[2] or 1)
    return tasks
