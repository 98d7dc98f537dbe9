"""What holds for `Tokens`, `Files`, `Mix` and `Stream` alike."""

import json
import os
import random

import numpy as np
import pytest
from data_helpers import Noisy, draws, on_each_rank
from shards import write_shards
from streams import Resumable, plain

from tk_data import Files, Mix, Stream, Tokens

KINDS = ["tokens", "files", "mix", "stream", "replayed stream", "one lane"]
SHAPES = [(ranks, workers) for ranks in (1, 2, 3, 4, 6) for workers in range(4)]
SIZE, STEPS = 24, 9


@pytest.fixture(params=KINDS)
def dataset(request, tmp_path):
    if request.param in KINDS[3:]:
        make = plain if request.param == "replayed stream" else Resumable
        return Stream(make, lanes=1 if request.param == "one lane" else 5)
    for number, count in enumerate([150, 0, 3, 180]):
        (np.arange(count, dtype="uint16") + 1000 * number).tofile(tmp_path / f"{number}.bin")
    write_shards(tmp_path / "tar", "tar", [50, 0, 1, 45])
    tokens = Tokens(tmp_path / "*.bin", 3, dtype="uint16")
    files = Files(tmp_path / "tar", transform=lambda sample: (sample["id"], *draws()))
    mix = Mix({"t": (tokens, 2), "f": (files, 5), "n": (Noisy(7), 1)}, length=96)
    return {"tokens": tokens, "files": files, "mix": mix}[request.param]


def _collate(samples):
    return [sample.tolist() if hasattr(sample, "tolist") else sample for sample in samples]


def _collate_and_draw(samples):
    return _collate(samples), random.random()


def run(dataset, shape, state=None, *, size=SIZE, skip=0, **options):
    """Return the global batches up to `STEPS`, each with the state that a checkpoint would load."""
    options |= {"shuffle": not isinstance(dataset, Stream), "seed": 5, "num_workers": shape[1]}
    options = {"collate_fn": _collate, "drop_last": True, **options}
    ranks = []
    for loader in on_each_rank(shape[0], dataset, size, **options):
        loader.skip(skip, at_step=2)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        ranks.append([(batch, loader.state_dict()) for batch in loader.steps(STEPS)])
    join = getattr(loader, "reshard_state", lambda states, *_: states[0])
    return [
        ([item for batch, _ in step for item in batch], join([s for _, s in step], 0, 1))
        for step in zip(*ranks, strict=True)
    ]


@pytest.mark.sweep
@pytest.mark.parametrize("micro", [False, True])
def test_the_same_batches_on_any_ranks_and_workers_from_any_step(dataset, micro, request):
    options = {"micro_batch_size": 2, "collate_fn": _collate_and_draw} if micro else {}
    whole = run(dataset, (1, 0), **options)
    cases = [(shape, stop) for shape in SHAPES for stop in range(STEPS)]
    if os.environ.get("TK_FULL_SWEEP") != "1":
        rng = random.Random(request.node.name)
        cases = [(shape, rng.randrange(STEPS)) for shape in SHAPES if not shape[1]]
        cases += [((rng.choice([1, 2, 3]), rng.choice([1, 2, 3])), rng.randrange(STEPS))]
    for shape, stop in cases:
        # The states are equal too, so it does not matter which shape saved the one that is loaded.
        state = whole[stop - 1][1] if stop else None
        assert run(dataset, shape, state, **options) == whole[stop:], (shape, stop)


def test_a_skip_leaves_out_those_batches_once(dataset):
    whole, skipping = run(dataset, (1, 0)), run(dataset, (2, 0), skip=3)
    assert [batch for batch, _ in skipping[:6]] == [batch for batch, _ in whole[:2] + whole[5:]]
    for stop in (1, 2, 3):
        assert run(dataset, (3, 0), skipping[stop - 1][1], skip=3) == skipping[stop:]


def test_another_batch_size_is_told_and_repeats_nothing(dataset, caplog):
    whole = run(dataset, (1, 0))
    rest = run(dataset, (3, 0), whole[1][1], size=12)
    assert "global_batch_size=24, and is loaded with global_batch_size=12" in caplog.text
    before, after = ([repr(s) for batch, _ in part for s in batch] for part in (whole, rest[:4]))
    assert len({*before[:48], *after}) == 96
    if not isinstance(dataset, Stream):
        assert sorted(after) == sorted(before[48:96])
    assert run(dataset, (2, 0), rest[2][1], size=12) == rest[3:]
