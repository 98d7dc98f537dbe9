"""Having this file also makes pytest put its folder, with `data_helpers`, on the path."""

import os
import zlib

import pytest

from object_store import bucket, minio, proxy  # noqa: F401

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or its import asks the network for a newer version.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, request, monkeypatch):
    """Keep each test's default data cache apart from the others' and from the user's."""
    name = f"cache-{zlib.crc32(request.node.nodeid.encode())}"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / name))
    monkeypatch.delenv("TK_DATA_CACHE_GB", raising=False)
