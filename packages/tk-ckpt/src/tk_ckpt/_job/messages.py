"""What ranks send each other at a meeting. Equal texts travel once, and are parsed once."""

import builtins
import json
from collections.abc import Iterable
from typing import Any

Message = dict[str, str]  # JSON texts: a value, an error, or the sections of a value.
Held = list[tuple[Any, list[int]]]  # Versions of an item, each with the ranks that have it.

_VALUE, _ERROR, _SECTION = "=", "!", "."


class Sections(dict[str, Any]):
    """A dict whose values travel apart, for when some are the same on many ranks.

    Equal values arrive as one object, so rank 0 can tell them by `id` and must not change them.
    """

    def add_table(self, kind: str, table: dict[str, Any]) -> None:
        """Add items that are named by their places, as a section for each entry of the state."""
        for name, item in table.items():
            self.setdefault(f"{kind} {name.partition('/')[0]}", {})[name] = item


def joined_table(reports: list[Any], kind: str) -> dict[str, Held]:
    """Undo `add_table` for all ranks, and look at a section that many have sent only once."""
    sections: dict[int, tuple[dict[str, Any], list[int]]] = {}
    for rank, report in enumerate(reports):
        for key, section in report.items():
            if key.startswith(f"{kind} "):
                sections.setdefault(id(section), (section, []))[1].append(rank)
    table: dict[str, Held] = {}
    for section, ranks in sections.values():
        for name, item in section.items():
            table.setdefault(name, []).append((item, ranks))
    return table


def write(values: Iterable[Any]) -> list[Message]:
    texts: dict[int, str] = {}

    def text(value: Any) -> str:
        if id(value) not in texts:
            texts[id(value)] = json.dumps(value, separators=(",", ":"))
        return texts[id(value)]

    return [
        {_SECTION + key: text(item) for key, item in value.items()}
        if isinstance(value, Sections)
        else {_VALUE: text(value)}
        for value in list(values)  # The list keeps them alive, and so their ids apart.
    ]


def write_error(error: Exception, rank: int | None) -> Message:
    """Describe an exception by its nearest built-in type, as nothing is pickled."""
    kinds = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    kind = next(kind for kind in kinds if not issubclass(kind, UnicodeError | ExceptionGroup))
    code = error.errno if isinstance(error, OSError) else None
    text = str(error).removeprefix(f"[Errno {code}] ")
    text += "" if rank is None else f" (on rank {rank})"
    return {_ERROR: json.dumps([kind.__name__, [text] if code is None else [code, text]])}


def first_error(messages: list[Message]) -> Message | None:
    return next((message for message in messages if _ERROR in message), None)


def read(messages: list[Message]) -> list[Any]:
    """Return the messages' values, or raise the first error among them."""
    if failed := first_error(messages):
        kind, arguments = json.loads(failed[_ERROR])
        raise getattr(builtins, kind)(*arguments)
    distinct = {text for message in messages for text in message.values()}
    parsed = {text: json.loads(text) for text in distinct}
    return [
        parsed[message[_VALUE]]
        if _VALUE in message
        else Sections({key[1:]: parsed[text] for key, text in message.items()})
        for message in messages
    ]


def bundle(messages: list[Message]) -> str:
    """Join messages into one text: a line that numbers their texts, and a line for each text."""
    numbers: dict[str, int] = {}
    contents = [
        {key: numbers.setdefault(text, len(numbers)) for key, text in message.items()}
        for message in messages
    ]
    return "\n".join([json.dumps(contents, separators=(",", ":")), *numbers])


def unbundle(bundled: str) -> list[Message]:
    contents, *texts = bundled.split("\n")
    return [{key: texts[n] for key, n in message.items()} for message in json.loads(contents)]
