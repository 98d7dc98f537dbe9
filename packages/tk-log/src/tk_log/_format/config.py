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

_VARIABLE = re.compile(r"\$\{\s*(?:oc\.)?env\s*:\s*(\w*)")
_INERT = "\ue000"  # Stands in for "${", so that OmegaConf sees plain text.

to_json = functools.partial(json.dumps, ensure_ascii=False)


def plain_config(config: object) -> dict[str, Any]:
    """Return a config as JSON data, with its secrets masked."""
    try:
        plain = _plain(config)
        if not isinstance(plain, dict) and hasattr(config, "__dict__"):
            plain = _plain({k: v for k, v in vars(config).items() if not k.startswith("_")})
        if isinstance(plain, dict):  # Twice, since a key may hold a copy of a later key's secret.
            return dict(_masked(_masked(plain, ""), ""))
    except RecursionError:
        raise ValueError("The config is nested too deeply; does it contain itself?") from None
    raise TypeError(f"config must be a mapping or a namespace; got {type(config).__name__}.")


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


def _plain(value: Any) -> Any:
    omegaconf = sys.modules.get("omegaconf")
    if isinstance(value, enum.Enum):
        value = value.value
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        value = _resolved(omegaconf.OmegaConf, value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {one.name: getattr(value, one.name, None) for one in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    elif isinstance(value, functools.partial):
        value = {"function": value.func, "args": value.args, **value.keywords}
    elif isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    for method in ("tolist", "_asdict", "model_dump"):  # Arrays, named tuples, pydantic.
        if hasattr(type(value), method):
            value = getattr(value, method)()

    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {_text(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, Set):  # Its order differs between processes.
        return sorted(map(_plain, value), key=json.dumps)
    if isinstance(value, Sequence) and not isinstance(value, bytes | range):
        return [_plain(item) for item in value]
    if hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', None) or 'builtins'}.{value.__qualname__}"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))  # An address differs too.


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
    return value if isinstance(value, str) else to_json(value)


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
            texts = ("(not set)" if value is unset else to_json(value) for value in values)
            found[printable(key)] = list(map(printable, texts))
    return found
