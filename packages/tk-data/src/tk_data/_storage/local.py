"""Files on a disk or a network file system."""

import glob
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from tk_data._common.files import TRANSIENT_ERRORS
from tk_data._storage.store import CHUNK, File, changed, is_hidden


class Local:
    def stat(self, urls: list[str]) -> list[File | None]:
        return [_stat(url) for url in urls]

    def glob(self, pattern: str) -> list[File]:
        # Path.glob would match hidden files, and would not follow links under `**`.
        paths = glob.glob(pattern, recursive=True)  # noqa: PTH207
        return [file for file in self.stat(paths) if file]

    def walk(self, folder: str) -> list[File]:
        if not Path(folder).is_dir():
            return []
        paths = []
        for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
            folders[:] = [name for name in folders if not is_hidden(name)]
            paths += [f"{parent}/{name}" for name in names if not is_hidden(name)]
        return [file for file in self.stat(paths) if file]

    def chunks(self, file: File, start: int, stop: int) -> Iterator[bytes]:
        with Path(file.url).open("rb", buffering=0) as opened:
            opened.seek(start)
            while start < stop:
                if not (chunk := opened.read(min(CHUNK, stop - start))):
                    raise changed(file)
                start += len(chunk)
                yield chunk

    def is_transient(self, error: Exception) -> bool:
        return getattr(error, "errno", None) in TRANSIENT_ERRORS


def _stat(name: str) -> File | None:
    path = Path(name).absolute()
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if path.is_symlink():
            raise FileNotFoundError(f"{path} links to {path.readlink()}, which is gone.") from None
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return File(str(path), status.st_size, version_of(status))


def version_of(status: os.stat_result) -> str:
    # `cp -p` and rsync put the modification time back, but nothing can do that to ctime.
    return f"{status.st_mtime_ns} {status.st_ctime_ns}"


def _raise(error: OSError) -> None:
    raise error
