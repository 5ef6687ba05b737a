"""Reads the rows of a Parquet file as the values that the same records have in JSON."""

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

from monarch_slurm.data.unpacking import damaged_error
from monarch_slurm.errors import InputError
from monarch_slurm.hub.fetching import import_optional

_BATCH_ROWS = 32


def parquet_rows(path: str, file: BinaryIO, column: str | None) -> Iterator[dict[str, Any]]:
    """Yields whole rows or, if the file has that `column`, rows with nothing else."""
    arrow, parquet = (import_optional(name, path) for name in ("pyarrow", "pyarrow.parquet"))
    try:
        # Without these options a whole row group is read at once, and it may be the whole file.
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        columns = [column] if column in table.schema_arrow.names else None
        for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            rows = batch.to_pylist(maps_as_pydicts="strict")
            for field in batch.schema:
                if "arrow.json" in str(field.type) or "struct<" in str(field.type):
                    for row in rows:
                        row[field.name] = _as_in_json(row[field.name], field.type)
            yield from rows
    except (arrow.ArrowException, UnicodeError) as error:
        raise damaged_error(path, error) from None
    except (ValueError, KeyError) as error:
        raise InputError(f"{path} has a column that cannot be read ({error}). Drop it.") from None


def parquet_bytes(path: str) -> int:
    """The size of the file's data without its compression."""
    arrow, parquet = (import_optional(name, path) for name in ("pyarrow", "pyarrow.parquet"))
    try:
        metadata = parquet.read_metadata(path)
    except arrow.ArrowException as error:
        raise damaged_error(path, error) from None
    return sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))


def _as_in_json(value: Any, kind: Any) -> Any:
    """Parses the values of Arrow's JSON type, and drops the nulls with which it pads structs."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list):
        return [_as_in_json(each, kind.value_type) for each in value]
    if isinstance(value, dict):
        is_map = hasattr(kind, "item_type")
        return {
            key: _as_in_json(each, kind.item_type if is_map else kind.field(key).type)
            for key, each in value.items()
            if is_map or each is not None
        }
    return value
