"""Host lists are read as `scontrol show hostnames` reads them."""

import random

from tk_dist._launch.launchers import first_host


def ranges(rng):
    width = rng.choice([1, 1, 2, 3, 5])
    starts = [rng.randrange(120) for _ in range(rng.randint(1, 3))]
    parts = [
        f"{start:0{width}}" + rng.choice(["", f"-{start + rng.randrange(4):0{width}}"])
        for start in starts
    ]
    return f"[{','.join(parts)}]"


def host(rng):
    name = rng.choice(["gpu", "login7", "a100-", "nid00", "node_b", "r.x", "10.0.0."])
    if rng.random() < 0.25:
        return name + rng.choice(["1", "08", "9.cluster.example"])
    return name + ranges(rng) + rng.choice(["", "", "n" + ranges(rng), "-c" + ranges(rng)])


def test_the_first_host_of_generated_lists_is_the_one_that_scontrol_prints(slurm):
    rng = random.Random(0)
    lists = [",".join(host(rng) for _ in range(rng.randint(1, 4))) for _ in range(300)]
    script = 'for hosts; do scontrol show hostnames "$hosts" | sed -n 1p; done'
    expected = slurm.run("sh", "-c", script, "sh", *lists).stdout.split()
    assert [first_host(hosts) for hosts in lists] == expected
