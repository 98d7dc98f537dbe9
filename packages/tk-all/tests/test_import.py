import ast
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import tk_all

SIX = ["tk_seed", "tk_dist", "tk_ckpt", "tk_optim", "tk_log", "tk_data"]
HEAVY = {"timm", "torchvision", "omegaconf", "sklearn"}
EXTRAS = {"boto3", "botocore", "fsspec", "pyarrow", "zstandard"}
EXTRAS |= {"matplotlib", "PIL", "tensorboard", "wandb"}

BEFORE_AND_AFTER = """
import json, logging, multiprocessing, os, random, signal, sys, threading, warnings
import numpy, torch

def global_state():
    loggers = [logging.root, *map(logging.getLogger, list(logging.root.manager.loggerDict))]
    state = {
        "environment": dict(os.environ),
        "generators": (random.getstate(), numpy.random.get_state()[1].tolist(),
                       torch.get_rng_state().tolist()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [(log.handlers, log.level) for log in loggers
                    if log.name.startswith(("root", "tk")) and (log.handlers or log.level)],
        "hooks": (sys.excepthook, threading.excepthook, sys.stdout, sys.stderr),
        "warnings": warnings.filters,
        "threads": (threading.enumerate(), torch.get_num_threads()),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "torch": (torch.cuda.is_initialized(), torch.are_deterministic_algorithms_enabled(),
                  torch.backends.cudnn.benchmark, torch.get_default_dtype(),
                  sorted(map(repr, torch.serialization.get_safe_globals()))),
    }
    return {name: repr(value) for name, value in state.items()}

before = global_state()
import tk_all
after = global_state()
print(json.dumps([[name for name in before if before[name] != after[name]], list(sys.modules)]))
"""


def test_import_changes_no_global_state_and_loads_nothing_heavy():
    output = subprocess.check_output([sys.executable, "-c", BEFORE_AND_AFTER], timeout=120)
    changed, modules = json.loads(output)
    assert changed == []
    assert not (HEAVY | EXTRAS) & set(modules)
    assert "torch._dynamo" not in modules  # It takes as long as torch itself.


def test_tk_all_has_exactly_the_names_of_the_six():
    packages = map(importlib.import_module, SIX)
    names = [(name, getattr(package, name)) for package in packages for name in package.__all__]
    assert sorted(tk_all.__all__) == sorted(name for name, _ in names)
    assert all(getattr(tk_all, name) is value for name, value in names)


@pytest.mark.parametrize("package", SIX)
def test_package_imports_no_sibling(package):
    imported = set()
    for path in Path(importlib.import_module(package).__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module or "")
    assert {name.split(".")[0] for name in imported if name.startswith("tk_")} <= {package}
