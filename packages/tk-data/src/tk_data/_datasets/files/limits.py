"""The largest sample and block that `Files` reads. They keep a small file from filling memory."""

from tk_data._storage.store import DataError

SAMPLE_BYTES = 2**28
BLOCK_BYTES = 2**32
BLOCK_SAMPLES = 2**24


class LimitError(DataError):
    pass


def sample_too_large(place: str) -> LimitError:
    return LimitError(
        f"{place} is larger than the limit for one sample, {SAMPLE_BYTES / 2**20:g} MiB. "
        "Split it or leave it out."
    )


def block_too_large(place: str, fix: str) -> LimitError:
    return LimitError(
        f"{place} has to be read as one block, and is past the limit for that: "
        f"{BLOCK_BYTES / 2**30:g} GiB inflated, or {BLOCK_SAMPLES:,} samples. {fix}"
    )
