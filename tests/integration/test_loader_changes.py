"""A loader's changes in mid-run, through real checkpoints and with a scheduler."""

import contextlib
import itertools

import pytest
import torch

import tk_all as tk


@pytest.mark.parametrize("names", list(itertools.permutations(["data", "loader"])))
def test_a_list_that_is_the_dataset_and_grows_resumes_in_either_order(names, tmp_path):
    def attempt(folder, last_step=None):
        data, seen = list(range(6)), []
        loader = tk.Loader(data, 2, shuffle=True, seed=0, collate_fn=list)
        state = {name: {"data": data, "loader": loader}[name] for name in names}
        with tk.Checkpointer(tmp_path / folder, state) as checkpoints:
            checkpoints.restore()
            for epoch in loader.epochs(3):
                for batch in loader:
                    seen.append(batch)
                    if loader.step == last_step:
                        checkpoints.save(loader.step)
                        return seen
                data.extend([100 + epoch, 200 + epoch])
        return seen

    assert attempt("broken", 5) + attempt("broken", 7) + attempt("broken") == attempt("unbroken")


def test_a_doubled_batch_keeps_the_samples_and_the_schedule_in_their_epochs(tmp_path):
    def attempt(size, last_step=None):
        loader = tk.Loader(range(40), size, shuffle=True, seed=0, collate_fn=list)
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        config = {"policy": "Cosine", "epochs": 3}
        scheduler = tk.build_lr_scheduler(optimizer, config, len(loader))
        state, steps = {"loader": loader, "optimizer": optimizer, "scheduler": scheduler}, []
        with tk.Checkpointer(tmp_path, state) as checkpoints:
            checkpoints.restore()
            for _ in loader.epochs(3):
                for batch in loader:
                    steps.append((batch, optimizer.param_groups[0]["lr"]))
                    optimizer.step()
                    scheduler.step()
                    if loader.step == last_step:
                        checkpoints.save(loader.step)
                        return steps
        return steps

    large = attempt(8)  # Saves nothing.
    attempt(4, last_step=14)  # 56 samples, as in 7 large batches.
    assert attempt(8, last_step=16) + attempt(8) == large[7:]


def beside(a, b):
    for _ in a.epochs(3):
        yield from zip(a, b, strict=False)
        yield "evaluation"


def alone(a, b):
    for _ in range(b.step, 6):
        yield next(iter(b))


def warm_up_then_steps(a, b):
    if a.step < 3:
        yield from itertools.islice(a, 3 - a.step)
    yield from a.steps(7)


def peek_after_the_restore(a, b):
    next(iter(a), None)
    for _ in range(a.epoch, 2):
        yield from a


def peek_after_each_epoch(a, b):
    for epoch in a.epochs(2):
        yield from a
        yield epoch, next(iter(a)), a.step


@pytest.mark.parametrize(
    "loop", [beside, alone, warm_up_then_steps, peek_after_the_restore, peek_after_each_epoch]
)
def test_loops_that_are_left_early_resume_from_every_checkpoint(loop, tmp_path):
    def attempt(folder, peeks):
        a, b = (tk.Loader(range(n), 2, shuffle=True, seed=n, collate_fn=list) for n in (8, 40))
        for _ in range(peeks):
            next(iter(a)), next(iter(b))
        with tk.Checkpointer(tmp_path / folder, {"a": a, "b": b}) as checkpoints:
            done = checkpoints.restore()
            for step, event in enumerate(loop(a, b), done + 1):
                checkpoints.save(step)
                yield event

    whole = list(attempt("unbroken", 0))
    batches = [str(event) for event in whole if event != "evaluation"]
    assert len(set(batches)) == len(batches) or loop not in (beside, alone)
    for event in whole:
        with contextlib.closing(attempt("broken", 3)) as events:
            assert next(events) == event


def test_an_unseeded_split_is_refused_on_a_resume(tmp_path):
    def attempt(seed, steps):
        seed = tk.seed_everything(seed)
        train, _ = torch.utils.data.random_split(range(100), [80, 20])
        loader = tk.Loader(train, 8, shuffle=True)
        with tk.Checkpointer(tmp_path, {"loader": loader}) as checkpoints:
            checkpoints.restore()
            for _ in loader.steps(steps):
                checkpoints.save(loader.step)
        return seed

    first = attempt(None, 2)
    with pytest.raises(ValueError, match="split or ordered in another way"):
        attempt(None, 4)
    assert tk.read_checkpoint(tmp_path).step == 2
    attempt(first, 4)
    assert tk.read_checkpoint(tmp_path).step == 4


@pytest.mark.parametrize("stop", [3, 4, 6])
def test_the_last_save_of_a_job_lets_a_longer_one_go_on(stop, tmp_path):
    def attempt(folder, steps):
        a, b = (tk.Loader(range(n), 2, shuffle=True, seed=n, collate_fn=list) for n in (8, 40))
        with tk.Checkpointer(tmp_path / folder, {"a": a, "b": b}) as checkpoints:
            checkpoints.restore()
            for _ in a.epochs(3):
                for pair in zip(a, b, strict=False):
                    if a.step > steps:  # This has taken one more batch of each.
                        return
                    yield pair
                    checkpoints.maybe_save(a.step)

    assert [*attempt("extended", stop), *attempt("extended", 12)] == list(attempt("unbroken", 12))


def short_epochs(folder, counted, step_of):
    loader = tk.Loader(range(40), 2, shuffle=True, seed=0, collate_fn=list)
    with tk.Checkpointer(folder, {"loader": loader}) as checkpoints:
        done = checkpoints.restore()
        for epoch in loader.epochs(4) if counted else range(done, 4):
            batches = list(itertools.islice(loader, 3))
            checkpoints.save(step_of(epoch, loader))
            checkpoints.wait()
            yield batches


@pytest.mark.parametrize("counted", [False, True])
def test_short_epochs_resume_from_saves_that_count_them(counted, tmp_path, caplog):
    for batches in short_epochs(tmp_path / "unbroken", counted, lambda epoch, _: epoch + 1):
        attempt = short_epochs(tmp_path / "broken", counted, lambda epoch, _: epoch + 1)
        with contextlib.closing(attempt):
            assert next(attempt) == batches
    assert not [record for record in caplog.records if record.name == "tk.data"]


@pytest.mark.parametrize("counted", [False, True])
def test_a_save_that_was_taken_for_a_stop_gets_one_notice(counted, tmp_path, caplog):
    list(short_epochs(tmp_path, counted, lambda _, loader: loader.step))
    (notice,) = (record.message for record in caplog.records if record.name == "tk.data")
    assert "followed batch 3" in notice
