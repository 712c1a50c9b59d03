"""Streams the objects of JSON Lines, of a JSON array, or of indented objects that follow one another."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from upath import UPath

from dlmjax.data.text import BadRecord, Misread, check_size, check_text, numbered_lines, reading

MAX_DEPTH = 100

Placed = tuple[str, dict[str, Any]]
"""A record, after a description of its place for error messages."""

_CHUNK = 1 << 16
_SEPARATORS = ",[{"
_GAP = re.compile(r"[\s,\ufeff]*")
_SPANS_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")
_LONGEST_LITERAL = 16
_DECODER = json.JSONDecoder()


def json_records(file: IO[str], path: UPath | str) -> Iterator[Placed | BadRecord]:
    with reading(path, lambda: 0):
        start = file.read(1024)
    file.seek(0)
    return _objects(file, path) if _SPANS_LINES.match(start) else _lines(numbered_lines(file, path, _SEPARATORS), path)


def _lines(lines: Iterable[tuple[int, str | BadRecord]], path: UPath | str) -> Iterator[Placed | BadRecord]:
    for number, line in lines:
        if isinstance(line, BadRecord):
            yield line
        elif line and not line.isspace():
            place = f"{path}, line {number}"
            try:
                record = _checked(json.loads(line), place)
            except (ValueError, RecursionError) as error:
                record = BadRecord(f"{place}: {_cause(error)}. Fix or remove the line; each must be one whole object.")
            yield record


def _objects(file: IO[str], path: UPath | str) -> Iterator[Placed | BadRecord]:
    """Nothing marks where a broken record ends here, so it cannot be skipped."""
    held, at, line, count, in_array = "", 0, 1, 0, False

    def read_more() -> bool:
        nonlocal held, at
        # Doubling keeps the parsing of a long record linear in its length.
        with reading(path, lambda: line - 1):
            more = file.read(max(_CHUNK, len(held) - at))
        held, at = held[at:] + more, 0
        check_text(held, path, line)
        return bool(more)

    def move_to(stop: int) -> None:
        nonlocal at, line
        line, at = line + held.count("\n", at, stop), stop

    while True:
        move_to(_GAP.match(held, at).end())  # type: ignore[union-attr]
        if at == len(held):
            if not read_more():
                break
        elif held[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
        else:
            place = f"{path}, line {line} (record {count + 1})"
            try:
                value, stop = _DECODER.raw_decode(held, at)
            except (ValueError, RecursionError) as error:
                broken_line = line + held.count("\n", at, getattr(error, "pos", at))
                if _may_go_on(error) and read_more():
                    try:
                        check_size(held[: len(held) // 2], place, _SEPARATORS)  # The half that has been parsed.
                    except BadRecord as excess:
                        raise Misread(str(excess)) from None
                    continue
                raise Misread(f"{path}, line {broken_line}: {_cause(error, False)}. Fix it.") from None
            count += 1
            move_to(stop)
            yield _checked(value, place)
    if in_array:
        raise Misread(f"{path}, line {line}: the file is cut short, as its array is never closed. Copy it again.")


def _may_go_on(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or error.pos >= len(error.doc) - _LONGEST_LITERAL
    )


def _cause(error: Exception, with_column: bool = True) -> str:
    if isinstance(error, json.JSONDecodeError):
        column = f", column {error.pos + 1}" if with_column else ""
        return f"not valid JSON ({error.msg}{column})"
    if isinstance(error, RecursionError):
        return f"the record is nested over {MAX_DEPTH} deep"
    return "a number has too many digits"


def _checked(record: Any, place: str) -> Placed | BadRecord:
    if not isinstance(record, dict):
        return BadRecord(f'{place}: expected one JSON object a record, such as {{"text": "..."}}.')
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        values = (value for outer in level for value in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return place, record
    return BadRecord(f"{place}: the record is nested over {MAX_DEPTH} deep. Flatten or remove it.")
