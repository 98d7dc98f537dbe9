"""Configs as plain JSON data that is the same in every process, and their differences."""

import argparse
import contextlib
import dataclasses
import enum
import functools
import json
import math
import os
import re
import sys
import types
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from tk_log._base import secrets
from tk_log._common.text import printable

_MAX_DEPTH = 50
_VARIABLE = re.compile(r"\$\{\s*(?:oc\.)?env\s*:\s*(\w*)")
_INERT = "\ue000"  # Stands in for "${", so that OmegaConf sees plain text.


def plain_config(config: object) -> dict[str, Any]:
    """Return a config as JSON data, with its secrets masked."""
    plain = _plain(config, ())
    if not isinstance(plain, dict) and hasattr(config, "__dict__"):
        plain = _plain({k: v for k, v in vars(config).items() if not k.startswith("_")}, ())
    if not isinstance(plain, dict):
        raise TypeError(
            "config must be a mapping, a Namespace, a dataclass or an OmegaConf config; "
            f"got {type(config).__name__}."
        )
    # Twice, since a key may hold a copy of a secret that is named further down.
    return dict(_masked(_masked(plain, ""), ""))


def _masked(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_masked(item, name) for item in value]
    if isinstance(value, dict):
        # All that is under a name such as `secrets` is one. `token` may head a model's options.
        if secrets.is_secret(name, "text") and not name.lower().endswith("token"):
            return {key: _masked(item, name) for key, item in value.items()}
        return {key: _masked(item, f"{name}.{key}") for key, item in value.items()}
    if secrets.is_secret(name, value):
        variable = _VARIABLE.match(str(value))
        return secrets.remember(os.environ.get(variable[1], "") if variable else str(value))
    return secrets.mask(value) if isinstance(value, str) else value


def _plain(value: Any, path: tuple[str, ...]) -> Any:
    if len(path) > _MAX_DEPTH:
        raise ValueError(
            f"The config is nested more than {_MAX_DEPTH} deep under {path[0]!r}; "
            "does it contain itself?"
        )
    value = _unwrapped(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        items = ((_text(_plain(key, (*path, "*"))), item) for key, item in value.items())
        return {key: _plain(item, (*path, key)) for key, item in items}
    if isinstance(value, Set):  # Its order differs between processes.
        return sorted((_plain(item, (*path, "*")) for item in value), key=json.dumps)
    if isinstance(value, Sequence) and not isinstance(value, bytes | range):
        return [_plain(item, (*path, str(index))) for index, item in enumerate(value)]
    if hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', None) or 'builtins'}.{value.__qualname__}"
    # An address differs between processes too.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def _unwrapped(value: Any) -> Any:
    """Return the built-in value or container that a value stands for, if there is one."""
    omegaconf = sys.modules.get("omegaconf")
    if isinstance(value, type):
        return value
    if isinstance(value, enum.Enum):
        return _unwrapped(value.value)
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        return _resolved(omegaconf.OmegaConf, value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    for method in ("tolist", "_asdict", "model_dump"):  # Arrays, named tuples, pydantic.
        if hasattr(type(value), method):
            return getattr(value, method)()
    return value


def _resolved(omega: Any, config: Any) -> Any:
    """Resolve an OmegaConf config if that can be done, but read no environment variable."""

    def rewritten(value: Any, change: Callable[[str], str]) -> Any:
        if isinstance(value, dict):
            return {key: rewritten(item, change) for key, item in value.items()}
        if isinstance(value, list):
            return [rewritten(item, change) for item in value]
        return change(value) if isinstance(value, str) else value

    def disarm(text: str) -> str:
        return text.replace("${", _INERT) if _VARIABLE.search(text) else text

    with contextlib.suppress(Exception):  # A resolver of the user's may raise anything.
        root = config._get_root()  # A section may refer to keys outside it.
        copy = omega.create(rewritten(omega.to_container(root), disarm))
        omega.copy_cache(root, copy)  # Hydra's `${now:...}` must not be read again.
        section = omega.select(copy, config._get_full_key(None))
        resolved = omega.to_container(section, resolve=True)
        return rewritten(resolved, lambda text: text.replace(_INERT, "${"))
    return omega.to_container(config)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def differences(configs: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return the dotted keys on which configs disagree, with each one's value as printable text."""
    found: dict[str, list[str]] = {}
    unset = object()
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [config.get(key, unset) for config in configs]
        if all(value == values[0] for value in values):
            continue
        sections: list[Any] = [{} if value is unset else value for value in values]
        if all(isinstance(section, dict) for section in sections) and any(sections):
            found |= {f"{printable(key)}.{k}": shown for k, shown in differences(sections).items()}
        else:
            found[printable(key)] = [
                "(not set)" if value is unset else printable(json.dumps(value, ensure_ascii=False))
                for value in values
            ]
    return found
