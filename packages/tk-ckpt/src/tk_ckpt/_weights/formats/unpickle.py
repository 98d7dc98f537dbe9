"""An interpreter for pickles that can only build data.

It imports nothing and calls nothing that a file names. `pickle.Unpickler` with a strict
`find_class` would not do: it still sets items and attributes on any object, and sizes its
memo by a number from the file.
"""

import pickletools
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

from tk_ckpt._weights.formats.rebuild import Placeholder, call, look_up, set_state

MAX_DEPTH = 200
# Hashing a tuple visits all that it holds, each time.
MAX_KEY_ITEMS = 1000
# Shared references let a few bytes stand for any number of items.
MAX_EXTRA_ITEMS = 10_000_000

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8", "NONE"),
}
_EMPTY = {"EMPTY_TUPLE": tuple, "EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_SIZED = (str, bytes, bytearray, tuple, list, dict)


class Unpickler:
    """Reads one pickle from `stream`, whose `read(n)` must not allocate more than it returns."""

    def __init__(self, stream: Any, persistent_load: Callable[[Any], Any]) -> None:
        self.stream, self.persistent_load = stream, persistent_load
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        # By id: a placeholder that turned out to be a dict, say, and that dict.
        self.replaced: dict[int, tuple[Placeholder, Any]] = {}
        # By id: a container's depth, its items at all depths, and itself, so the id stays taken.
        self.extents: dict[int, tuple[int, int, Any]] = {}
        self.copied = 0

    def load(self) -> Any:
        for opcode, argument, _ in pickletools.genops(self.stream):
            if opcode.name in _LITERALS:
                self.stack.append(argument)
            else:
                self.execute(opcode.name, argument)
        return self.stack.pop()

    def execute(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                value = self.memo[argument]
                stack.append(self.replaced[id(value)][1] if id(value) in self.replaced else value)
            case "MARK":
                self.marks.append(len(stack))
            case _ if name in _EMPTY:
                stack.append(_EMPTY[name]())
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = self.pop_marked() if name == "TUPLE" else self.pop(int(name[-1]))
                stack.append(self.holding(tuple(items), items))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":  # The last has keyword arguments too.
                self.call(*self.pop(3 if name == "NEWOBJ_EX" else 2)[:2])
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "BINPERSID":
                stack.append(self.persistent_load(stack.pop()))
            case "SETITEM" | "SETITEMS":
                items = self.pop(2) if name == "SETITEM" else self.pop_marked()
                pairs = zip(self.keys(items[::2]), items[1::2], strict=True)
                target = self.holding(self.target(dict), items)
                for key, value in pairs:
                    target[key] = value
            case "APPEND" | "APPENDS":
                items = self.pop(1) if name == "APPEND" else self.pop_marked()
                self.holding(self.target(list, deque), items).extend(items)
            case "ADDITEMS":
                items = self.pop_marked()
                self.holding(self.target(set), items).update(self.keys(items))
            case "FROZENSET":
                items = self.pop_marked()
                stack.append(self.holding(frozenset(self.keys(items)), items))
            case "BUILD":
                self.build(stack.pop())
            case "GLOBAL":
                stack.append(look_up(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(look_up(*self.pop(2)))
            case "OBJ":  # An instance of one of Python 2's old-style classes.
                kind, *items = self.pop_marked()
                self.call(kind, self.holding(tuple(items), items))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self.pop_marked()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"it uses the pickle instruction {name}, which is not supported")

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def pop_marked(self) -> list[Any]:
        return self.pop(len(self.stack) - self.marks.pop())

    def holding(self, container: Any, items: Collection[Any]) -> Any:
        """Note that `container` holds `items` too, and refuse it if it outgrows the limits."""
        extents = self.extents
        depth, count, _ = extents.get(id(container), (1, 0, None))
        count += len(items)
        for item in items:
            if inner := extents.get(id(item)):
                depth, count = max(depth, inner[0] + 1), count + inner[1]
        if depth > MAX_DEPTH:
            raise ValueError(f"its data is nested more than {MAX_DEPTH} levels deep")
        if count > MAX_EXTRA_ITEMS:
            self.check_growth(count)
        # Nothing walks into a placeholder, so the size of what it holds is harmless.
        extents[id(container)] = depth, 0 if type(container) is Placeholder else count, container
        return container

    def check_growth(self, count: int) -> None:
        # An array's bytes are copied up to three times on their way out of a pickle.
        if count > MAX_EXTRA_ITEMS + 4 * self.stream.tell():
            raise ValueError(f"its data repeats itself into over {MAX_EXTRA_ITEMS:,} items")

    def copying(self, values: Collection[Any]) -> None:
        """Count what a call may copy, since a file can pass one value any number of times."""
        self.copied += sum([len(value) if isinstance(value, _SIZED) else 1 for value in values])
        self.check_growth(self.copied)

    def keys(self, keys: Any) -> Any:
        for key in keys:
            if id(key) in self.extents and self.extents[id(key)][1] > MAX_KEY_ITEMS:
                raise ValueError(f"it has a key made of more than {MAX_KEY_ITEMS} items")
        return keys

    def target(self, *kinds: type) -> Any:
        """Return the container to fill. An unknown subclass of one becomes a plain one."""
        if type(self.stack[-1]) is Placeholder:
            self.replace(kinds[0]())
        if not isinstance(self.stack[-1], kinds):
            raise ValueError(f"its pickle writes into a {type(self.stack[-1]).__name__}")
        return self.stack[-1]

    def replace(self, value: Any) -> None:
        self.replaced[id(self.stack[-1])] = self.stack[-1], value
        self.stack[-1] = value

    def call(self, function: Any, arguments: Any) -> None:
        if type(function) is not Placeholder or type(arguments) is not tuple:
            raise ValueError(f"its pickle calls a {type(function).__name__}")
        self.copying(arguments)
        result = call(function.name, arguments, self.keys)
        if isinstance(result, Placeholder | dict | set | frozenset | deque) and arguments:
            self.holding(result, arguments)
        self.stack.append(result)

    def build(self, state: Any) -> None:
        target = self.stack[-1]
        self.copying(state if type(state) is tuple else [state])
        if type(target) is Placeholder:
            if (result := set_state(self.holding(target, [state]), state)) is not target:
                self.replace(result)
        elif type(target) in (Namespace, SimpleNamespace):
            vars(self.holding(target, [state])).update(dict.items(state))
        elif type(target) is OrderedDict and type(state) is dict and "_metadata" in state:
            # The modules' versions. Any other attribute could hide a method.
            target._metadata = state["_metadata"]  # type: ignore[attr-defined]
