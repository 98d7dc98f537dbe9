import logging
import os

import pytest

import tk_log._base.secrets
import tk_log._journal
import tk_log._logging
import tk_log._run.run

# Before any process is started: Weights & Biases must never reach for the network.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    """Give each test the state of a new process, whatever the last one left open."""
    for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"):
        monkeypatch.delenv(name, raising=False)
    yield
    for run in reversed(list(tk_log._run.run._open_runs.values())):
        run.close()
    tk_log._journal.journals.clear()
    tk_log._base.secrets._known.clear()
    tk_log._logging._files.clear()
    tk_log._logging._level = None
    tk_log._logging._install()
    assert logging.getLogger().level == logging.WARNING
