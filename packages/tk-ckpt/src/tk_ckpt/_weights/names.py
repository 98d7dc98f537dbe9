"""From a source's keys to a model's names: wrappers, `drop` and `rename`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tk_ckpt._base.text import some
from tk_ckpt._common.text import shortened
from tk_ckpt._common.wrappers import WRAPPER_NAMES

# A key split at its dots.
Parts = tuple[str, ...]

MAX_KEY_PARTS = 100
_MAX_SUGGESTED = 12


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


def parse_renames(rename: Mapping[str, str] | None) -> dict[Parts, Parts]:
    if not isinstance(rename, Mapping | None):
        raise TypeError(f"`rename` takes a mapping like {{'old.': 'new.'}}, not {rename!r}.")
    renames: dict[Parts, Parts] = {}
    for old, new in (rename or {}).items():
        target = parse_prefix(new, "rename")
        if renames.setdefault(parse_prefix(old, "rename"), target) != target:
            raise ValueError(f"`rename` gives the prefix {old!r} two new names.")
    return renames


@dataclass
class Translation:
    # For each name on the model's side, the source's key.
    keys: dict[str, str] = field(default_factory=dict)
    # For each of those names, what it was before renaming.
    before: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)  # Options that matched no key.
    mistakes: list[str] = field(default_factory=list)  # Those that nearly did, with the fix.


def translate(
    keys: Collection[str], model: Collection[str], drop: list[Parts], rename: dict[Parts, Parts]
) -> Translation:
    """Map `keys` to names in the style of `model`, the paths of its modules and tensors."""
    raw = {key: tuple(key.split(".", MAX_KEY_PARTS)) for key in keys}
    if any(len(parts) > MAX_KEY_PARTS for parts in raw.values()):
        raise ValueError(f"The source has a key nested more than {MAX_KEY_PARTS} levels deep.")
    bare = _unwrap(raw, model)
    result = Translation()
    final = dict(bare)
    renamed: dict[str, Parts] = {}
    unused = []
    for prefix in drop:
        if not (dropped := _matches(prefix, raw, bare, model)):
            unused.append(("drop", prefix))
        final = {key: parts for key, parts in final.items() if key not in dropped}
    for old in sorted(rename, key=len):  # So the longest prefix wins.
        if not (rests := _matches(old, raw, bare, model)):
            unused.append(("rename", old))
        renamed |= {key: rename[old] + rest for key, rest in rests.items() if key in final}
    # Under its new name, the model may know more about a key's inner `module` parts.
    final |= _unwrap(renamed, model)
    for key, parts in final.items():
        name = ".".join(parts)
        if (other := result.keys.setdefault(name, key)) != key:
            raise ValueError(
                f"The keys {other!r:.200} and {key!r:.200} collide: both would load as "
                f"{name!r:.200}. Leave one out with `drop`."
            )
        result.before[name] = ".".join(bare[key])
    for option, prefix in unused:
        new = rename[prefix] if option == "rename" else None
        mistake = partial_match(option, prefix, _matches(prefix[:-1], raw, bare, model), new)
        if not mistake and option == "drop":
            mistake = _dropped_by_new_name(prefix, bare, final)
        if mistake:
            result.mistakes.append(mistake)
        else:
            result.unused.append(f"{option}={'.'.join(prefix)!r}")
    return result


def partial_match(
    option: str, prefix: Parts, rests: Mapping[str, Parts], new: Parts | None = None
) -> str | None:
    """Explain a prefix that ends inside a name, given what follows all but its last part."""
    if not prefix:
        return None
    endings: dict[str, None] = {}
    for rest in rests.values():
        for part in rest:
            if part.startswith(prefix[-1]):
                endings[part.removeprefix(prefix[-1])] = None
            if part != "module" and part not in WRAPPER_NAMES:
                break
    if not endings or "" in endings:
        return None
    typed = ".".join(prefix)
    names = [typed + ending for ending in endings]
    shown = [ending[:100] for ending in endings][:_MAX_SUGGESTED]
    if new is None:
        fix = repr([typed + ending for ending in shown])
    else:
        fix = repr({typed + ending: ".".join(new) + ending for ending in shown})
    more = ", and so on" if len(endings) > len(shown) else ""
    return (
        f"{option}={typed!r} does not match {some(names)}, as a prefix matches whole names. "
        f"For those, use {option}={fix}{more}."
    )


def _dropped_by_new_name(
    prefix: Parts, bare: dict[str, Parts], final: dict[str, Parts]
) -> str | None:
    size = len(prefix)
    for key, parts in final.items():
        if parts[:size] == prefix and (old := bare[key][: len(bare[key]) - len(parts) + size]):
            return (
                f"drop={'.'.join(prefix)!r} had no effect: it applies before `rename`. "
                f"Use drop={shortened('.'.join(old))!r}."
            )
    return None


def is_under(name: str, prefixes: list[Parts], model: Collection[str]) -> bool:
    """Tell whether a name from the report starts with a prefix, which may have wrappers."""
    parts = tuple(name.split("."))
    # A name that the model lacks may still have DDP's prefix.
    forms = [parts] if name in model else [parts, parts[_leading_modules(parts) :]]
    for prefix in prefixes:
        bare = _unwrap({"": (*prefix, "")}, model)[""][:-1]
        if any(f[: len(prefix)] == prefix or (bare and f[: len(bare)] == bare) for f in forms):
            return True
    return False


def _matches(
    prefix: Parts, raw: dict[str, Parts], bare: dict[str, Parts], model: Collection[str]
) -> dict[str, Parts]:
    """Return the keys that start with `prefix`, each with the rest of it."""
    if prefix[:1] == ("module",) and "module" in model:
        # The real attribute is meant, and not the DDP prefix that every key may have.
        size = len(prefix)
        if found := {key: parts[size:] for key, parts in bare.items() if parts[:size] == prefix}:
            return found
    rests = _rests(prefix, raw, lambda key, at: _is_wrapper(raw[key], at, bare[key], model))
    # The model cannot tell whether the `module` of a key that it lacks is DDP's. If the prefix
    # matches only when it is, the prefix tells.
    return rests or _rests(
        prefix,
        {key: parts for key, parts in raw.items() if ".".join(bare[key]) not in model},
        lambda key, at: raw[key][at] == "module" or raw[key][at] in WRAPPER_NAMES,
    )


def _rests(
    prefix: Parts, keys: dict[str, Parts], is_wrapper: Callable[[str, int], bool]
) -> dict[str, Parts]:
    """Return what follows `prefix` in each key that has it. It may leave out the wrappers."""

    def after(key: str, parts: Parts) -> Parts | None:
        position = 0
        for wanted in prefix:
            while position < len(parts) and parts[position] != wanted:
                if not is_wrapper(key, position):
                    return None
                position += 1
            position += 1
        return parts[position:] if position <= len(parts) else None

    return {key: rest for key, parts in keys.items() if (rest := after(key, parts)) is not None}


def _is_wrapper(parts: Parts, position: int, bare: Parts, model: Collection[str]) -> bool:
    if parts[position] != "module":
        return parts[position] in WRAPPER_NAMES
    # Find the same place in the bare key. Of several `module` in a row, it keeps the last.
    others = sum(part != "module" and part not in WRAPPER_NAMES for part in parts[:position])
    start = [0, *(i + 1 for i, part in enumerate(bare) if part != "module")][others]
    rest = tuple(part for part in parts[position:] if part not in WRAPPER_NAMES)
    kept = _leading_modules(rest) <= _leading_modules(bare[start:])
    return not (kept and ".".join((*bare[:start], "module")) in model)


def _unwrap(keys: dict[str, Parts], model: Collection[str]) -> dict[str, Parts]:
    """Remove the wrappers. The model tells which `module` is DDP's and which is an attribute."""
    keys = {
        key: parts
        if WRAPPER_NAMES.isdisjoint(parts)
        else tuple(part for part in parts if part not in WRAPPER_NAMES)
        for key, parts in keys.items()
    }
    groups = [(0, list(keys))]  # Keys that agree in their first so many parts.
    for depth, group in groups:
        if not any("module" in keys[key][depth:-1] for key in group):
            continue
        _unwrap_group(keys, group, depth, model)
        children = defaultdict(list)
        for key in group:
            if len(keys[key]) > depth + 1:
                children[keys[key][depth]].append(key)
        groups += [(depth + 1, child) for child in children.values()]
    return keys


def _unwrap_group(
    keys: dict[str, Parts], group: list[str], depth: int, model: Collection[str]
) -> None:
    """Remove from the keys of one module as many leading `module` parts as fits the model best."""
    path = keys[group[0]][:depth]
    runs = {key: _leading_modules(keys[key][depth:]) for key in group}
    # DDP puts its prefix on every key. A whole file may also have been merged from two.
    shared = min(runs.values())
    has_attribute = ".".join((*path, "module")) in model
    most = shared if depth or has_attribute else max(runs.values())

    def without(key: str, count: int) -> Parts:
        return path + keys[key][depth + min(count, runs[key]) :]

    def score(count: int) -> int:
        heads = (without(key, count)[: depth + max(runs[key] - count, 0) + 1] for key in group)
        return sum(".".join(head) in model for head in heads)

    scores = [score(count) for count in range(most + 1)]
    if max(scores) > min(scores):
        count = scores.index(max(scores))
    else:  # No count fits the model better than another.
        count = shared if depth == 0 and not has_attribute else 0
    for key in group:
        keys[key] = without(key, count)


def _leading_modules(parts: Parts) -> int:
    return next(
        (i for i, part in enumerate(parts[:-1]) if part != "module"), max(len(parts) - 1, 0)
    )
