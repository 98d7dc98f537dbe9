"""A restart compares the steps that it redoes. tests/integration has the planted faults."""

import contextlib
import logging

import pytest
import torch
from ckpt_support import messages, rank, steps_in, train, training
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ranks import run_ranks
from tk_ckpt import Checkpointer

SAME = "Checked the restart: steps 11, 12, 14 have the same bits as before it."


def _attempt(directory, last=15, odd_from=99, wrap=lambda model: model, seed=0):
    """Crash after step `last`, and return the check's verdicts. One rank's batches may be odd."""
    state = training(seed, wrap=wrap)
    with (
        messages(logging.INFO) as logged,
        contextlib.suppress(ZeroDivisionError),
        Checkpointer(directory, state, every_steps=10) as checkpoints,
    ):
        for step in range(checkpoints.restore() + 1, last + 1):
            is_last_rank = rank() == (2 if torch.distributed.is_initialized() else 0)
            train(state, [step + 1000 * (step >= odd_from and is_last_rank)])
            checkpoints.maybe_save(step)
        checkpoints.wait()
        raise ZeroDivisionError
    return [
        text for text in logged if any(w in text for w in ("same bits as", "differs", "checked"))
    ]


def _verdicts(directory, **options):
    assert _attempt(directory, **options) == []
    same = _attempt(directory, last=19, **options)
    differs = _attempt(directory, odd_from=13, **options)
    assert _attempt(directory, odd_from=13, **options) == []  # It has nothing to compare with.
    if rank() == 0:
        assert same == [SAME]
        [text] = differs
        for part in ("Step 14 differs", "in 'model'", "tk-ckpt drill"):
            assert part in text
    else:
        assert same == differs == []


def test_it_says_once_whether_the_bits_are_the_same(tmp_path):
    _verdicts(tmp_path)


def test_it_does_in_a_bucket(url):
    _verdicts(url)


def _on_ranks(root):
    _verdicts(root / "ddp", wrap=lambda m: DistributedDataParallel(m, find_unused_parameters=True))
    if hasattr(torch.cpu.Stream, "record_event"):  # FSDP2 needs that on the CPU.
        _verdicts(root / "fsdp", wrap=fully_shard)


def test_it_does_on_ranks_and_starts_anew_on_another_world_size(tmp_path):
    run_ranks(_on_ranks, 3, tmp_path)
    [text] = _attempt(tmp_path / "ddp")
    assert "not checked" in text
    assert "world_size was 3 and is 1" in text
    assert _attempt(tmp_path / "ddp") == [SAME]


def test_it_speaks_of_the_steps_that_were_redone_and_of_no_others(tmp_path):
    _attempt(tmp_path, last=10)
    assert _attempt(tmp_path) == []
    assert _attempt(tmp_path, last=11) == [SAME.replace("steps 11, 12, 14 have", "step 11 has")]
    assert _attempt(tmp_path, last=25) == [SAME]


def test_a_checkpoint_is_still_checked_if_the_next_never_appeared(tmp_path):
    _attempt(tmp_path, last=23)
    (tmp_path / "step-000000020").rename(tmp_path / "lost")
    assert _attempt(tmp_path, last=19) == [SAME.replace("14", "14, 18")]


def test_a_restart_that_saves_its_first_step_again_is_still_checked(tmp_path):
    _attempt(tmp_path)
    with messages(logging.INFO) as logged, Checkpointer(tmp_path, state := training()) as resumed:
        resumed.save(resumed.restore(), {"accuracy": 0.5})
        for step in range(11, 15):
            train(state, [step])
            resumed.maybe_save(step)
    assert SAME in logged


def test_a_script_that_was_mended_after_a_nan_is_not_told_that_it_differs(tmp_path):
    _attempt(tmp_path, last=10)
    state = training()
    with pytest.raises(FloatingPointError), Checkpointer(tmp_path, state) as checkpoints:  # noqa: PT012
        for step in range(checkpoints.restore() + 1, 16):
            state["model"][3].bias.data.mul_(torch.nan if step == 13 else 1)
            train(state, [step])
            checkpoints.maybe_save(step)
    assert _attempt(tmp_path) == [SAME.replace(", 14", "")]


def test_the_record_of_another_run_is_not_used(tmp_path):
    _attempt(tmp_path / "a")
    _attempt(tmp_path / "b", seed=1)
    (tmp_path / "b" / "fingerprints.json").replace(tmp_path / "a" / "fingerprints.json")
    assert _attempt(tmp_path / "a") == []


@pytest.mark.parametrize(
    "junk", [b"", b'{"version": 1, "checkpoints": [3]}', b"[" * 10**5, None], ids=range(4)
)
def test_a_record_that_cannot_be_read_or_written_fails_no_job(tmp_path, junk):
    _attempt(tmp_path)
    (record := tmp_path / "fingerprints.json").unlink()
    record.mkdir() if junk is None else record.write_bytes(junk)
    assert _attempt(tmp_path) == []
    assert _attempt(tmp_path, last=20) == ([] if junk is None else [SAME])
    assert steps_in(tmp_path) == [10, 20]
