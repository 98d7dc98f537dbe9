"""A bucket's whole prefix, as an S3 client has copied it to a disk."""

from pathlib import Path

from tk_ckpt._common.files import make_folder, rename, retry, status, sync_folder
from tk_ckpt._format.head import HEAD, MAX_BYTES, BucketHead, by_step, parse_head
from tk_ckpt._storage.names import folder_name


def downloaded_folders(root: Path) -> dict[int, Path]:
    """Return the checkpoints that a copied head lists, wherever `adopt` has left them."""
    head = _read_head(root)
    folders = {
        step: root / name for step, name in by_step(head.checkpoints if head else []).items()
    }
    moved = {step: root / folder_name(step) for step, path in folders.items() if not status(path)}
    return folders | moved


def adopt(root: Path) -> None:
    """Make it an ordinary folder of checkpoints. After a kill this is simply done again."""
    if (head := _read_head(root)) is None:
        return
    places = [root / f"superseded-{n + 1}" for n in range(len(head.superseded))]
    for place, folders in zip([*places, root], [*head.superseded, head.checkpoints], strict=True):
        for step, name in by_step(folders).items():
            if status(root / name) and not status(target := place / folder_name(step)):
                make_folder(place)
                rename(root / name, target)
                sync_folder(place)
    rename(root / HEAD, root / f".{HEAD}.adopted")
    sync_folder(root)


def _read_head(root: Path) -> BucketHead | None:
    found = status(path := root / HEAD)
    if found is None or found.st_size > MAX_BYTES:
        return None
    head = parse_head(retry(path, path.read_bytes), path)
    if head is None and any(root.glob("save-*/step-*")):
        raise OSError(f"{path} is corrupt. Download it again, or name one save-*/step-* folder.")
    return head
