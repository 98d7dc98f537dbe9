"""What Parquet and Arrow files share: turning Arrow's batches into records, and those into rows.

In a short block, a record is a row in `marshal`'s form, which loads fastest. Converting a million
rows would take seconds, and `marshal` knows only Python's built-in types, so in other blocks a
record is a few rows in Arrow's own form.
"""

import contextlib
import marshal
from collections.abc import Iterable, Iterator
from typing import Any

from tk_data._common.extras import require
from tk_data._datasets.files.format import MOST_SAMPLE_BYTES, Format, check_block, check_sample
from tk_data._datasets.files.records import Packer, Record
from tk_data._storage.store import DataError, File

FIX = "Write it again as Parquet, with a smaller row_group_size."
_MOST_CONVERTED_ROWS, _RECORD_BYTES = 2**14, 2**13
_NUMPY = {"halffloat": "float16", "float": "float32", "double": "float64"}
_NUMPY |= {name: name for name in ("null", "bool")}
_NUMPY |= {f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_BUILT_IN = {*_NUMPY, "string", "large_string", "binary", "large_binary"} - {"halffloat"}


class Columnar(Format):
    def decode(self, record: Record) -> dict[str, Any]:
        if isinstance(record, tuple):
            batch = arrow().ipc.open_stream(record[0]).read_next_batch()
            row: dict[str, Any] = batch.slice(record[1], 1).to_pylist()[0]
        else:
            row = marshal.loads(record)
        if self._columns is None or len(row) == len(self._columns):
            return row
        return {name: row.get(name) for name in self._columns}

    def _names(self, schema: Any) -> list[str]:
        """Return the columns to read from a file."""
        names: list[str] = schema.names
        return [name for name in self._columns if name in names] if self._columns else names

    def _pack(self, batches: Iterable[Any], rows: int, packer: Packer, place: str) -> None:
        schema = None
        with naming(place):
            for whole in filter(len, batches):
                batch = whole.select(self._names(whole.schema))
                check_block(packer.size + batch.nbytes, 0, place, FIX)
                if batch.nbytes > MOST_SAMPLE_BYTES:
                    sizes = (batch.slice(row, 1).nbytes for row in range(len(batch)))
                    check_sample(max(sizes), f"A row in {place}")
                if schema is None:
                    # pyarrow cannot decode a dictionary of views in one step.
                    between = arrow().schema(_self_contained(f, False) for f in batch.schema)
                    schema = arrow().schema(_self_contained(f, True) for f in batch.schema)
                    kinds = {str(leaf) for field in schema for leaf in leaves(field.type, True)}
                    header = schema.serialize().to_pybytes()
                if rows <= _MOST_CONVERTED_ROWS and kinds <= _BUILT_IN:
                    for record in map(marshal.dumps, batch.to_pylist()):
                        packer.add(0, record)
                    continue
                for target in (between, schema) if batch.schema != schema else ():
                    batch = arrow().RecordBatch.from_arrays(batch.columns, schema=target)  # Casts.
                step = max(1, _RECORD_BYTES * len(batch) // (batch.nbytes + 1))
                for start in range(0, len(batch), step):
                    some = batch.slice(start, step)
                    packer.add_several(header + some.serialize(), len(some))
        if packer.samples != rows:
            raise DataError(f"{place} is corrupt: it has only {packer.samples} rows.")


def arrow(module: str = "pyarrow") -> Any:
    return require(module, "parquet", "Reading Parquet and Arrow files")


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Name the place in pyarrow's errors. Those of a store are subclasses of `OSError`."""
    errors = arrow().ArrowException, OverflowError, UnicodeDecodeError
    try:
        yield
    except Exception as error:
        if not (isinstance(error, errors) or type(error) is OSError):
            raise
        raise DataError(f"{place} is corrupt or cannot be decoded: {error}") from error


def column_types(file: File, schema: Any) -> dict[str, str]:
    """Return NumPy's name for the numbers in each column, at any depth of lists, or else ""."""
    if len(set(schema.names)) < len(schema.names):
        raise DataError(f"{file.url} has two columns of one name: {schema.names}.")
    kinds = {field.name: next(leaves(field.type)) for field in schema}
    return {name: _NUMPY.get(str(getattr(k, "value_type", k)), "") for name, k in kinds.items()}


def leaves(kind: Any, extensions: bool = False) -> Iterator[Any]:
    """Yield the types in which Parquet would store a field. `extensions` count as such types."""
    if hasattr(kind, "storage_type") and not extensions:
        kind = kind.storage_type
    if not kind.num_fields or hasattr(kind, "storage_type"):
        yield kind
        return
    for number in range(kind.num_fields):
        yield from leaves(kind.field(number).type, extensions)


def _self_contained(field: Any, decode: bool) -> Any:
    """Replace dictionaries and views, a slice of which would carry all of the column's values."""
    pa, kind = arrow(), field.type
    inner = [_self_contained(kind.field(number), decode) for number in range(kind.num_fields)]
    if pa.types.is_dictionary(kind):
        values = _self_contained(field.with_type(kind.value_type), decode).type
        kind = values if decode else pa.dictionary(kind.index_type, values)
    elif str(kind) in ("string_view", "binary_view"):
        kind = pa.type_for_alias(f"large_{str(kind).removesuffix('_view')}")
    elif pa.types.is_struct(kind):
        kind = pa.struct(inner)
    elif pa.types.is_map(kind):
        kind = pa.map_(*inner[0].type)
    elif inner and inner[0] != kind.field(0):
        kind = pa.large_list(inner[0])
    return field.with_type(kind)
