import pytest


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """Three ranks cannot share a GPU; tests/gpu covers CUDA."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
