"""Reading a config from any mapping or namespace, with numbers and booleans as text too."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")


def read_config(config: Any, what: str) -> dict[str, Any]:
    """Return the entries of a mapping or namespace that are not `None`."""
    if hasattr(config, "keys"):
        entries = {key: config[key] for key in config.keys()}  # noqa: SIM118
    elif dataclasses.is_dataclass(config):
        entries = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    elif hasattr(config, "_asdict"):
        entries = config._asdict()
    elif hasattr(config, "model_dump"):  # pydantic
        entries = config.model_dump()
    elif config is None or isinstance(config, Iterable | float | int | os.PathLike):
        raise TypeError(f"{what} must be a mapping or a namespace, not {config!r}.")
    else:
        # Not vars(), which misses class attributes and properties.
        entries = {key: getattr(config, key) for key in dir(config) if not key.startswith("_")}
        entries = {key: value for key, value in entries.items() if not callable(value)}
    return {str(key): value for key, value in entries.items() if not _is_none(value)}


def _is_none(value: Any) -> bool:
    # YAML leaves "None" as text, and argparse leaves both spellings as text.
    return value is None or (isinstance(value, str) and value in ("None", "null"))


def check_keys(entries: Iterable[str], known: Collection[str], what: str) -> None:
    for key in entries:
        if key not in known:
            raise ValueError(f"Unknown key {key!r} in {what}. The keys are {sorted(known)}.")


def number(value: Any, key: str) -> float:
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if not math.isnan(result := float(value)):
                return result
    raise ValueError(f"{key} must be a number, such as 0.5 or 1e-3, not {value!r}.")


def non_negative(value: Any, key: str) -> float:
    result = number(value, key)
    if not 0 <= result < math.inf:
        raise ValueError(f"{key} must be finite and at least 0, not {value!r}.")
    return result


def count(value: Any, key: str) -> int:
    result = non_negative(value, key)
    if not result.is_integer():
        raise ValueError(f"{key} must be a whole number, not {value!r}.")
    return int(result)


def flag(value: Any, key: str) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ValueError(f"{key} must be true or false, not {value!r}.")
    return word in _TRUE


def is_list(value: Any) -> bool:
    is_single = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not is_single


def as_list(value: Any) -> list[Any]:
    """Return the items of a list, of text such as `"(0.9, 0.95)"`, or a lone value."""
    if isinstance(value, str):
        return re.findall(r"[^\s,()\[\]]+", value)
    return list(value) if is_list(value) else [value]


def option(value: Any, key: str, default: Any) -> Any:
    """Return an optimizer's option as plain Python data of its default's kind."""
    if key in ("lr", "weight_decay"):
        return non_negative(value, key)
    if isinstance(default, bool) or key in ("foreach", "fused"):
        return flag(value, key)
    if isinstance(default, tuple) or key == "betas":
        items = as_list(value)
        if isinstance(default, tuple) and len(items) != len(default):
            raise ValueError(f"{key} takes {len(default)} numbers, as in {default}, not {value!r}.")
        return tuple(None if _is_none(item) else number(item, key) for item in items)
    if isinstance(default, float):
        return number(value, key)
    return _plain(number(value, key) if isinstance(default, int) else value, key)


def _plain(value: Any, key: str) -> Any:
    """Convert a value whose kind no default shows. `max_iter=20` must stay an integer."""
    if is_list(value):
        return tuple(_plain(item, key) for item in value)
    if str(value).lower() in ("true", "false"):
        return flag(value, key)
    with contextlib.suppress(ValueError):
        return int(found) if (found := number(value, key)).is_integer() else found
    return value
