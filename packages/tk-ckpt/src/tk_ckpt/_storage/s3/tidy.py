"""Deleting what a head no longer lists."""

from collections.abc import Iterable

from tk_ckpt._base.threads import run_all
from tk_ckpt._base.url import Url
from tk_ckpt._format.head import SAVE, BucketHead
from tk_ckpt._storage.s3.probe import PROBE
from tk_ckpt._storage.s3.requests import THREADS, Requests
from tk_ckpt._storage.s3.upload import MARKER, abort_uploads


def delete_folders(requests: Requests, folders: Iterable[Url]) -> None:
    doomed: list[Url] = []

    def find(folder: Url) -> None:
        doomed.extend(folder / name for name in requests.listing(folder, deep=True).files)

    def delete(url: Url) -> None:
        if url.endswith(MARKER):  # The marker goes last, so that a kill loses no upload.
            abort_uploads(requests, Url(url.removesuffix(MARKER)))
        requests.delete(url)

    run_all(find, folders, THREADS, abandon=True)
    run_all(delete, doomed, THREADS, abandon=True)


def delete_leftovers(requests: Requests, root: Url, head: BucketHead) -> None:
    """Delete the saves of this head's writer and of earlier ones that the head does not list.

    That is safe however late it runs. Later heads derive from this one, and add only the saves of
    later writers, or this writer's own later saves, which it has not begun.
    """
    listing, kept = requests.listing(root), {folder.partition("/")[0] for folder in head.kept()}
    saves = [found for found in map(SAVE.fullmatch, listing.folders) if found]
    unlisted = [s[0] for s in saves if int(s[1]) <= head.writer.number and s[0] not in kept]
    delete_folders(requests, [root / name for name in unlisted])
    probes = [root / name for name in listing.files if PROBE.fullmatch(name)]
    run_all(requests.delete, probes, THREADS, abandon=True)
