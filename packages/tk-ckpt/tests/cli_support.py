"""Running the tk-ckpt command, and killing it."""

import contextlib
import io
import os
import signal
import sys

from tk_ckpt._cli import main

_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "fcntl.flock"}


def run(*arguments):
    """Return the command's exit status, and all that it printed."""
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    return status, text.getvalue()


def killed_at(count, *arguments):
    """Run the command in a fork, with SIGKILL before that file operation. Tell if it got there."""

    def count_down(event, _):
        nonlocal count
        if event in _FILE_EVENTS and (count := count - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        status = 99
        try:
            signal.alarm(100)
            sys.addaudithook(count_down)
            status = run(*arguments)[0]
        finally:
            os._exit(status)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def files_in(folder):
    """Return everything below a folder, with the bytes of each file."""
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }
