"""Which format a file has, and which files of a folder or a glob are the data."""

import contextlib
import re

from tk_data._datasets.choosing import candidates, refuse_splits, report_unread, shape
from tk_data._datasets.files.compression import contents
from tk_data._datasets.files.tables import Type, current_files
from tk_data._storage.paths import Listing
from tk_data._storage.reading import chunks, read
from tk_data._storage.store import DataError, File

KNOWN = "Files reads Parquet, Arrow, tar and JSON Lines, and the last two with gzip or Zstandard"

_NAMES = {"tar": "tar|tgz|tzst", "JSON Lines": "jsonl?|ndjson", "Parquet": "parquet|pq"}
_NAMES["Arrow"] = "arrows?|feather|ipc"
# Also those that are not read, so that such a file is refused and not passed over.
_COMPRESSION = r"(\.(?:gz|gzip|zstd?|snappy|bz2|xz|lz4|zip))?(?:-\d+-of-\d+)?$"
_SUFFIX = re.compile(rf"\.({'|'.join(_NAMES.values())}){_COMPRESSION}", re.I)
_MAGICS = {"Parquet": rb"PAR1", "Arrow": rb"ARROW1|\xff{4}...\0", "tar": rb".{257}ustar"}
_MAGICS["JSON Lines"] = rb'(\xef\xbb\xbf)?[\s[]*\{\s*"'
_ROWS, _HEAD_BYTES = re.compile(rb"(\xef\xbb\xbf)?\s*(\[\s*\{|\{.*\}\s*\n\s*\{)"), 2**22
_METADATA = re.compile(
    r".*/(dataset_(infos?|dict)|state|meta(data)?|config|index|manifest|schema|sizes|stats)\.json"
)


def format_by_name(url: str) -> str:
    name = _SUFFIX.search(url.partition("?")[0] if url.startswith("http") else url)
    return next(k for k, n in _NAMES.items() if re.fullmatch(n, name[1], re.I)) if name else ""


def format_by_contents(file: File) -> str:
    head = next(iter(contents(file, chunks(file, 0, file.size))[0]), b"")
    return next((kind for kind, magic in _MAGICS.items() if re.match(magic, head, re.S)), "")


def without_compression(url: str) -> str:
    return _SUFFIX.sub(lambda match: match[0].replace(match[2] or "", ""), url)


def choose(types: dict[str, Type], listing: Listing) -> list[File]:
    """Return the data in a listing, and note the `types` that a table states for its partitions."""
    files, unread = candidates(listing)
    # img2dataset describes each tar in two files of its name.
    tars = [file.url[:-4] for file in files if file.url.endswith(".tar")]
    described = {tar + suffix for tar in tars for suffix in (".parquet", "_stats.json")}
    files = [file for file in current_files(listing, files, types) if file.url not in described]
    plain = [file for file in files if file.url.lower().endswith(".json")]
    formats = {file: format_by_name(file.url) for file in sorted({*files} - {*plain})}
    if listing.is_folder:
        formats |= _recognize([file for file, kind in formats.items() if file.size and not kind])
        unread += [file for file, kind in formats.items() if not kind]
        formats = {file: kind for file, kind in formats.items() if kind}
    # A plain .json file is as often metadata as rows. Beside other data it has to show its rows,
    # unless it goes on with their series, as `part-1.json` does after `part-0.jsonl`.
    stems = {_SUFFIX.sub("", file.url) for file, kind in formats.items() if kind == "JSON Lines"}
    series, is_alone = set(map(shape, stems)), not formats
    rows = [file for file in plain if not _METADATA.fullmatch(file.url) or _has_rows(file)]
    for file in plain if is_alone and not rows else rows:
        is_companion = file.url[:-5].removesuffix("_stats") in stems
        may_be_data = (stems or not listing.is_folder) and not _METADATA.fullmatch(file.url)
        is_shard = shape(file.url) in series and not is_companion
        if is_alone or is_shard or (may_be_data and _has_rows(file)):
            formats[file] = "JSON Lines"
        elif not is_companion:
            unread.append(file)
    if listing.is_folder:
        if not formats:
            count = len(listing.files)
            raise FileNotFoundError(f"None of the {count} files in {listing.name} is data: {KNOWN}")
        if len(examples := {kind: file.url for file, kind in formats.items()}) > 1:
            raise ValueError(
                f"{listing.name} holds files of several formats, such as "
                f"{' and '.join(examples.values())}. Choose with a glob."
            )
        refuse_splits(listing.name, list(formats))
    report_unread(listing, unread)
    return list(formats)


def _recognize(files: list[File]) -> dict[File, str]:
    """Return the formats that names do not show, from the contents of one file of each series."""
    formats, seen = dict[File, str](), dict[str, str]()
    for file in files:
        name = re.sub(_COMPRESSION, "", file.url.rpartition("/")[2])
        stem, dot, suffix = name.rpartition(".")
        if format_by_name(stem):  # A backup, or a download that is under way.
            continue
        if (series := dot + suffix if dot else shape(name)) not in seen:
            seen[series] = ""
            with contextlib.suppress(DataError):
                seen[series] = format_by_contents(file)
        if not (dot and seen[series] == "JSON Lines"):  # Logs and notebooks are JSON too.
            formats[file] = seen[series]
    return formats


def _has_rows(file: File) -> bool:
    return bool(_ROWS.match(read(file, 0, min(file.size, _HEAD_BYTES))))
