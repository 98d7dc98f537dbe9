"""Images and histograms as values of a row."""

import functools
import hashlib
import io
import math
import re
from pathlib import PurePosixPath
from typing import Any

from tk_log._base.collectives import whole
from tk_log._common import logger
from tk_log._common.extras import require
from tk_log._format.folder import IMAGES

IMAGE = "$image"
HISTOGRAM = "$histogram"
OWN_NAME = re.compile(r"-?\d+-\w*-[0-9a-f]{16}\.png")

_MAX_BINS = 512  # What Weights & Biases takes.
_MAX_PIXELS = 2**26
_CHANNELS = (1, 3, 4)


class Image:
    """A picture for `Run.log`, which keeps it as a PNG file. It needs Pillow.

    Args:
        data: A PIL image, a matplotlib figure, or a tensor or array of shape (H, W), (C, H, W) or
            (H, W, C) with 1, 3 or 4 channels. A batch of the last two becomes a grid. Floats run
            from 0 to 1 and integers from 0 to 255, or to 65,535 in a uint16 image that passes 255.
            Values beyond are clipped, and NaN is 0.

    Examples:
        >>> import torch
        >>> Image(torch.zeros(6, 3, 32, 32))
        <Image of 96 x 64 pixels>
    """

    def __init__(self, data: Any) -> None:
        require("PIL", "images", "Image", "pillow")
        import PIL.Image

        file = io.BytesIO()
        if hasattr(data, "savefig"):
            data.savefig(file, format="png", metadata={"Software": None})
        elif isinstance(data, PIL.Image.Image) and data.mode[0] not in "FI":  # Those are not 8-bit.
            is_png = data.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
            (data if is_png else data.convert("RGB")).save(file, "PNG")
        else:
            PIL.Image.fromarray(_pixels(data)).save(file, "PNG")
        self._png = file.getvalue()

    def __repr__(self) -> str:
        return "<Image of {} x {} pixels>".format(*png_size(self._png))

    def _value(self, step: int, key: str) -> dict[str, str]:
        # Named by its content, so a step that is repeated exactly gives the same row.
        words = re.sub(r"[^A-Za-z0-9]+", "_", key)[:60]
        digest = hashlib.sha256(self._png).hexdigest()[:16]
        return {IMAGE: f"{IMAGES}/{step:09}-{words}-{digest}.png"}


class Histogram:
    """The distribution of a tensor's or array's values, for `Run.log`.

    The bins are of equal width, from the least finite value to the greatest. NaN and infinities
    are counted apart. It copies a GPU's tensor to the CPU at once.

    Args:
        values: Real numbers, in any shape.
        bins: How many bins, up to 512.

    Examples:
        >>> Histogram([0, 1, 1, 4, float("nan")], bins=2)
        <Histogram {'counts': [3, 1], 'edges': [0.0, 2.0, 4.0], 'not_finite': 1}>
    """

    def __init__(self, values: Any, bins: int = 64) -> None:
        import numpy as np

        if type(bins) is not int or not 1 <= bins <= _MAX_BINS:
            raise ValueError(f"bins={bins!r}; give a number of bins from 1 to {_MAX_BINS}.")
        flat = _array(values.compressed() if np.ma.isMA(values) else values, "Histogram").ravel()
        finite = flat[np.isfinite(flat)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        if low == high:
            low, high = low - 0.5, high + 0.5
        shares = np.arange(bins + 1) / bins
        # Not linspace, whose `high - low` may overflow. Rounding must not make the edges fall.
        edges = np.maximum.accumulate((low * (1 - shares) + high * shares).clip(low, high))
        counts, _ = np.histogram(finite.view(np.uint8) if finite.dtype == bool else finite, edges)
        others = flat.size - finite.size
        self._summary = {"counts": counts.tolist(), "edges": edges.tolist(), "not_finite": others}

    def __repr__(self) -> str:
        return f"<Histogram {self._summary}>"


def image_file(value: object) -> str | None:
    """Return the file in the run's folder that a row's value refers to, if it is an image."""
    if isinstance(value, dict) and isinstance(path := value.get(IMAGE), str):
        return f"{IMAGES}/{PurePosixPath(path).name}"  # An edited row cannot point elsewhere.
    return None


def histogram_of(value: object) -> tuple[list[int], list[float]] | None:
    """Return the counts and the edges, if a row's value is a histogram."""
    match value:
        case {"$histogram": {"counts": [_, *_] as counts, "edges": [_, *_] as edges}} if all(
            isinstance(number, int | float) for number in (*counts, *edges)
        ):
            return list(counts), list(edges)
    return None


def png_size(png: bytes) -> tuple[int, int]:
    """Return the width and the height in a PNG file's header."""
    return int.from_bytes(png[16:20]), int.from_bytes(png[20:24])


def _array(data: Any, caller: str) -> Any:
    import numpy as np

    if hasattr(data, "detach"):
        data = whole("the values", data, caller).detach().to_dense().cpu()
        if data.is_floating_point() and data.element_size() < 4:  # NumPy has no bfloat16.
            data = data.float()
        data = data.numpy(force=True)
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        given = f"{type(data).__name__} of {array.dtype}"
        raise TypeError(f"{caller} takes a tensor or array of real numbers; got a {given}.")
    return array


def _pixels(data: Any) -> Any:
    """Return uint8 pixels of shape (H, W) or (H, W, C)."""
    import numpy as np

    array = _array(data, "Image")
    shape = array.shape
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim in (3, 4):
        # Where both would fit, torch has the channels first and NumPy has them last.
        is_last = shape[-1] in _CHANNELS and not hasattr(data, "detach")
        array = np.moveaxis(array, -3, -1) if shape[-3] in _CHANNELS and not is_last else array
    if array.ndim not in (3, 4) or array.shape[-1] not in _CHANNELS or not array.size:
        raise ValueError(f"An Image has 1, 3 or 4 channels of H x W pixels, not shape {shape}.")
    if math.prod(array.shape[:-1]) > _MAX_PIXELS:
        raise ValueError(f"An Image of shape {shape} has over {_MAX_PIXELS} pixels; give fewer.")
    white = 255 if array.dtype.kind in "iu" else 1
    if array.dtype.name == "uint16" and array.max() > 255:  # The name is that of both byte orders.
        white = 65_535
    scaled = np.nan_to_num(array.astype(np.float32) / white, posinf=1, neginf=0)
    if scaled.min() < -0.5 or scaled.max() > 1.5:  # A model's output may overshoot a little.
        _warn_of_clipping(white)
    array = (scaled.clip(0, 1) * 255).round().astype(np.uint8)
    if array.ndim == 4:
        count, height, width, channels = array.shape
        across = math.ceil(math.sqrt(count))
        down = math.ceil(count / across)
        array = np.pad(array, [(0, across * down - count), (0, 0), (0, 0), (0, 0)])
        array = array.reshape(down, across, height, width, channels).swapaxes(1, 2)
        array = array.reshape(down * height, across * width, channels)
    return array[..., 0] if array.shape[-1] == 1 else array


@functools.cache
def _warn_of_clipping(white: int) -> None:
    logger.warning("An Image was clipped to the range 0 to %d. Scale it first.", white)
