"""Local copies of weight files that other programs wrote, since their readers map them."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tk_ckpt._base.threads import run_requests
from tk_ckpt._base.url import Address, Url
from tk_ckpt._common.s3 import Item
from tk_ckpt._storage.s3.folder import S3File
from tk_ckpt._storage.s3.requests import THREADS, Requests
from tk_ckpt._weights.formats.paths import needed_files

_RANGE, _CHUNK = 32 << 20, 1 << 20


def local_copy(path: Address) -> contextlib.AbstractContextManager[Path]:
    """Return a path to another program's weights, which are downloaded if need be."""
    return _downloaded(path) if isinstance(path, Url) else contextlib.nullcontext(path)


@contextlib.contextmanager
def _downloaded(url: Url) -> Iterator[Path]:
    """Yield a temporary copy of an object, or of the weights in a folder."""
    requests = Requests()
    item = requests.describe(url)
    folder = url.parent if item else url
    items = {url.name: item} if item else requests.listing(url).files
    if not items:
        raise FileNotFoundError(f"{url} does not exist, or holds no weight file or checkpoint.")
    with tempfile.TemporaryDirectory(prefix="tk-ckpt-") as temporary:
        root = Path(temporary)
        for name in items.keys() - {".", ".."}:  # Empty for now: the choice goes by their names.
            (root / name).touch()

        def fetch(path: Path) -> None:
            name = path.relative_to(root).as_posix()
            if found := items.get(name) or requests.describe(folder / name):
                _download(S3File(requests, folder, folder / name, found), found, path)

        path = root / url.name if item else root
        with _naming(lambda text: text.replace(temporary, folder)):
            for file in needed_files(path):
                fetch(file)
            yield path


def _download(file: S3File, item: Item, path: Path) -> None:
    def copy(begin: int) -> None:
        end, chunk = min(begin + _RANGE, item.size), memoryview(bytearray(_CHUNK))
        with file.stream(end) as stream, path.open("r+b") as out:
            out.seek(begin)
            for offset in range(begin, end, _CHUNK):
                stream.read_into(offset, chunk[: end - offset])
                out.write(chunk[: end - offset])

    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.truncate(path, item.size)
    run_requests(copy, range(0, item.size, _RANGE), THREADS)


@contextlib.contextmanager
def _naming(reword: Callable[[str], str]) -> Iterator[None]:
    """Make an error name the URL, as the copy is about to go."""
    try:
        yield
    except (ValueError, OSError) as error:
        error.args = tuple(reword(arg) if isinstance(arg, str) else arg for arg in error.args)
        raise
