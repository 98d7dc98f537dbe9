"""One save, from the snapshot to the durable folder."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tk_ckpt._base.tensors import describe, is_dtensor
from tk_ckpt._format.manifest import checksum, seal
from tk_ckpt._format.values import Encoder
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._job.setting import current_setting
from tk_ckpt._save import sharing
from tk_ckpt._save.merge import merge
from tk_ckpt._save.retention import Retention
from tk_ckpt._save.snapshot import Snapshot
from tk_ckpt._state.capture import capture
from tk_ckpt._storage import Draft, Store

logger = logging.getLogger("tk.ckpt")


class Writer:
    """Writes one checkpoint at a time. Only rank 0 lists the folder, locks it or renames in it."""

    def __init__(self, store: Store, retention: Retention, ranks: Ranks) -> None:
        self._store, self._retention, self._ranks = store, retention, ranks
        # The step that was restored, and the checkpoints that were then ahead of it.
        self.rewound: tuple[int, list[int]] | None = None
        self.outcome: dict[str, Any] | None = None  # Rank 0's word on the last good save.
        self._snapshot = Snapshot()
        self._done = threading.Event()  # `Thread.join` loses track of its thread on Ctrl-C.
        self._done.set()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def try_lock(self) -> bool:
        with contextlib.suppress(OSError, RuntimeError):
            self._take_lock()
            return True
        return False

    def _take_lock(self) -> None:
        if self._store.lock(wait=False):
            self._retention.forget()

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
            return [[place, share] for share in sharing.assign(offers)]

        place, share = self._ranks.meet(offer, plan)
        draft = Draft(*place)
        self.rewound, rewound = None, self.rewound
        problem = None
        try:
            self._snapshot.take({claim: save.parts[claim] for claim in share})
        except Exception as error:  # The other ranks hear of it at the next meeting.
            problem = error
        save.parts.clear()

        def finish(owner: object) -> None:
            try:
                self.outcome = self._ranks.meet(
                    lambda: self._write(save, draft, problem),
                    lambda reports: [self._commit(save, draft, reports)] * len(reports),
                    self._store.discard_drafts,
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
        self._store.unlock()
        self._snapshot.release()

    @contextlib.contextmanager
    def _naming(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = self._store.folder(step).path
            text = f"Cannot write the checkpoint {folder}: {error.strerror or error}"
            raise (OSError(error.errno, text) if error.errno else OSError(text)) from error

    def _prepare(self, save: "_Save") -> Draft:
        """On rank 0: check that the step may be saved, and make a folder for the files."""
        self._take_lock()
        self._store.discard_drafts()
        steps = self._store.steps()
        if self.rewound is not None and self.rewound[0] <= save.step:
            save.superseded = [step for step in self.rewound[1] if step in steps]
        staying = [step for step in steps if step not in save.superseded]
        if staying and staying[-1] > save.step:
            raise ValueError(
                f"Cannot save step {save.step}: {self._store.path} already has step {staying[-1]}. "
                "Call restore() to go on from there, restore(step) to go back to an earlier "
                "checkpoint, or use another folder."
            )
        if save.step in staying and not save.metrics:
            save.metrics = self._retention.metrics(save.step) or {}
        return self._store.begin(save.step)

    def _write(self, save: "_Save", draft: Draft, problem: Exception | None) -> dict[str, Any]:
        if problem is not None:
            raise problem
        with self._naming(save.step):
            return save.report | self._snapshot.write(self._store, draft, self._ranks.rank)

    def _commit(self, save: "_Save", draft: Draft, reports: list[Any]) -> dict[str, Any]:
        """On rank 0, once all files are flushed: publish the checkpoint, then drop old ones."""
        tables = merge(reports)
        metrics = {name: Encoder().encode(value, (name,)) for name, value in save.metrics.items()}
        head = {"step": save.step, "metrics": metrics, **save.setting, "world_size": len(reports)}
        raw = seal(head | tables)
        self._retention.forget([save.step, *save.superseded])
        with self._naming(save.step):
            aside = self._store.commit(draft, raw, list(tables["files"]), save.superseded)
        if aside:
            logger.warning("Moved the later steps %s to %s.", save.superseded, aside)
        logger.info("Saved %s.", self._store.folder(save.step).path)
        sizes = {name: file["size"] for name, file in tables["files"].items()}
        self._retention.note_saved(save.step, save.metrics, sizes, raw)
        try:
            self._retention.prune()
        except OSError as error:  # The new checkpoint is safe, so the run can go on.
            logger.warning("Cannot delete an old checkpoint: %s", error)
        return {"best_step": self._retention.best_step()}


class _Save:
    """What the training thread finds out for the writer's thread."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.metrics: dict[str, Any] = {}
        self.setting: dict[str, Any] = {}
        self.superseded: list[int] = []
        self.parts: dict[str, sharing.Part] = {}  # By claim.
        self.report: dict[str, Any] = {}

    def describe(self, state: Mapping[str, Any], ranks: Ranks) -> dict[str, int]:
        """Read the state, and return the size of each part that this rank could write."""
        entries, tensors = capture(state)
        parts = sharing.cut(tensors, ranks.size)
        self.parts = dict(zip(sharing.claims(parts, ranks.rank), parts, strict=True))
        self.setting = current_setting({part.data.device for part in parts})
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
