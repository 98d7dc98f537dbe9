"""Checkpoints as read-only mappings, for notebooks and evaluation scripts."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from tk_ckpt._base.tree import listing
from tk_ckpt._base.url import Address
from tk_ckpt._common import logger
from tk_ckpt._format.manifest import DamagedError, Head, Manifest, checksum, read_head
from tk_ckpt._format.stages import JoinedEntry
from tk_ckpt._read.reader import Reader, deleted_error, with_newest
from tk_ckpt._state.merge import build
from tk_ckpt._storage import Folder, Location, exists, find_checkpoints, is_file

Result = TypeVar("Result")

_MAX_OPEN_FILES = 256  # Over all checkpoints. A process may have only 1,024 by default.
_HEAD_BYTES = 8192  # Of a manifest. They usually hold the step and the metrics.
_NEWEST = 32
_open_readers: "weakref.WeakSet[Reader]" = weakref.WeakSet()


class Checkpoint(Mapping[str, Any]):
    """A saved checkpoint, as a read-only mapping from the names in `state` to what was saved.

    `read_checkpoint` and `list_checkpoints` make these. Each look-up reads and verifies that one
    entry, and returns new CPU tensors with their shards joined. An object's entry is its state
    dict, or else a stand-in with its attributes. Pipeline stages are joined; of other state that
    differs by rank, it is the first rank's.

    A look-up raises `ValueError` if the entry is corrupt, and `FileNotFoundError` if a running
    job has deleted or replaced the checkpoint and its files were not open.

    Examples:
        >>> import tempfile, torch
        >>> from tk_ckpt import Checkpointer
        >>> folder = tempfile.TemporaryDirectory()
        >>> with Checkpointer(folder.name, {"counts": torch.arange(3), "epoch": 1}) as checkpoints:
        ...     checkpoints.save(50, {"loss": 0.25})
        >>> checkpoint = read_checkpoint(folder.name)
        >>> checkpoint.step, checkpoint.metrics, dict(checkpoint)
        (50, {'loss': 0.25}, {'counts': tensor([0, 1, 2]), 'epoch': 1})
        >>> folder.cleanup()
    """

    def __init__(self, _folder: Folder) -> None:
        self._folder = _folder
        self._reader: Reader | None = None
        self._head: Head | None = None
        self._names: list[str] | None = None
        self._version: str | None = None  # The manifest's checksum, once the entries were seen.

    @property
    def path(self) -> Address:
        """The checkpoint's own folder. In a bucket it is a URL, as a `str`."""
        return self._folder.real_path()

    @property
    def step(self) -> int:
        """The step at which it was saved."""
        return self._read_head().step if (step := self._folder.listed_step) is None else step

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics that were passed to `save`."""
        return dict(self._read_head().metrics)

    def __getitem__(self, name: str) -> Any:
        def read(reader: Reader) -> Any:
            if name not in reader.manifest.entries:
                raise KeyError(f"{self.path} has no entry {name!r}. It has: {listing(self, 20)}.")
            joined = JoinedEntry(reader.manifest, name)
            if joined.complaint:
                logger.warning("%s", joined.complaint)
            return build(reader.load(joined.value), None, (name,), None)

        return self._read(read)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entry_names())

    def __len__(self) -> int:
        return len(self._entry_names())

    # Mapping's own versions of these two would read tensors.
    def __contains__(self, name: object) -> bool:
        return name in self._entry_names()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path.name)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}  # Open files belong to this object and process.

    def _read_head(self) -> Head:
        """Take the manifest's first lines if they are sound, and else the whole of it."""
        try:
            self._head = self._head or read_head(self._folder.read_manifest(_HEAD_BYTES))
            if self._head is None or self._folder.listed_step not in (None, self._head.step):
                self._head = _head_of(self._folder.manifest(lazy=True))
        except DamagedError as error:
            raise error if self._folder.exists() else deleted_error(self._folder) from None
        return self._head

    def _entry_names(self) -> list[str]:
        if self._names is None:
            self._names = self._read(lambda reader: list(reader.manifest.entries))
        return self._names

    def _read(self, use: Callable[[Reader], Result]) -> Result:
        if self._reader is not None:
            # On NFS an open file does not outlive its checkpoint. Opening it again tells why.
            with contextlib.suppress(DamagedError):
                return use(self._reader.share())

        def use_same(reader: Reader) -> Result:
            self._remember(reader.manifest)
            return use(reader)

        return with_newest(self._folder, use_same, lazy=True)

    def _remember(self, manifest: Manifest) -> None:
        version = checksum(manifest.raw)
        if self._version not in (None, version):
            raise FileNotFoundError(
                f"{self.path} has been saved again since it was first read, and its entries must "
                "not be mixed. Open it again with read_checkpoint."
            )
        self._version, self._head, self._names = version, _head_of(manifest), [*manifest.entries]


def _head_of(manifest: Manifest) -> Head:
    return Head(manifest.step, manifest.metrics, manifest.forked_from)


def read_checkpoint(path: Location) -> Checkpoint:
    """Open a checkpoint for reading, with no live state, process group or write permission.

    Its files stay open as long as the result lives. So on a local disk it stays readable when a
    running job deletes it, and its disk space is freed only then.

    Args:
        path: A checkpoint, or a folder of checkpoints or a run's folder for the newest. It may
            be an `s3://` URL.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        ValueError: Its manifest is corrupt or of a later format, or a data file is missing.
    """

    def hold(reader: Reader) -> Checkpoint:
        checkpoint = Checkpoint(reader.folder)
        checkpoint._remember(reader.manifest)
        if sum(len(other.files) for other in [reader, *_open_readers]) <= _MAX_OPEN_FILES:
            checkpoint._reader = held = reader.share()
            reader.files = {}  # So that closing it leaves them open.
            _open_readers.add(held)
            weakref.finalize(checkpoint, held.close)
        return checkpoint

    return with_newest(path, hold, lazy=True)


def list_checkpoints(directory: Location) -> list[Checkpoint]:
    """Return the checkpoints of a folder or a run's folder, oldest first. It reads no tensor.

    Their files are not kept open. To read one that a running job may soon delete, pass its
    `path` to `read_checkpoint`.

    Raises:
        FileNotFoundError: `directory` does not exist or is a file. An empty one gives `[]`.
    """
    try:
        folders = find_checkpoints(directory)
    except FileNotFoundError:
        if not exists(directory) or is_file(directory):
            raise
        return []
    checkpoints = [Checkpoint(folder) for folder in folders]
    # A running job soon deletes some of the newest, so their metrics are read while they exist.
    for checkpoint in checkpoints[-_NEWEST:]:
        with contextlib.suppress(ValueError, FileNotFoundError):  # Asking raises it again.
            checkpoint._read_head()
    return checkpoints
