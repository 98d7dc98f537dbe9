"""`@pytest.mark.gpus(n)` skips without n GPUs, or fails if TK_REQUIRE_GPUS promised them."""

import os

import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "gpus(count): needs that many CUDA devices")
    promised, found = int(os.environ.get("TK_REQUIRE_GPUS", "0")), torch.cuda.device_count()
    if found < promised:
        raise pytest.UsageError(f"TK_REQUIRE_GPUS={promised}, but torch sees {found} GPUs.")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpus"):
        if torch.cuda.device_count() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} GPUs")
