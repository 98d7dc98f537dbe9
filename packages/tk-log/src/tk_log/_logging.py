"""Sends log lines to the console and to files, once each.

The handlers sit on the root logger, where the lines of tk and of the user's own modules meet.
"""

import contextlib
import functools
import importlib.util
import logging
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tk_log._base.files import PASSING_ERRORS, local_path, make_folder, retrying
from tk_log._base.ranks import distributed, rank_and_size

# Pass as `extra=` for a line that the console would otherwise show twice.
FILE_ONLY = {"tk_file_only": True}

_files: dict[object, Path] = {}  # By who asked: a Run, or None for create_logger.
_level: int | None = None  # What create_logger was given, if it was called.
_installed = contextlib.ExitStack()
_output: logging.Handler | None = None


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
    return create_logger() if _level is None and not _files else logging.getLogger("tk")


def logging_to(path: Path, stack: contextlib.ExitStack) -> None:
    """Log to this file too until `stack` closes, beside whatever `create_logger` has set up."""
    owner = object()
    stack.callback(_install)
    stack.callback(_files.pop, owner, None)
    _files[owner] = _writable(path)
    _install()


def keep_installed() -> None:
    """Install the handler again if `logging.basicConfig(force=True)` or the like has removed it."""
    if _output and _output not in logging.root.handlers:
        _install()


def _writable(path: Path) -> Path:
    make_folder(path.absolute().parent)
    own = _path_for(path, rank_and_size()[0])
    retrying(own, lambda: own.open("ab").close())
    return path.resolve()


def _path_for(path: Path, rank: int) -> Path:
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}") if rank else path


def _install() -> None:
    """Take down what is installed, and install what is asked for now."""
    global _output
    _output = None
    _installed.close()
    if _level is None and not _files:
        return
    root = logging.getLogger()
    level = logging.INFO if _level is None else _level
    run_files = {path for owner, path in _files.items() if owner is not None}
    # A quiet console is no reason for gaps in a run's log.
    files = {p: min(level, logging.INFO) if p in run_files else level for p in _files.values()}
    output = _Output(level, files)

    for handler in root.handlers:
        guard = functools.partial(output.guard, is_console(handler), root.level)
        _installed.callback(handler.removeFilter, guard)
        handler.addFilter(guard)
    if output.level < root.level:
        _installed.callback(_restore_level, output.level, root.level)
        root.setLevel(output.level)
    _installed.callback(output.close)
    _installed.callback(root.removeHandler, output)
    root.addHandler(output)
    _output = output
    if run_files and getattr(warnings.showwarning, "__module__", None) != "logging":
        _copy_warnings(output)


def _copy_warnings(output: logging.Handler) -> None:
    """Add Python's warnings to the files. `logging.captureWarnings` would take them off stderr."""
    show = warnings.showwarning

    def copy(
        message: Any, category: Any, filename: str, lineno: int, *rest: Any, **more: Any
    ) -> None:
        if _output is output:
            text = f"{filename}:{lineno}: {category.__name__}: {message}"
            level = {"levelno": logging.WARNING, "levelname": "WARNING"}
            fields = {"name": "warnings", "msg": text, **level, **FILE_ONLY}
            output.handle(logging.makeLogRecord(fields))
        show(message, category, filename, lineno, *rest, **more)

    def stop() -> None:
        if warnings.showwarning is copy:
            warnings.showwarning = show

    _installed.callback(stop)
    warnings.showwarning = copy


def _restore_level(ours: int, before: int) -> None:
    if logging.getLogger().level == ours:
        logging.getLogger().setLevel(before)


def is_console(handler: logging.Handler) -> bool:
    """Tell whether a handler prints to stdout or stderr."""
    stream = getattr(handler, "stream", None)
    return (
        isinstance(handler, _Output)
        or type(handler).__name__ == "RichHandler"
        or (
            stream is not None
            and stream in (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
        )
    )


class _Output(logging.Handler):
    def __init__(self, console_level: int, files: dict[Path, int]) -> None:
        super().__init__(min([console_level, *files.values()]))
        self._console_level = console_level
        self._files = files
        self._failing: set[Path] = set()
        self._last_rank = rank_and_size()[0]
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self.addFilter(lambda record: not _is_chatter(record, logging.WARNING))

    def _rank(self) -> int:
        # The group may start after this handler is made, and end before the last line.
        if group := distributed():
            self._last_rank = group.get_rank()
        return self._last_rank

    def _is_for_console(self, record: logging.LogRecord, level: int) -> bool:
        level = max(level, logging.WARNING) if self._rank() else level
        return record.levelno >= level and not hasattr(record, "tk_file_only")

    def guard(self, console: bool, level_before: int, record: logging.LogRecord) -> bool:
        """Keep from another handler what a lower root level and more ranks would add to it."""
        if _is_chatter(record, level_before):
            return False
        return not console or self._is_for_console(record, min(level_before, self._console_level))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line, rank = self.format(record) + "\n", self._rank()
            # The files first, as a console may be closed, or be a pipe that nobody reads.
            for path, level in self._files.items():
                if record.levelno >= level:
                    self._append(_path_for(path, rank), line)
            if self._is_for_console(record, self._console_level):
                self._print(record, f"[rank {rank}] {line}" if rank else line)
        except Exception:
            self.handleError(record)

    def _print(self, record: logging.LogRecord, line: str) -> None:
        if not any(
            handler is not self and is_console(handler) and record.levelno >= handler.level
            for logger in _lineage(record)
            for handler in logger.handlers
        ):
            _write_to_stderr(line)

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
                if error.errno in PASSING_ERRORS and not is_last_try:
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
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        yield logger
        logger = logger.parent


def _is_chatter(record: logging.LogRecord, level: int) -> bool:
    """Tell whether a library's line below `level` got here only by the root logger's level."""
    package = record.name.partition(".")[0]
    return (
        record.levelno < level
        and package not in ("tk", "__main__")
        and _is_library(package, record.pathname)
        and not any(logger.level for logger in _lineage(record) if logger.parent)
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
    if _level is None and not _files:
        print(line, file=sys.stderr, flush=True)
    else:
        logging.getLogger("tk.log").info("%s", line)
