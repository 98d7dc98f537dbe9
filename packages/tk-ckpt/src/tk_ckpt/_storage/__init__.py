"""Where checkpoints are kept. No other module touches their files."""

from tk_ckpt._common.lock import LockedError
from tk_ckpt._storage.locate import (
    exists,
    find_checkpoints,
    is_checkpoint,
    is_file,
    local_path,
    locate,
    open_folder,
    open_store,
    resolve,
)
from tk_ckpt._storage.protocol import Draft, File, Folder, Location, Store

__all__ = [
    "Draft",
    "File",
    "Folder",
    "Location",
    "LockedError",
    "Store",
    "exists",
    "find_checkpoints",
    "is_checkpoint",
    "is_file",
    "local_path",
    "locate",
    "open_folder",
    "open_store",
    "resolve",
]
