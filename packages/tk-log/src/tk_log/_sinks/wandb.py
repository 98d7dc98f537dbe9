"""Weights & Biases. A run there cannot be rewound, so what it has already is not sent again."""

import collections
import hashlib
import os
import sys
from pathlib import Path
from typing import Any

import wandb

from tk_log._base.append import AppendFile
from tk_log._base.files import read_file
from tk_log._base.secrets import mask_arguments
from tk_log._format.media import histogram_of, image_file
from tk_log._format.rows import Row
from tk_log._sinks.sink import Sink, curves

_REMEMBERED_ROWS = 100_000  # A restart repeats only the last ones.


class WeightsAndBiases(Sink):
    def __init__(self, directory: Path, run_id: str, config: dict[str, Any]) -> None:
        self._directory, self._record = directory, directory / "wandb/tk-sent.txt"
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
        self._sent = collections.deque[bytes](maxlen=_REMEMBERED_ROWS)  # Lines for the record.
        self._known: set[bytes] = set()  # Digests of the values that W&B has.

    def rewind(self, lines: list[bytes], is_restored: bool) -> None:
        sent = [*read_file(self._record).splitlines(), *self._sent][-_REMEMBERED_ROWS:]
        self._known = set(b" ".join(sent).split()) if self._is_ours and is_restored else set()

    def write(self, row: Row) -> None:
        values = dict(curves(row))
        digests = {key: _digest(row["step"], key, value) for key, value in values.items()}
        new = [key for key, digest in digests.items() if digest not in self._known]
        self._known.difference_update(digests.values())
        if new or not values:
            self._run.log({"step": row["step"], **{key: self._media(values[key]) for key in new}})
            self._sent.append(b" ".join([b"%d" % row["step"], *(digests[key] for key in new)]))

    def close(self, failed: bool) -> None:
        if self._is_ours:
            self._run.finish(exit_code=int(failed))
            # Only now is delivery certain, and a point that comes twice is better than a gap.
            self._record.parent.mkdir(exist_ok=True)
            with AppendFile(self._record) as file:
                file.write(b"\n".join([b"", *self._sent]))

    def _media(self, value: Any) -> Any:
        if name := image_file(value):
            return wandb.Image(str(self._directory / name))
        if histogram := histogram_of(value):
            return wandb.Histogram(np_histogram=histogram)
        return value


def _digest(step: int, key: str, value: object) -> bytes:
    return hashlib.blake2b(ascii((step, key, value)).encode(), digest_size=8).hexdigest().encode()
