"""public_api.txt binds every later release. Run this file to print what is there now."""

import argparse
import importlib
import inspect
import re
from pathlib import Path

SIX = ["tk_seed", "tk_dist", "tk_data", "tk_ckpt", "tk_optim", "tk_log"]
PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__len__"}


def signature(function):
    """Names, kinds and defaults: what a caller depends on."""
    parameters = inspect.signature(function).parameters.values()
    public = [each for each in parameters if not each.name.startswith("_")]
    return inspect.Signature([each.replace(annotation=each.empty) for each in public])


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tk_")]
    found = dict.fromkeys(re.findall(r"self\.(\w+)", inspect.getsource(cls)))  # Attributes.
    for base in ours:
        found |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    for member, value in sorted(found.items()):
        if not member.startswith("_") or member in PROTOCOLS:
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def commands(name, parser):
    words = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield from commands(f"{name} {command}", subparser)
        elif not isinstance(action, argparse._HelpAction):
            words.append("|".join(action.option_strings) or action.metavar or action.dest)
    if words:
        yield " ".join([name, *words])


def public_api():
    for package in map(importlib.import_module, SIX):
        for name in sorted(package.__all__):
            value = getattr(package, name)
            yield f"{package.__name__}.{name}{signature(value)}"
            if inspect.isclass(value):
                yield from members(f"{package.__name__}.{name}", value)
    for command in ("tk-ckpt", "tk-log"):
        cli = importlib.import_module(f"{command.replace('-', '_')}._cli.commands")
        yield from commands(command, cli._parser())


def test_public_names_and_signatures_are_those_on_record():
    recorded = Path(__file__).with_name("public_api.txt").read_text("utf-8").splitlines()
    assert list(public_api()) == recorded


def test_every_module_is_private_and_every_public_name_is_documented():
    for package in map(importlib.import_module, SIX):
        modules = [path.name for path in Path(package.__file__).parent.iterdir()]
        assert [name for name in modules if not name.startswith("_")] == ["py.typed"]
        assert [name for name in package.__all__ if not getattr(package, name).__doc__] == []


if __name__ == "__main__":
    print("\n".join(public_api()))
