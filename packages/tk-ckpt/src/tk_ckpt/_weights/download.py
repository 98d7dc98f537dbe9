"""Local copies of weight files that other programs wrote, since their readers map them."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tk_ckpt._base.threads import run_all
from tk_ckpt._base.url import Address, Url
from tk_ckpt._common.s3 import Item
from tk_ckpt._storage.s3.folder import S3File
from tk_ckpt._storage.s3.requests import THREADS, Requests
from tk_ckpt._weights.formats.paths import needed_files

_RANGE = 8 << 20


@contextlib.contextmanager
def local_copy(place: Address) -> Iterator[Path]:
    """Yield a path as it is, and for a URL a temporary copy of an object or a folder's weights."""
    if isinstance(place, Path):
        yield place
        return
    item = Requests().describe(place)
    folder = place.parent if item else place
    items = {place.name: item} if item else Requests().listing(place).files
    if not items:
        raise FileNotFoundError(f"{place} does not exist, or holds no weight file or checkpoint.")
    with tempfile.TemporaryDirectory(prefix="tk-ckpt-") as root:
        for name in items.keys() - {".", ".."}:  # Empty for now: the choice goes by their names.
            Path(root, name).touch()
        path = Path(root, place.name if item else "")
        try:
            for file in needed_files(path):
                name = file.relative_to(root).as_posix()
                if found := items.get(name) or Requests().describe(folder / name):
                    _download(folder / name, found, file)
            yield path
        except (ValueError, OSError) as error:  # It must name the URL, as the copy is about to go.
            error.args = tuple(a.replace(root, folder) if type(a) is str else a for a in error.args)
            raise


def _download(url: Url, item: Item, path: Path) -> None:
    def copy(begin: int) -> None:
        data = memoryview(bytearray(min(_RANGE, item.size - begin)))
        S3File(Requests(), url.parent, url, *item).read_into(begin, data)
        with path.open("r+b") as out:
            out.seek(begin)
            out.write(data)

    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    run_all(copy, range(0, item.size, _RANGE), THREADS, abandon=True)
