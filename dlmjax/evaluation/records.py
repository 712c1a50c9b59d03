"""Reads a benchmark's small files whole, and checks their fields."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow
import pyarrow.parquet
from upath import UPath

from dlmjax.data.json_records import json_lines
from dlmjax.data.text import open_text, reading
from dlmjax.errors import UsageError
from dlmjax.paths import read_json

Records = list[dict[str, Any]]


def read_records(path: UPath, fields: Mapping[str, Any]) -> Records:
    """Every record must have `fields`, of the given types."""
    return [checked(record, fields, place) for place, record in placed_records(path)]


def placed_records(path: UPath) -> list[tuple[str, dict[str, Any]]]:
    """Reads JSON Lines, a JSON array or Parquet. Each record comes after its place, for error messages."""
    with reading(path := existing(path)):
        if path.suffix == ".json":
            records = _numbered(read_json(path), path)
        elif path.suffix == ".parquet":
            records = _numbered(_parquet_rows(path), path)
        else:
            with open_text(path) as lines:
                records = list(json_lines(lines, path))
    if not records:
        raise UsageError(f"{path} holds no record. Fetch it again.")
    return records


def checked(record: Any, fields: Mapping[str, Any], place: str) -> dict[str, Any]:
    for field, kind in fields.items():
        if not isinstance(record, dict) or not isinstance(record.get(field), kind):
            raise UsageError(f"{place}: the field {field!r} is missing or of the wrong type. Mend the record.")
    return record


def existing(path: UPath) -> UPath:
    for candidate in (path, path.with_name(path.name + ".gz")):
        if candidate.is_file():
            return candidate
    raise UsageError(f"There is no file {path}, plain or with .gz. docs/evaluation.md lists each benchmark's files.")


def _numbered(records: Any, path: UPath) -> list[tuple[str, dict[str, Any]]]:
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise UsageError(f"{path} must hold an array of objects. Give the benchmark's own file.")
    return [(f"{path}, record {number}", record) for number, record in enumerate(records, 1)]


def _parquet_rows(path: UPath) -> Iterable[dict[str, Any]]:
    try:
        return pyarrow.parquet.read_table(pyarrow.BufferReader(path.read_bytes())).to_pylist()
    except pyarrow.ArrowInvalid as error:
        raise UsageError(f"{path} is not valid Parquet ({error}). Fetch it again.") from None
