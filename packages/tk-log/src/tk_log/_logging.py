"""Sends log lines to the console and to files, once each.

The handler sits on the root logger, where the lines of tk and of the user's own modules meet.
"""

import contextlib
import functools
import importlib.util
import logging
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from tk_log._base import secrets
from tk_log._base.files import local_path
from tk_log._common import logger
from tk_log._common.files import TRANSIENT_ERRORS, make_folder, retry
from tk_log._common.groups import distributed, rank_and_size

_files: dict[object, Path] = {}  # By who asked: a Run, or None for create_logger.
_level: int | None = None  # What create_logger was given, if it was called.
_output: "_Output | None" = None


def create_logger(
    log_file: str | os.PathLike[str] | None = None, level: int | str = logging.INFO
) -> logging.Logger:
    """Send log lines from `level` up to the console and to `log_file`, and return the logger.

    This covers tk's lines and those of your own modules. Installed libraries are heard from
    WARNING up, unless their logger has a level of its own. Rank 0 prints everything and the other
    ranks print warnings. Rank 3 appends to `train.rank3.log` where rank 0 appends to `train.log`.

    It may come before the process group. A second call replaces the first one's file and level.
    A console handler that you have set up yourself does the printing in place of ours.
    """
    global _level
    number = logging.NullHandler(level).level  # Accepts names, and refuses unknown ones.
    if log_file is None:
        _files.pop(None, None)
    else:
        _files[None] = _writable(local_path(log_file))
    _level = number
    _install()
    return logging.getLogger("tk")


def get_logger() -> logging.Logger:
    """Return the logger of `create_logger` and `Run`. If neither is set up, it prints from INFO."""
    return logging.getLogger("tk") if _output else create_logger()


def logging_to(path: Path, stack: contextlib.ExitStack) -> None:
    """Log to this file too until `stack` closes, beside whatever `create_logger` has set up."""
    owner = object()
    stack.callback(_install)
    stack.callback(_files.pop, owner, None)
    _files[owner] = _writable(path)
    _install()


def _writable(path: Path) -> Path:
    make_folder(path.absolute().parent)
    own = _path_for(path, rank_and_size()[0])
    retry(own, lambda: own.open("ab").close())
    return path.resolve()


def _path_for(path: Path, rank: int) -> Path:
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}") if rank else path


def _install() -> None:
    """Take down what is installed, and install what is asked for now."""
    global _output
    root = logging.root
    if _output:
        root.removeHandler(_output)
        if root.level == _output.level:
            root.setLevel(_output.root_level_before)
    _output = None
    if _level is None and not _files:
        return
    secrets.remember_own()
    level = logging.INFO if _level is None else _level
    run_files = {path for owner, path in _files.items() if owner is not None}
    # A quiet console is no reason for gaps in a run's log.
    files = {p: min(level, logging.INFO) if p in run_files else level for p in _files.values()}
    _output = _Output(level, files)
    root.addHandler(_output)
    root.setLevel(min(root.level, _output.level))


class _Output(logging.Handler):
    def __init__(self, console_level: int, files: dict[Path, int]) -> None:
        super().__init__(min([console_level, *files.values()]))
        self._console_level, self._files = console_level, files
        self.root_level_before = logging.root.level
        self._failing: set[Path] = set()
        self._rank = rank_and_size()[0]
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))

    def emit(self, record: logging.LogRecord, to_console: bool = True) -> None:
        try:
            if _is_chatter(record):
                return
            if dist := distributed():  # It may start after this handler, and end before it.
                self._rank = dist.get_rank()
            line = secrets.mask(self.format(record)) + "\n"
            # The files first, as a console may be closed, or be a pipe that nobody reads.
            for path, level in self._files.items():
                if record.levelno >= level:
                    self._append(_path_for(path, self._rank), line)
            level = max(self._console_level, logging.WARNING if self._rank else 0)
            if to_console and record.levelno >= level and not _is_printed(record):
                _write_to_stderr(f"[rank {self._rank}] {line}" if self._rank else line)
        except Exception:
            self.handleError(record)

    def _append(self, path: Path, line: str) -> None:
        # Opened for each line, so a kill loses nothing and a fork inherits nothing.
        for is_last_try in (False, False, True):
            try:
                with path.open("ab", buffering=0) as file:
                    file.write(line.encode(errors="backslashreplace"))
                self._failing.discard(path)
            except FileNotFoundError:  # A folder that was deleted gets no more lines.
                pass
            except OSError as error:
                if error.errno in TRANSIENT_ERRORS and not is_last_try:
                    continue
                if path not in self._failing:
                    self._failing.add(path)
                    _write_to_stderr(f"tk-log: {path} is losing lines: {error.strerror}.\n")
            return


def _write_to_stderr(text: str) -> None:
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except RuntimeError:  # A signal handler is logging in the middle of another write.
        os.write(sys.stderr.fileno(), text.encode(errors="backslashreplace"))


def _lineage(record: logging.LogRecord) -> Iterator[logging.Logger]:
    each: logging.Logger | None = logging.getLogger(record.name)
    while each:
        yield each
        each = each.parent


def _is_printed(record: logging.LogRecord) -> bool:
    """Tell whether a console handler of the user's prints this line."""
    consoles = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    return any(
        getattr(handler, "stream", "") in consoles or type(handler).__name__ == "RichHandler"
        for each in _lineage(record)
        for handler in each.handlers
        if record.levelno >= handler.level
    )


def _is_chatter(record: logging.LogRecord) -> bool:
    """Tell whether a library's line got here only because the root logger's level is lowered."""
    package = record.name.partition(".")[0]
    return (
        record.levelno < logging.WARNING
        and package not in ("tk", "__main__")
        and _is_library(package, record.pathname)
        and not any(each.level for each in _lineage(record) if each.parent)
    )


@functools.cache
def _is_library(package: str, source: str) -> bool:
    if Path(source).is_relative_to(sysconfig.get_path("stdlib")):
        return True
    places = [source]
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(package):
            places += [spec.origin or "", *(spec.submodule_search_locations or ())]
    return any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)


def announce(line: str) -> None:
    """Log a line or, if neither `create_logger` nor a `Run` has set logging up, print it."""
    if _output:
        logger.info("%s", line)
    else:
        print(line, file=sys.stderr, flush=True)


def log_to_files(level: int, message: str, error: BaseException | None = None) -> None:
    """Log a line, and an error's traceback, that the console has no need of."""
    if _output:
        details = (type(error), error, error.__traceback__) if error else None
        _output.emit(logger.makeRecord(logger.name, level, "", 0, message, (), details), False)
