"""Plain data and tensors come back exactly, or fail by name."""

import random
import tempfile

import numpy as np
import pytest
import torch
from ckpt_support import bits, every_kind_of_data, loaded, restore, save, steps_in
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tk_ckpt import Checkpointer


def test_every_kind_of_plain_data_comes_back_exactly(tmp_path):
    save(tmp_path, {"data": every_kind_of_data()})
    data = loaded(tmp_path, "data")
    assert bits(data) == bits(every_kind_of_data())
    assert data["deque"].maxlen == 3
    assert data["defaultdict"].default_factory is list
    data["array"] += 1  # It is writable.


KEYS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.binary()
    | st.text(st.characters()),
    lambda keys: st.tuples(keys, keys) | st.frozensets(keys, max_size=3),
    max_leaves=4,
)
DTYPES = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes()
VALUES = st.recursive(
    KEYS
    | st.complex_numbers()
    | arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0)),
    lambda values: st.lists(values) | st.tuples(values) | st.dictionaries(KEYS, values),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.lists(VALUES, min_size=3))
def test_any_nesting_of_plain_data_comes_back_exactly(value):
    with tempfile.TemporaryDirectory() as directory:
        save(directory, {"value": value})
        assert bits(loaded(directory, "value")) == bits(value)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_tensors_of_every_dtype_and_layout_keep_their_bits(tmp_path):
    raw = torch.randint(256, (6, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    names = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e8m0fnu", "bfloat16"]
    names += ["float16", "float64", "complex32", "complex64", "complex128", "uint16", "uint64"]
    tensors = {name: raw.view(getattr(torch, name)) for name in names if hasattr(torch, name)}
    grid = torch.arange(24.0).view(2, 3, 2, 2)
    tensors |= {
        "bool": raw > 100,
        "scalar": torch.tensor(1.5),
        "empty": torch.zeros(0, 4),
        "channels last": grid.contiguous(memory_format=torch.channels_last),
        "transposed": grid[0, :, 0].contiguous().T,
        "strided": grid.view(-1)[1::3],
        "expanded": torch.ones(1).expand(3, 2),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "in a graph": torch.ones(2, requires_grad=True) * 2,
    }
    save(tmp_path, {"tensors": tensors})
    back = loaded(tmp_path, "tensors")
    assert bits(back) == bits(tensors)
    for name in ("channels last", "transposed"):
        assert back[name].stride() == tensors[name].stride()


def test_keys_that_print_alike_stay_apart(tmp_path):
    one, two, three, four = (torch.tensor(n) for n in range(4))
    state = {"a": {1: one, "1": two, "b": {"c": three}, "b/c": four}, "__metadata__": one + 9}
    save(tmp_path, state)
    back = dict.fromkeys(state)
    restore(tmp_path, back)
    assert bits(back) == bits(state)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "value",
    [
        object(),
        print,
        iter([1]),
        random.SystemRandom(),
        torch.ones(2).max(0),
        np.array([None]),
        np.ma.array([1]),
        torch.empty(2, device="meta"),
        torch.ones(2).as_subclass(Subclass),
        {torch.ones(1)},
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_types_fail_at_save_by_name_and_nothing_is_written(tmp_path, value):
    state = {"notes": {"deep": [0, value]}}
    with Checkpointer(tmp_path, state) as checkpoints:
        with pytest.raises(TypeError, match="Cannot save 'notes/deep/1"):
            checkpoints.save(1)
        state["notes"] = None
        checkpoints.save(2)
    assert steps_in(tmp_path) == [2]


def test_data_that_holds_itself_fails_by_name_and_the_deepest_allowed_comes_back(tmp_path):
    loop = []
    loop += [loop, loop]
    with pytest.raises(ValueError, match="'loop/0.*contains itself"):
        save(tmp_path, {"loop": loop})
    deep = torch.ones(1)
    for _ in range(100):
        deep = {"in": deep}
    save(tmp_path, {"deep": deep})
    assert bits(loaded(tmp_path, "deep")) == bits(deep)
    with pytest.raises(ValueError, match="more than 100 levels"):
        save(tmp_path, {"deep": [deep]})


def test_containers_and_tensors_change_in_place_and_other_values_are_rebound(tmp_path):
    save(tmp_path, {"d": {"w": torch.ones(2), "log": [1], "n": 3}, "t": torch.ones(1), "n": (1, 2)})
    weight, log, tensor = torch.nn.Parameter(torch.zeros(2)), [7, 8], torch.zeros(1)
    data = {"stale": 0, "log": log, "w": weight}
    state = {"d": data, "t": tensor, "n": ()}
    restore(tmp_path, state)
    assert state["d"] is data
    assert state["t"] is tensor
    assert list(data) == ["w", "log", "n"]
    assert data["w"] is weight
    assert (weight.tolist(), log, tensor.item(), state["n"]) == ([1, 1], [1], 1, (1, 2))


def test_one_live_object_in_two_places_does_not_merge_two_saved_values(tmp_path):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    saved = {"best": {"weight": torch.full((1, 1), 5.0)}, "model": model, "lists": [[1], [2]]}
    save(tmp_path, saved)
    model = torch.nn.Linear(1, 1, bias=False)
    state = {"best": model.state_dict(), "model": model, "lists": [[]] * 2}
    restore(tmp_path, state)
    assert (model.weight.item(), state["best"]["weight"].item()) == (1, 5)
    assert state["lists"] == [[1], [2]]


def test_the_snapshot_is_of_the_moment_of_save_and_restored_tensors_are_their_own(tmp_path):
    state = {"t": torch.zeros(3_000_000), "a": np.zeros(5), "log": [0]}
    with Checkpointer(tmp_path, state) as checkpoints:
        checkpoints.save(1)
        state["t"] += 1
        state["a"] += 1
        state["log"].append(1)
        state.update(t=None, a=None)
        checkpoints.restore()
        first = dict(state)
        state.update(t=torch.ones(3_000_000), a=np.ones(5))
        checkpoints.save(1)
    assert (first["t"].sum().item(), first["a"].sum(), first["log"]) == (0, 0, [0])
    first["t"].resize_(4_000_000)  # Only memory that torch owns can do this.
