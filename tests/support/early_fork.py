"""A pytest plugin that lets the server of `ranks` share pytest's import of torch.

multiprocessing starts its fork server as a new interpreter, which would import torch again. Here
that interpreter is a fork of pytest, taken before any test is loaded and asleep until it is needed.
"""

import fcntl
import importlib
import json
import multiprocessing.util
import os
import socket

import forked
from ranks import TORCH

_spawn = multiprocessing.util.spawnv_passfds


def _sleep_then_serve(line):
    message, received, *_ = socket.recv_fds(line, 1, 16)
    if not message:  # pytest has ended, and no test needed ranks.
        return
    code, environment, numbers = json.loads(line.makefile().readline())
    # The code names its descriptors by the numbers that they have in pytest.
    aside = [fcntl.fcntl(given, fcntl.F_DUPFD, max(numbers) + 1) for given in received]
    line.close()
    for descriptor, number in zip(aside, numbers, strict=True):
        os.dup2(descriptor, number)
    forked.become(["-c", code], environment, keep=numbers[3:])


def _wake_or_spawn(path, args, descriptors):
    if "multiprocessing.forkserver" not in args[-1] or os.getpid() != _pytest:
        return _spawn(path, args, descriptors)
    multiprocessing.util.spawnv_passfds = _spawn
    numbers = [0, 1, 2, *descriptors]
    with _ours:
        socket.send_fds(_ours, [b"."], numbers)
        _ours.sendall(json.dumps([args[-1], dict(os.environ), numbers]).encode() + b"\n")
    return _server


for name in TORCH:
    importlib.import_module(name)
_ours, _theirs = socket.socketpair()
_pytest, _server = os.getpid(), os.fork()
if _server == 0:
    try:
        _ours.close()
        _sleep_then_serve(_theirs)
    finally:
        os._exit(0)
_theirs.close()
multiprocessing.util.spawnv_passfds = _wake_or_spawn
