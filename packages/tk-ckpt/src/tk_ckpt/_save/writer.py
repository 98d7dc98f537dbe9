"""One save, from the snapshot to the durable folder."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tk_ckpt._base.tensors import describe, is_dtensor
from tk_ckpt._format.manifest import checksum, seal
from tk_ckpt._format.values import Encoder
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._save import sharing as _shares
from tk_ckpt._save.merge import merge
from tk_ckpt._save.retention import Retention
from tk_ckpt._save.snapshot import Snapshot
from tk_ckpt._state.capture import capture
from tk_ckpt._storage import posix as _folder
from tk_ckpt._storage.lock import Lock

logger = logging.getLogger("tk.ckpt")


def setting(devices: set[torch.device]) -> dict[str, Any]:
    """Describe what a run's bits depend on, given the devices of its tensors."""
    names = {
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        for device in devices
    }
    return {
        "torch_version": str(torch.__version__),
        "device": ", ".join(sorted(names - {"cpu"})) or "cpu",
        "threads": torch.get_num_threads(),
    }


class Writer:
    """Writes one checkpoint at a time. Only rank 0 lists the folder, locks it or renames in it."""

    def __init__(self, retention: Retention, ranks: Ranks) -> None:
        self.directory, self._retention, self._ranks = retention.directory, retention, ranks
        # The step that was restored, and the checkpoints that were then ahead of it.
        self.rewound: tuple[int, list[int]] | None = None
        self.outcome: dict[str, Any] | None = None  # Rank 0's word on the last good save.
        self._snapshot = Snapshot()
        self._lock: Lock | None = None
        self._done = threading.Event()  # `Thread.join` loses track of its thread on Ctrl-C.
        self._done.set()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def try_lock(self) -> bool:
        with contextlib.suppress(OSError, RuntimeError):
            self._take_lock()
        return self._lock is not None

    def _take_lock(self) -> None:
        if self._lock is None:
            _folder.make_folder(self.directory)
            self._lock = Lock(self.directory)
            self._retention.known.clear()

    def start(
        self,
        state: Mapping[str, Any],
        step: int,
        read_metrics: Callable[[], dict[str, Any]],
        owner: object,
    ) -> None:
        """Take the snapshot and start the write, which keeps `owner` alive."""
        save = _Save(step)

        def offer() -> dict[str, int]:
            save.metrics = read_metrics()
            return save.describe(state, self._ranks)

        def plan(offers: list[dict[str, int]]) -> list[Any]:
            with self._naming(step):
                place = self._prepare(save)
            return [[*place, share] for share in _shares.assign(offers)]

        staging, generation, share = self._ranks.meet(offer, plan)
        self.rewound, rewound = None, self.rewound
        file = self.directory / staging / _folder.data_file_name(self._ranks.rank, generation)
        problem = None
        try:
            self._snapshot.take({claim: save.parts[claim] for claim in share})
        except Exception as error:  # The other ranks hear of it at the next meeting.
            problem = error
        save.parts.clear()

        def finish(owner: object) -> None:
            try:
                self.outcome = self._ranks.meet(
                    lambda: self._write(save, file, problem),
                    lambda reports: [self._commit(save, file.parent, reports)] * len(reports),
                    lambda: _folder.sweep(self.directory),
                )
            except BaseException as error:
                logger.error("The checkpoint of step %d was not saved: %s", step, error)
                self._failure, self.rewound = error, rewound
            finally:
                self._done.set()

        # Not a daemon, so that a script's last checkpoint is finished before it exits.
        self._thread = threading.Thread(
            target=finish, args=(owner,), name="tk-ckpt writer", daemon=False
        )
        self._done.clear()
        try:
            self._thread.start()
        except RuntimeError:  # The interpreter is exiting, or has no thread to spare.
            self._thread = None
            finish(owner)

    def join(self) -> None:
        self._done.wait()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def wait(self) -> None:
        """Wait for the write, and raise its failure, once."""
        self.join()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        self.join()
        if self._lock is not None:
            self._lock.release()
            self._lock = None
        self._snapshot.release()

    @contextlib.contextmanager
    def _naming(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = self.directory / _folder.folder_name(step)
            text = f"Cannot write the checkpoint {folder}: {error.strerror or error}"
            raise (OSError(error.errno, text) if error.errno else OSError(text)) from error

    def _prepare(self, save: "_Save") -> tuple[str, int]:
        """On rank 0: check that the step may be saved, and make a folder for the files."""
        self._take_lock()
        _folder.sweep(self.directory)
        steps = _folder.list_steps(self.directory)
        if self.rewound is not None and self.rewound[0] <= save.step:
            save.superseded = [step for step in self.rewound[1] if step in steps]
        staying = [step for step in steps if step not in save.superseded]
        if staying and staying[-1] > save.step:
            raise ValueError(
                f"Cannot save step {save.step}: {self.directory} already has step {staying[-1]}. "
                "Call restore() to go on from there, restore(step) to go back to an earlier "
                "checkpoint, or use another folder."
            )
        if save.step in staying and not save.metrics:
            save.metrics = self._retention.metrics(save.step) or {}
        staging = _folder.temporary_name("writing")
        (self.directory / staging).mkdir()
        folder = self.directory / _folder.folder_name(save.step)
        return staging, _folder.next_generation(folder) if save.step in staying else 0

    def _write(self, save: "_Save", file: Path, problem: Exception | None) -> dict[str, Any]:
        if problem is not None:
            raise problem
        with self._naming(save.step):
            if self._ranks.rank:
                _check_shared(file.parent)
            description, pieces = self._snapshot.write(file)
            if self._ranks.rank:
                _folder.sync_folder(file.parent)
        return {**save.report, "file": [file.name, description], "pieces": pieces}

    def _commit(self, save: "_Save", staging: Path, reports: list[Any]) -> dict[str, Any]:
        """On rank 0, once all files are flushed: publish the checkpoint, then drop old ones."""
        tables = merge(reports)
        metrics = {name: Encoder().encode(value, (name,)) for name, value in save.metrics.items()}
        head = {"step": save.step, "metrics": metrics, **save.setting, "world_size": len(reports)}
        raw = seal(head | tables)
        folder = self.directory / _folder.folder_name(save.step)
        for step in [save.step, *save.superseded]:
            self._retention.known.pop(step, None)
        with self._naming(save.step):
            _folder.stage_manifest(staging, raw)
            if save.superseded:
                aside = _folder.move_aside(self.directory, save.superseded)
                logger.warning("Moved the later steps %s to %s.", save.superseded, aside)
            _folder.publish(staging, folder, list(tables["files"]))
        logger.info("Saved %s.", folder)
        self._retention.known[save.step] = save.metrics
        best_step = self._retention.best_step()
        self._retention.prune(best_step)
        return {"best_step": best_step}


class _Save:
    """What the training thread finds out for the writer's thread."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.metrics: dict[str, Any] = {}
        self.setting: dict[str, Any] = {}
        self.superseded: list[int] = []
        self.parts: dict[str, _shares.Part] = {}  # By claim.
        self.report: dict[str, Any] = {}

    def describe(self, state: Mapping[str, Any], ranks: Ranks) -> dict[str, int]:
        """Read the state, and return the size of each part that this rank could write."""
        entries, tensors = capture(state)
        parts = _shares.cut(tensors, ranks.size)
        self.parts = dict(zip(_shares.claims(parts, ranks.rank), parts, strict=True))
        self.setting = setting({part.data.device for part in parts})
        meshes: dict[Any, str] = {}
        described: dict[str, Any] = {}
        for name, tensor in tensors.items():
            mesh = tensor.device_mesh if is_dtensor(tensor) else None  # type: ignore[attr-defined]
            if mesh is not None and mesh not in meshes:
                meshes[mesh] = checksum(str(mesh.mesh.tolist()).encode())
            described[name] = {"facts": describe(tensor), "mesh": meshes.get(mesh), "claims": []}
        for claim, part in self.parts.items():
            described[part.name]["claims"].append(claim)
        self.report = {"entries": entries, "tensors": described}
        return {claim: part.data.nbytes for claim, part in self.parts.items()}


def _check_shared(staging: Path) -> None:
    """Make sure that rank 0's folder is here. Unlike a look-up, `mkdir` always asks the server."""
    try:
        staging.mkdir(parents=True)
    except FileExistsError:
        return
    staging.rmdir()
    raise OSError("this rank does not see rank 0's folder. All ranks need one shared folder")
