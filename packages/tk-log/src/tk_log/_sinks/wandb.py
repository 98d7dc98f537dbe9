"""Weights & Biases. A run there cannot be rewound, so what it has already is not sent again."""

import contextlib
import hashlib
import os
import sys
from pathlib import Path
from typing import Any

import wandb

from tk_log._base.append import AppendFile
from tk_log._base.files import read_file
from tk_log._base.secrets import mask_arguments
from tk_log._format.media import histogram_of, image_path
from tk_log._format.rows import Row, decode
from tk_log._sinks.sink import Sink, curves


class WeightsAndBiases(Sink):
    def __init__(self, directory: Path, run_id: str, config: dict[str, Any]) -> None:
        self._directory = directory
        self._is_ours = wandb.run is None
        name = os.environ.get("WANDB_NAME", directory.name)
        arguments, sys.argv = sys.argv, mask_arguments(sys.argv)  # wandb uploads them.
        try:
            self._run = wandb.run or wandb.init(id=run_id, resume="allow", dir=directory, name=name)
        finally:
            sys.argv = arguments
        self._run.config.update(config, allow_val_change=True)
        # wandb drops a row whose own step is not past the last, so ours is a metric to it.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        self._sent = _Sent(directory / "wandb") if self._is_ours else None
        self._known: set[bytes] = set()

    def rewind(self, lines: list[bytes], is_restored: bool) -> None:
        last = decode(lines[-1]) if lines else None
        self._known = set()
        if self._sent and is_restored:
            self._known = self._sent.since(last["step"] if last else None)

    def write(self, row: Row) -> None:
        values = dict(curves(row))
        marks = {key: _mark(row["step"], key, value) for key, value in values.items()}
        new = [key for key, mark in marks.items() if mark not in self._known]
        self._known.difference_update(marks.values())
        if new or not values:
            self._run.log({"step": row["step"], **{key: self._media(values[key]) for key in new}})
            if self._sent:
                self._sent.add(row["step"], [marks[key] for key in new])

    def close(self, failed: bool) -> None:
        if self._sent:
            with contextlib.closing(self._sent.file):
                self._run.finish(exit_code=int(failed))
            self._sent.confirm()

    def _media(self, value: Any) -> Any:
        if path := image_path(self._directory, value):
            return wandb.Image(str(path))
        if histogram := histogram_of(value):
            return wandb.Histogram(np_histogram=histogram)
        return value


class _Sent:
    """Digests of the values that W&B has, by step.

    They are confirmed when an attempt finishes its W&B run. A killed attempt may not have
    delivered its last values, and a point that comes twice is better than a gap.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._confirmed, self._pending = folder / "tk-sent.txt", folder / "tk-sending.txt"
        self.file = AppendFile(self._pending)
        self.file.truncate(0)

    def add(self, step: int, marks: list[bytes]) -> None:
        self.file.write(b" ".join([b"%d" % step, *marks]) + b"\n")

    def confirm(self) -> None:
        with AppendFile(self._confirmed) as file:
            file.write(b"\n" + read_file(self._pending))
        self._pending.unlink()

    def since(self, step: int | None) -> set[bytes]:
        found: set[bytes] = set()
        for line in (read_file(self._confirmed) + read_file(self._pending)).splitlines():
            with contextlib.suppress(ValueError):  # A blank or torn line.
                first, *marks = line.split()
                if step is None or int(first) >= step:
                    found.update(marks)
        return found


def _mark(step: int, key: str, value: object) -> bytes:
    return hashlib.blake2b(ascii((step, key, value)).encode(), digest_size=8).hexdigest().encode()
