"""Python commands that start in milliseconds, for tests of the drill, torchrun and the demo.

A new interpreter spends seconds on `import torch`. Here a Python command is a fork of a process
that has imported it already. It is still a real child, with its own pipes, process group,
signals and exit code. A test of how the interpreter itself starts or ends needs a real one.
"""

import atexit
import functools
import gc
import importlib
import logging
import multiprocessing
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
import weakref
from pathlib import Path

import numpy as np
import torch

from ranks import run_alone

# A fork cannot change what these decided when the interpreter started.
_READ_AT_START = ["PYTHONHASHSEED", "PYTHONWARNINGS", "PYTHONPATH", "LD_PRELOAD"]
_kept = set()
# For `keep`, where tk is installed whole: all that an attempt of the drill imports.
DRILL = ["tk_all", "tk_ckpt._cli", "tk_ckpt._drill.probe.calls"]


def run(command, *, timeout=560, keep=(), **options):
    """`subprocess.run`, with text captured. The command and its Python descendants are forks."""
    words = [str(word) for word in command]
    options = {"cwd": Path.cwd(), **options}
    return run_alone(_run, words, timeout, keep, options, timeout=timeout + 10)


def _run(words, timeout, keep, options):
    enable(keep)
    return subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)


def enable(keep=()):
    """Make `subprocess` fork its Python commands. Call it in `run_alone`, never in pytest.

    A fork imports tk afresh, which takes 0.15 s, unless `keep` names modules to import here, once.
    That is sound if no process that starts another has used them, as with the drill and torchrun.
    """
    _kept.update(map(importlib.import_module, keep))
    assert multiprocessing.parent_process(), "a fork of pytest would inherit other tests' state"
    subprocess.Popen.__init__ = _popen
    # torchrun asks whether there is a GPU. Asked of CUDA itself, that bars its forks from CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


def _popen(self, args, *positional, _original=subprocess.Popen.__init__, **options):
    environment = dict(options.get("env") or os.environ)
    argv = None if options.get("shell") else _python_arguments(args, environment)
    if argv and all(environment.get(name) == os.environ.get(name) for name in _READ_AT_START):
        # subprocess calls this in the child, once its pipes, folder and session are set.
        before, keep = options.get("preexec_fn"), options.get("pass_fds", ())
        options["preexec_fn"] = functools.partial(become, argv, environment, before, keep)
    _original(self, args, *positional, **options)


def _python_arguments(args, environment):
    """Return what follows `python` in a command, or None if the command is no plain Python."""
    program, *rest = [args] if isinstance(args, str | os.PathLike) else map(os.fspath, args)
    found = Path(shutil.which(program, path=environment.get("PATH")) or program)
    if found.parent != Path(sys.executable).parent:
        return None
    if not found.name.startswith("python"):
        return [str(found), *rest]  # A console script, such as torchrun or tk-ckpt.
    rest = rest[1:] if rest[:1] == ["-u"] else rest
    return rest if rest and (rest[0] in ("-m", "-c") or not rest[0].startswith("-")) else None


def become(argv, environment, before=None, keep=()):
    """In a fork, do as `python *argv` would, with the descriptors in `keep` open, and exit."""
    code = 1
    try:
        if before:
            before()
        _forget_the_parent(environment, keep)
        code = _interpret(argv)
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        if code < 0:
            signal.signal(-code, signal.SIG_DFL)
            signal.raise_signal(-code)
        os._exit(code)


def _forget_the_parent(environment, keep):
    gc.freeze()  # The parent's garbage would close descriptors that are ours by then.
    for low, high in zip([2, *sorted(keep)], [*sorted(keep), 1 << 20], strict=True):
        os.closerange(low + 1, high)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # It caches TMPDIR.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    threading._threading_atexits.clear()
    atexit._clear()
    weakref.finalize._registry.clear()
    weakref.finalize._registered_with_atexit = False
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)
    multiprocessing.process._parent_process = None
    logging.root.handlers.clear()
    logging.root.setLevel(logging.WARNING)
    warnings.onceregistry.clear()
    np.random.seed()
    torch.default_generator.seed()
    # After a fork, the first thread to ask rebuilds torch's thread pool, with no lock. If that
    # were left to autograd's threads, one for each GPU, another could find no pool and abort.
    torch.set_num_threads(torch.get_num_threads())
    for name in [name for name in sys.modules if name.startswith("tk_") and not _kept]:
        del sys.modules[name]


def _interpret(argv):
    """Do as `python *argv` does, and return the exit code: negative for a signal."""
    try:
        if argv[0] == "-m":
            sys.argv = argv[1:]
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
        else:
            main = sys.modules["__main__"] = type(sys)("__main__")
            if argv[0] == "-c":
                sys.argv, name, source = ["-c", *argv[2:]], "<string>", argv[1]
                sys.path.insert(0, "")
            else:
                sys.argv, name = argv, str(Path(argv[0]).absolute())
                main.__file__, source = name, Path(name).read_bytes()
                sys.path.insert(0, str(Path(name).parent))
            exec(compile(source, name, "exec"), vars(main))
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return (stop.code or 0) % 256
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
        sys.excepthook(*sys.exc_info())
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0
