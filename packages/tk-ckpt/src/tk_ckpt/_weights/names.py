"""From a source's keys to a model's names: wrappers, `drop` and `rename`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from tk_ckpt._base.text import some
from tk_ckpt._common.wrappers import WRAPPER_NAMES

# A key split at its dots.
Parts = tuple[str, ...]

MAX_KEY_PARTS = 100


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


class Translation(NamedTuple):
    keys: dict[str, str]  # For each name on the model's side, the source's key.
    before: dict[str, str]  # For each of those names, what it was before renaming.
    unused: list[str]  # Options that matched no key.
    mistakes: list[str]  # Those that nearly did, with the cause.


def translate(
    keys: Collection[str], model: Collection[str], drop: list[Parts], rename: dict[Parts, Parts]
) -> Translation:
    """Map `keys` to names in the style of `model`, the paths of its modules and tensors."""
    raw = {key: tuple(key.split(".", MAX_KEY_PARTS)) for key in keys}
    if any(len(parts) > MAX_KEY_PARTS for parts in raw.values()):
        raise ValueError(f"The source has a key nested more than {MAX_KEY_PARTS} levels deep.")
    bare = _unwrap(raw, model)
    result = Translation({}, {}, [], [])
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
        mistake = partial_match(option, prefix, bare.values())
        if option == "drop" and any(parts[: len(prefix)] == prefix for parts in final.values()):
            mistake = f"drop={'.'.join(prefix)!r} had no effect: it applies before `rename`."
        if mistake:
            result.mistakes.append(mistake)
        else:
            result.unused.append(f"{option}={'.'.join(prefix)!r}")
    return result


def partial_match(option: str, prefix: Parts, keys: Iterable[Parts]) -> str | None:
    """Explain a prefix that ends inside a name."""
    typed = ".".join(prefix)
    starts = dict.fromkeys(".".join(parts[: len(prefix)]) for parts in keys)
    if typed and (names := [start for start in starts if start.startswith(typed)]):
        return f"{option}={typed!r} does not match {some(names, 12)}: give whole names."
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
    rests = {}
    for key, parts in raw.items():
        # Only in a key of the model's own can a `module` be known as a real attribute.
        is_real = "module" in bare[key] and ".".join(bare[key]) in model
        skippable = WRAPPER_NAMES if is_real else WRAPPER_NAMES | {"module"}
        if (rest := _after(prefix, parts, skippable)) is None:
            rest = _after(prefix, bare[key], ())
        if rest is not None:
            rests[key] = rest
    return rests


def _after(prefix: Parts, parts: Parts, skippable: Collection[str]) -> Parts | None:
    """Return what follows `prefix` in a key, or None. The prefix may leave out wrappers."""
    rest = iter(parts)
    for wanted in prefix:
        if next((part for part in rest if part == wanted or part not in skippable), None) != wanted:
            return None
    return tuple(rest)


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
