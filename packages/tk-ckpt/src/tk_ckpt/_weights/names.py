"""From a source's keys to a model's names: wrappers, `drop` and `rename`."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tk_ckpt._common.wrappers import WRAPPER_NAMES, strip_wrappers

Parts = tuple[str, ...]  # A key split at its dots.

_MAX_KEY_PARTS = 100


def parse_prefix(prefix: Any, option: str) -> Parts:
    if not isinstance(prefix, str):
        raise TypeError(f"`{option}` takes prefixes as strings, not {prefix!r}.")
    if "*" in prefix.removesuffix(".*"):
        raise ValueError(f"`{option}` takes prefixes, not patterns like {prefix!r}.")
    prefix = prefix.removesuffix(".*").strip(".")  # The report writes `layer4.*`.
    return tuple(prefix.split(".")) if prefix else ()


def parse_prefixes(prefixes: str | Iterable[str] | None, option: str) -> list[Parts]:
    # A bare "" is an option left blank. As a prefix it would match every key.
    listed = [prefixes] if prefixes and isinstance(prefixes, str) else prefixes or ()
    return [parse_prefix(prefix, option) for prefix in listed]


def parse_mapping(mapping: Mapping[str, Any] | None, option: str) -> dict[Parts, Any]:
    """Return the values by prefix. Longer prefixes come later, so that they win."""
    if not isinstance(mapping, Mapping | None):
        raise TypeError(f"`{option}` takes a mapping from prefixes, not {mapping!r:.200}.")
    pairs = [(parse_prefix(prefix, option), value) for prefix, value in (mapping or {}).items()]
    return dict(sorted(pairs, key=lambda pair: len(pair[0])))


def translate(
    keys: Collection[str], model: Collection[str], drop: list[Parts], rename: dict[Parts, str]
) -> tuple[dict[str, str], list[str]]:
    """Return the source's keys by their new names, and the prefixes that matched none.

    `model` has the paths of the model's modules and tensors.
    """
    raw = {key: tuple(key.split(".", _MAX_KEY_PARTS)) for key in keys}
    if any(len(parts) > _MAX_KEY_PARTS for parts in raw.values()):
        raise ValueError(f"The source has a key nested more than {_MAX_KEY_PARTS} levels deep.")
    bare = _unwrap(raw, model)
    found = {prefix: _matches(prefix, raw, bare, model) for prefix in (*drop, *rename)}
    starts = {old: parse_prefix(new, "rename") for old, new in rename.items()}
    renamed = {key: new + rest for old, new in starts.items() for key, rest in found[old].items()}
    # Under its new name, the model may know more about a key's inner `module` parts.
    final = bare | _unwrap(renamed, model)
    result: dict[str, str] = {}
    for key, parts in final.items():
        if any(key in found[prefix] for prefix in drop):
            continue
        if (other := result.setdefault(name := ".".join(parts), key)) != key:
            raise ValueError(
                f"The keys {other!r:.200} and {key!r:.200} collide: both would load as "
                f"{name!r:.200}. Leave one out with `drop`."
            )
        if late := [p for p in drop if not found[p] and parts[: len(p)] == p and name in model]:
            raise ValueError(
                f"drop={'.'.join(late[0])!r} would not keep {name!r} from being loaded, since it "
                f"applies before `rename`. Give the start of the source's key, {key!r:.200}."
            )
    return result, [".".join(prefix) for prefix, rests in found.items() if not rests]


def under(prefixes: Iterable[Parts], names: Iterable[str], model: Collection[str]) -> set[str]:
    """Return the names that start with one of the prefixes, which may have wrappers."""
    starts = {".".join((*prefix, "")) for prefix in prefixes}
    bare = (_unwrap({"": tuple(start.split("."))}, model)[""] for start in starts)
    forms = (*starts, *filter(None, map(".".join, bare)))
    # A name that the model lacks may still have DDP's prefix.
    plain = {name: name if name in model else strip_wrappers(name) for name in names if starts}
    return {k for k, v in plain.items() if f"{k}.".startswith(forms) or f"{v}.".startswith(forms)}


def _matches(
    prefix: Parts, raw: dict[str, Parts], bare: dict[str, Parts], model: Collection[str]
) -> dict[str, Parts]:
    """Return the keys that start with `prefix`, each with the rest of it."""
    size = len(prefix)
    rests = {key: parts[size:] for key, parts in bare.items() if parts[:size] == prefix}
    if rests and prefix[:1] == ("module",) and "module" in model:
        return rests  # The real attribute is meant, and not the DDP prefix that every key may have.
    for key, parts in raw.items():
        # Only in a key of the model's own can a `module` be known as a real attribute.
        is_real = "module" in bare[key] and ".".join(bare[key]) in model
        skippable = WRAPPER_NAMES if is_real else WRAPPER_NAMES | {"module"}
        rest = iter(parts)  # The prefix may leave out wrappers, or have them.
        if all(next((p for p in rest if p == w or p not in skippable), None) == w for w in prefix):
            rests[key] = tuple(rest)
    return rests


def _unwrap(keys: dict[str, Parts], model: Collection[str], path: Parts = ()) -> dict[str, Parts]:
    """Remove the wrappers from keys below `path`.

    Only the model can tell DDP's `module` from an attribute of that name. So each module's keys
    lose as many as leaves most of them a place in the model.
    """
    if not path:
        keys = {k: tuple(p for p in parts if p not in WRAPPER_NAMES) for k, parts in keys.items()}
    if not any("module" in parts[:-1] for parts in keys.values()):
        return {key: path + parts for key, parts in keys.items()}
    runs = {k: len([*itertools.takewhile("module".__eq__, p[:-1])]) for k, p in keys.items()}

    def fitting(count: int) -> int:
        return sum(".".join(path + keys[k][count : run + 1]) in model for k, run in runs.items())

    if not path and "module" not in model:
        count = max(runs.values())
    else:  # DDP puts its prefix on every key.
        count = max(range(min(runs.values()) + 1), key=fitting)
    groups: dict[Parts, dict[str, Parts]] = defaultdict(dict)
    for key, parts in keys.items():
        rest = parts[min(count, runs[key]) :]
        groups[path + rest[:1]][key] = rest[1:]
    for child, group in groups.items():
        keys |= _unwrap(group, model, child)
    return keys
