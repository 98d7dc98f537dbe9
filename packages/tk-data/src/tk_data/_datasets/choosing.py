"""Which files in a folder are data, as far as that holds for `Files` and `Tokens` alike."""

import os
import re
from collections.abc import Hashable, Iterable

from tk_data._common import logger
from tk_data._common.groups import distributed
from tk_data._common.text import printable
from tk_data._storage.paths import Listing, parts
from tk_data._storage.store import DataError, File

# What common tools put beside the data: tk, Hugging Face's datasets, Spark, Delta and Megatron too.
_is_clutter = re.compile(
    r"""
    /(__MACOSX | __pycache__ | _temporary | _spark_metadata | _delta_log | _change_data
      | index-cache)/ | /(blocks|indexes)/[0-9a-f]{32}$
    | /((README|LICEN[CS]E|NOTICE|CITATION|(MD5|SHA\d+)SUMS)(\.(txt|rst|cff))? | Thumbs\.db
      | desktop\.ini | _SUCCESS | __len__ | _info\.json | _(common_)?metadata
      | _(committed|started)_\w* | cache-[0-9a-f]{16}\w*\.arrow | [0-9a-f]{32}\.partial)$
    | (\.(md|py|sh|ipynb|ya?ml|log|lock|crc|md5|sha\d*|idx|index|ds\.metadata) | _\$folder\$
      | -description\.txt | [-_](doc|document|sample|shuffle|dataset)_(idx|index)\.npy)$
    """,
    re.VERBOSE,
).search
_is_kept_index = re.compile(r"/[0-9a-f]{32}$").search
# What comes before a split's word in a name, and the word.
_SPLIT = re.compile(r"(.*?)(?<![a-z])(train(?:ing)?|val|valid|validation|dev|eval|test)(?![a-z])")
_OTHER_KINDS = {
    rb"version https://git-lfs": "a Git LFS pointer; get the data with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "an HTML or XML page; download the file by its direct link",
    rb"FEA1": "in version 1 of Feather; write it as Parquet",
    rb"\x89HDF\r\n": "an HDF5 file; write its rows as Parquet, or its tokens with numpy.save",
    rb"PK\x03\x04": "a zip archive, as zip, torch.save and numpy.savez write; save its data alone",
    rb"MMIDIDX\0\0": "a Megatron index; give Tokens the .bin file beside it",
    rb"\x1f\x8b\x08": "compressed with gzip; decompress it",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard; decompress it",
    rb"BZh\d1AY": "compressed with bzip2; decompress it",
    rb"\xfd7zXZ\0": "compressed with xz; decompress it",
    rb"\x04\x22\x4d\x18": "compressed with LZ4; decompress it",
}


def notice(message: str) -> None:
    """Log on the first rank only, since all ranks tend to build the same datasets."""
    if not (dist := distributed()) or dist.get_rank() == 0:
        logger.warning(printable(message))


def candidates(listing: Listing) -> tuple[list[File], list[File]]:
    """Return the files that may be data, and those that a folder hides by a leading underscore."""
    given, shown, hidden = parts(listing.name), list[File](), list[File]()
    for file in sorted(listing.files):
        names = [name for name in file.url.split("/") if name not in given]
        if not _is_clutter(f"/{'/'.join(names)}"):
            is_hidden = listing.is_folder and any(n[:1] == "_" and "=" not in n for n in names)
            (hidden if is_hidden else shown).append(file)
    is_specific = not (listing.is_folder or listing.name.endswith("*"))  # As `*.log` is.
    return listing.files if is_specific and not shown else shown, hidden


def report_unread(listing: Listing, files: list[File]) -> None:
    if files := [file for file in files if file.size and not _is_kept_index(file.url)]:
        notice(
            f"{len(files)} of the files in {listing.name} are not read, such as {files[0].url}. If "
            "they are data, name them in a list."
        )


def shape(name: str) -> str:
    """Return what the shards of a series share: a name without its numbers, hashes and suffixes."""
    return re.sub(r"\b[0-9a-f]*\d[0-9a-f]*\b|\.[^\d/][^/]*$|[\d._-]", "", name)


def refuse_other_kinds(file: File, head: bytes) -> None:
    """Say what a file is, if its first bytes show that it cannot be read as it is."""
    for magic, kind in _OTHER_KINDS.items():
        if re.match(magic, head):
            raise DataError(f"{file.url} is {kind}.")


def refuse_splits(folder: str, files: list[File]) -> None:
    """Raise if a folder has names that agree up to words such as `train` and `test`."""
    shared = os.path.commonprefix([file.url for file in files]).rfind("/") + 1  # noqa: RUF071
    training, held_out = dict[str, str](), dict[str, str]()
    for file in files:
        if name := _SPLIT.match(file.url[shared:].lower()):
            side = training if name[2].startswith("train") else held_out
            side.setdefault(shape(name[1]), file.url)
    for key in sorted(training.keys() & held_out.keys()):
        raise ValueError(
            f"{folder} holds several splits, such as {training[key]} and {held_out[key]}. "
            "Choose with a glob."
        )
    if training and held_out:
        notice(
            f"{min(training.values())} and {min(held_out.values())} are read as one dataset. If "
            "they are different splits, choose with a glob."
        )


def report_copies(contents: Iterable[tuple[str, Hashable]]) -> bool:
    """Tell whether two URLs have equal contents. One that is listed twice is meant so."""
    first: dict[Hashable, str] = {}
    for url, identity in contents:
        if (other := first.setdefault(identity, url)) != url:
            notice(
                f"{other} and {url} seem to hold the same samples, which then come twice in each "
                "epoch. If one is a copy or a link, leave it out."
            )
            return True
    return False


def report_empty(files: Iterable[File]) -> None:
    if empty := next((file for file in files if not file.size), None):
        notice(
            f"{empty.url} has 0 bytes and is read as having no samples. If it should have some, "
            "its download or its writer failed."
        )
