"""Objects with no state dict are saved by their attributes, and restored in place."""

import array
import dataclasses
import datetime
import decimal
import enum
import fractions
import itertools
import logging
import multiprocessing
import random
import tempfile
import threading
from collections import Counter, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from ckpt_support import bits, contents, folder, loaded, rank, restore, save, train, training
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from ranks import run_ranks
from tk_ckpt import Checkpointer, PerRank, read_checkpoint
from tk_ckpt._cli import main

Transition = namedtuple("Transition", "before action after")
Move = enum.Enum("Move", "LEFT RIGHT")


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("__total", "count", "unset")

    def __init__(self):
        self.__total, self.count = 0.0, 0

    def add(self, value):
        self.__total += value
        self.count += 1
        return self.__total / self.count


class Window(deque):
    pushes = 0


class Replay:
    def __init__(self):
        self.rows, self.at, self.rng = np.zeros((4, 2)), 0, None
        self.first_column, self.tree = self.rows[:, 0], np.zeros(3, dtype=object)
        self.meters, self.window, self.fresh = defaultdict(Slotted), Window(maxlen=2), True
        self.values = defaultdict(lambda: defaultdict(lambda: 5))
        self.lock, self.log, self.scale = threading.Lock(), logging.getLogger("x"), lambda x: 2 * x
        self.kind, self.callbacks, self.spent = Thing, [print], iter(())

    def step(self):
        self.rng = self.rng or np.random.default_rng(0)
        self.rows[self.at % 4] = value = self.scale(self.rng.random())
        self.tree[self.at % 3] = Transition(value, Move.LEFT, Thing(at=self.at))
        self.window.append(value)
        self.window.pushes += 1
        self.values[self.at % 2][self.at] += 1
        self.at += 1
        vars(self).pop("fresh", None)
        newest = max(item.after.at for item in self.tree if item)
        seen = self.first_column.sum(), sum(self.window), self.window.pushes, newest
        return *seen, self.meters[self.at % 2].add(value), sum(self.values[0].values())


def test_a_replay_buffer_goes_on_in_place_and_its_tools_stay_the_scripts(tmp_path, caplog):
    unbroken = Replay()
    for _ in range(7):
        replay = Replay()
        replay.callbacks.append(len)
        tools = replay.lock, replay.scale, replay.callbacks, replay.rows, replay.window
        with Checkpointer(tmp_path, state := {"replay": replay}) as checkpoints:
            step = checkpoints.restore()
            assert hasattr(replay, "fresh") == (step == 0)
            assert replay.step() == unbroken.step()
            checkpoints.save(step + 1)
        assert state["replay"] is replay
        now = replay.lock, replay.scale, replay.callbacks, replay.rows, replay.window
        assert list(map(id, now)) == list(map(id, tools))
    assert not caplog.messages
    assert read_checkpoint(tmp_path)["replay"].rows.tolist() == unbroken.rows.tolist()
    assert main(["show", str(tmp_path), "--all"]) == main(["diff", *[str(tmp_path)] * 2]) == 0


@pytest.mark.parametrize("length", [3, 300])
def test_counts_and_the_standard_librarys_arrays_go_on(tmp_path, length):
    def state():
        ids, tenths = itertools.count(), itertools.count(0, 0.1)
        return {"x": Thing(ids=ids, same=ids, tenths=tenths, late=None), "y": array.array("f")}

    def advance(state):
        x = state["x"]
        state["y"].extend(next(x.ids) + next(x.same) + next(x.tenths) for _ in range(length))
        x.late = (x.late or array.array("Q")) + array.array("Q", [2**64 - 1] * length)
        return state

    save(tmp_path, old := advance(state()))
    numbers = (new := state())["y"]
    restore(tmp_path, new)
    assert (numbers, new["x"].late.typecode) == (old["y"], "Q")
    assert (advance(new)["y"], new["x"].late) == (advance(old)["y"], old["x"].late)
    with pytest.raises(TypeError, match="'ids': it is a count"):
        save(tmp_path, {"ids": itertools.count()})


def _graph(length):
    nodes = [Thing(value=torch.tensor(index + length)) for index in range(length)]
    for node, following in zip(nodes, nodes[1:] + nodes[:1], strict=True):
        node.next = (following,)
    log = [length]
    return {"graph": Thing(a_current=nodes[-1], nodes=nodes, log=log, by={nodes[0]: 1}), "log": log}


@pytest.mark.parametrize(("saved", "live"), [(3, 3), (4, 1), (2, 5), (300, 1), (300, 300)])
def test_cycles_and_shared_parts_are_as_they_were(tmp_path, saved, live):
    save(tmp_path, _graph(saved))
    state = _graph(live)
    graph, log = state["graph"], state["log"]
    restore(tmp_path, state)
    assert [node.value for node in graph.nodes] == [index + saved for index in range(saved)]
    assert [node.next[0] for node in graph.nodes] == graph.nodes[1:] + graph.nodes[:1]
    assert graph.a_current is graph.nodes[-1]
    assert graph.log is log is state["log"]
    assert (log, graph.by) == ([saved], {graph.nodes[0]: 1})


@pytest.mark.parametrize("live", [0, 80])
def test_a_linked_list_of_any_length_comes_back(tmp_path, live):
    def chain(length):
        head = None
        for index in range(length):
            head = Row({"index": index, "rest": head}) if index % 2 else Thing(value=[index, head])
        return {"chain": Thing(head=head)}

    save(tmp_path, chain(2000))
    restore(tmp_path, state := chain(live))
    for holder in state["chain"], read_checkpoint(tmp_path)["chain"]:
        seen, node = [], holder.head
        while node:
            index, node = node.value.values() if type(node.value) is dict else node.value
            seen.append(index)
        assert (seen, list(vars(holder))) == (list(range(2000))[::-1], ["head"])


def test_an_object_that_the_run_has_moved_is_restored_where_it_began(tmp_path):
    def run(directory, last):
        tasks = [
            Thing(calls=0, gain=lambda k=k: k, model=torch.nn.Identity()) for k in (1, 10, 100)
        ]
        agent, seen = Thing(task=tasks[0], tasks=tasks), []
        with Checkpointer(directory, {"agent": agent, "seen": seen}) as checkpoints:
            for step in range(checkpoints.restore() + 1, last + 1):
                agent.task.calls += 1
                seen.append((agent.task.gain(), [task.calls for task in tasks]))
                agent.task = agent.tasks[step % 3]
                checkpoints.save(step)
        return seen

    for last in (1, 2):
        run(tmp_path / "stopped", last)
    assert run(tmp_path / "stopped", 5) == run(tmp_path / "whole", 5)


@pytest.mark.parametrize("width", [2, 200])
def test_many_views_of_a_models_weights_stay_views(tmp_path, width):
    def state():
        model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(150)))
        model.append(torch.nn.Linear(width, width))
        return {"model": model, "average": Thing(weights=[*model.state_dict().values()])}

    with Checkpointer(tmp_path, old := state()) as checkpoints:
        checkpoints.save(checkpoints.restore())
    restore(tmp_path, new := state())
    for one in old, new:
        one["model"][9].bias.data += 1
    assert bits(new["average"].weights) == bits(old["average"].weights)


def test_classes_that_an_object_refers_to_are_found(tmp_path, caplog):
    class Local:
        pass

    class Buffer:
        class Nested:
            pass

        def __init__(self):
            self.row, self.items = namedtuple("Own", "x"), []

        def push(self):
            self.items += [Local(), self.Nested(), self.row(1)]

    (old := Buffer()).push()
    save(tmp_path, {"buffer": old})
    restore(tmp_path, {"buffer": (new := Buffer())})
    assert ([*map(type, new.items)], caplog.messages) == ([Local, Buffer.Nested, new.row], [])


@pytest.mark.parametrize("listed", [False, True])
def test_a_model_and_an_optimizer_are_found_through_plain_objects(tmp_path, listed):
    def run(directory, last):
        parts = training()
        shadow = {p: torch.zeros_like(p) for p in parts["model"].parameters()}
        agent = Thing(inner=Thing(**parts), shadow=shadow, weights=list(shadow))
        agent.inner.agent = agent
        state = {"agent": agent} | (parts if listed else {})
        with Checkpointer(directory, state) as checkpoints:
            for step in range(checkpoints.restore(), last):
                train(parts, [step])
                for weight in agent.weights:
                    agent.shadow[weight] += weight.detach() * torch.rand(1)
                checkpoints.save(step + 1)
        assert (agent.inner.model, agent.inner.agent) == (parts["model"], agent)
        return bits([contents(parts), list(agent.shadow.values())])

    run(tmp_path / "stopped", 2)
    assert run(tmp_path / "stopped", 4) == run(tmp_path / "whole", 4)


@pytest.mark.parametrize(
    "make",
    [lambda: (x for x in "ab"), lambda: iter("ab"), lambda: multiprocessing.Pipe()[0], memoryview],
)
def test_what_is_opaque_is_refused_with_its_path_before_any_training(tmp_path, make):
    value = make(b"") if make is memoryview else make()
    state = {"env": Thing(parts=[Thing(simulator=value)])}
    for call in (lambda saver: saver.restore(), lambda saver: saver.maybe_save(1)):
        with (
            pytest.raises(TypeError, match="'env/parts/0/simulator'"),
            Checkpointer(tmp_path, state) as checkpoints,
        ):
            call(checkpoints)


def test_a_dataloader_and_an_object_that_was_something_else_are_refused(tmp_path):
    with pytest.raises(TypeError, match="'loader': a DataLoader.*tk.Loader"):
        restore(tmp_path, {"loader": DataLoader([1])})
    save(tmp_path, {"x": {"a": 1}})
    with pytest.raises(
        ValueError, match="'x' is a Thing with no state dict, but was saved as dict"
    ):
        restore(tmp_path, {"x": Thing(a=0)})


def test_a_failed_restore_leaves_an_object_as_it_was(tmp_path):
    class Failing:
        state_dict = dict

        def load_state_dict(self, state):
            if state:
                raise ZeroDivisionError

    (old := Replay()).step()
    save(tmp_path, {"replay": old, "z": Thing(state_dict=lambda: {1: 1}, load_state_dict=id)})
    with pytest.raises(ZeroDivisionError):
        restore(tmp_path, {"replay": (new := Replay()), "z": Failing()})
    assert (new.fresh, new.step()) == (True, Replay().step())


class Finalized:
    ran = False

    def __del__(self):
        Finalized.ran = True


def test_a_file_cannot_have_an_object_with_a_finalizer_built(tmp_path, caplog):
    save(tmp_path, {"items": [type("Finalized", (), {})()]})
    assert type(loaded(tmp_path, "items")[0]) is not Finalized
    assert not Finalized.ran
    assert "It gets a stand-in" in caplog.text


def test_the_standard_librarys_values_come_back(tmp_path):
    values = [datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.date(2020, 1, 2)]
    values += [datetime.timedelta(1, 2, 3), fractions.Fraction(1, 3), decimal.Decimal("0.10")]
    values += [slice(1, None), np.dtype(">f4")]
    save(tmp_path, {"values": values})
    assert bits(loaded(tmp_path, "values")) == bits(values)


@dataclasses.dataclass
class Row:
    value: object


ITEMS = st.recursive(
    st.sampled_from(
        [
            lambda r: r.random(),
            lambda r: r.choice([None, True, -(2**63), 0.5, float("nan")]),
            lambda r: "é\udc80x"[: r.randrange(4)],
            lambda r: r.randbytes(r.randrange(3)),
            lambda r: r.choice([np.float32(r.random()), np.int64(3), np.bool_(True)]),
            lambda r: np.full((r.randrange(3), 2), r.randrange(9), r.choice(["u1", "f8"])),
            lambda r: np.array(r.random()),
            lambda r: torch.full(r.choice([(), (1, 2), (2,)]), r.random(), dtype=torch.bfloat16),
            lambda r: r.choice([*Move, (), {}]),
        ]
    ),
    lambda makes: st.builds(
        lambda shape, a, b: lambda r: shape(r, a(r), b(r)),
        st.sampled_from(
            [
                lambda r, a, b: (a, b),
                lambda r, a, b: [a, b][: r.randrange(3)],
                lambda r, a, b: r.choice([{"a": a, 1: b}, {"a": a}]),
                lambda r, a, b: Transition(a, 1, b),
                lambda r, a, b: Row(a),
            ]
        ),
        makes,
        makes,
    ),
    max_leaves=4,
)


def _bits(value):
    if isinstance(value, dict | list | tuple | deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value), [(bits(key), _bits(item)) for key, item in items]
    return (Row, _bits(value.value)) if type(value) is Row else bits(value)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(ITEMS, st.sampled_from([list, tuple, deque, lambda items: dict(enumerate(items))]))
def test_many_items_of_any_shape_come_back_exactly(make, container):
    generator = random.Random(0)
    value = container([make(generator) for _ in range(300)])
    with tempfile.TemporaryDirectory() as directory:
        save(directory, {"value": value})
        assert _bits(loaded(directory, "value")) == _bits(value)


def test_many_small_like_items_are_arrays_and_not_in_the_manifest(tmp_path):
    def state(count):
        steps = (Transition(np.full(4, i), i, None if i % 9 else np.ones(4)) for i in range(count))
        things = [Thing(name=str(i), info={}, x=torch.tensor([i])) for i in range(count)]
        visits = Counter({(i, -i): i for i in range(count)})
        return {"memory": Thing(steps=deque(steps, 4000), things=things, visits=visits)}

    save(tmp_path, old := state(5000))
    assert (folder(tmp_path, 1) / "manifest.json").stat().st_size < 12_000
    steps = (new := state(0))["memory"].steps
    restore(tmp_path, new)
    for memory in new["memory"], read_checkpoint(tmp_path)["memory"]:
        assert bits([tuple(step) for step in memory.steps]) == bits(
            [*map(tuple, old["memory"].steps)]
        )
        assert bits([*map(vars, memory.things)]) == bits([*map(vars, old["memory"].things)])
        assert (memory.visits, memory.steps.maxlen) == (old["memory"].visits, 4000)
    assert new["memory"].steps is steps
    assert (type(steps[0]), type(new["memory"].things[0])) == (Transition, Thing)


def _own_environment(directory):
    save(directory, {"env": Thing(seen=[rank()] * 300)})
    restore(directory, {"env": (env := Thing())})
    return env.seen


def test_each_rank_gets_its_own_object_and_a_new_world_size_needs_a_function(tmp_path):
    assert run_ranks(_own_environment, 3, tmp_path) == [[index] * 300 for index in range(3)]
    with pytest.raises(ValueError, match=r"'env' differs by rank.*PerRank\(\.\.\., reshard"):
        restore(tmp_path, {"env": Thing()})
    marked = PerRank(env := Thing(), reshard=lambda states, rank, size: states[2])
    restore(tmp_path, {"env": marked})
    assert env.seen == [2] * 300
