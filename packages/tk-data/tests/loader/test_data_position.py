"""What a loop can ask about the batch that it holds."""

import pytest
from torch.utils.data import Subset

from tk_data import Loader, Mix, Stream, prefetch


def test_enumerate_resumes_also_after_a_skip():
    def run(state=None):
        loader = Loader(range(11), 2, shuffle=True, seed=0, collate_fn=list)
        loader.skip(2, at_step=7)
        if state:
            loader.load_state_dict(state)
        return [
            (epoch, number, loader.batch, batch, loader.state_dict())
            for epoch in loader.epochs(3)
            for number, batch in enumerate(loader, loader.batch)
        ]

    whole = run()
    assert [event[1] for event in whole] == [*range(6), *range(4), *range(6)]
    assert all(count == number + 1 for _, number, count, _, _ in whole)
    for done, event in enumerate(whole, 1):
        assert run(event[-1]) == whole[done:]


@pytest.mark.parametrize("wrap", [iter, prefetch])
@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True, "num_workers": 2}, {"weights": range(11)}, {"micro_batch_size": 1}],
)
def test_indices_are_those_of_the_batch_in_hand_on_this_rank(options, wrap):
    dataset = Subset(range(100, 200), range(11))
    loader = Loader(dataset, 6, seed=0, rank=1, world_size=3, collate_fn=list, **options)
    assert loader.indices is None
    for batch in wrap(loader.steps(5)):
        samples = [one for [one] in batch] if "micro_batch_size" in options else batch
        assert [100 + index for index in loader.indices] == samples


@pytest.mark.parametrize("options", [{"shuffle": True}, {"weights": range(7)}])
def test_a_mix_has_pairs_and_a_stream_has_none(options):
    sources = {"digits": "012", "letters": "abcd"}
    mix = Mix({name: (text, len(text)) for name, text in sources.items()})
    loader = Loader(mix, 3, seed=0, collate_fn=list, **options)
    for batch in loader.steps(6):
        assert [sources[name][index] for name, index in loader.indices] == batch
    stream = Loader(Stream(lambda *_: range(9)), 2)
    assert [(stream.indices, stream.batch) for _ in stream.steps(2)] == [(None, 1), (None, 2)]
